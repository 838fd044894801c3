//! Scaffolding for tuning.
use cudarc::driver::sys;
use std::sync::atomic::{AtomicUsize, Ordering};

pub(super) fn get(name: &str, default: usize) -> usize {
    static ALL: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| std::env::var("TUNE").unwrap_or_default());
    ALL.split(',').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok()).unwrap_or(default)
}

pub(super) fn defines() -> Vec<String> {
    std::env::var("DEFS").unwrap_or_default().split(',').filter(|d| !d.is_empty()).map(|d| format!("-D{d}")).collect()
}

/// Prints, once for each step size, the mean time from each kernel's inputs being ready to the next one's.
pub(super) fn trace(cuda: &super::Cuda) {
    static LAST: AtomicUsize = AtomicUsize::new(0);
    static SEEN: AtomicUsize = AtomicUsize::new(0);
    static ON: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| defines().contains(&"-DTRACE".to_owned()));
    if !*ON {
        return;
    }
    let size = cuda.tables.tokens.len;
    if LAST.swap(size, Ordering::Relaxed) != size {
        SEEN.store(0, Ordering::Relaxed);
    }
    let seen = SEEN.fetch_add(1, Ordering::Relaxed);
    let (from, to) = if cuda.tables.runs.len > 0 { (0, 1) } else { (3, 7) };
    if seen != from && seen != to {
        return;
    }
    cuda.stream.drain().unwrap();
    let mut all = Vec::new();
    for (name, module) in &cuda.gpu.modules {
        let global = |symbol: &std::ffi::CStr| {
            let (mut p, mut n) = (0, 0);
            unsafe { sys::cuModuleGetGlobal_v2(&mut p, &mut n, module.0, symbol.as_ptr()) };
            p
        };
        if global(c"trace_count") == 0 {
            continue;
        }
        let count = cuda.stream.download::<u32>(global(c"trace_count"), 1).unwrap()[0].min(65536);
        if count > 0 {
            all.extend(
                cuda.stream
                    .download::<u64>(global(c"trace_times"), count as usize)
                    .unwrap()
                    .into_iter()
                    .map(|t| (t, *name)),
            );
        }
        cuda.stream.zero(global(c"trace_count"), 4).unwrap();
    }
    if seen == from {
        return;
    }
    all.sort();
    let starts: Vec<_> = (0..all.len()).filter(|&i| all[i].1 == "embed").collect();
    let step = if starts.len() >= 2 { &all[starts[starts.len() - 2]..=starts[starts.len() - 1]] } else { &all[..] };
    let norms: Vec<_> = (0..step.len()).filter(|&i| step[i].1 == "norm").collect();
    let span = |i: usize| step.get(i + 1).map_or(0., |next| (next.0 - step[i].0) as f64 / 1e3);
    let (first, period, layers) = (norms[3], norms[5] - norms[3], (norms.len() - 2) / 2 - 1);
    let mut line = format!("T{size} total {:.0}:", (step[step.len() - 1].0 - step[0].0) as f64 / 1e3);
    let mut sum = 0.;
    for k in 0..period {
        let mean = (0..layers).map(|l| span(first + l * period + k)).sum::<f64>() / layers as f64;
        sum += mean;
        line += &format!(" {} {mean:.1}", &step[first + k].1[..4]);
    }
    line += &format!(" = {sum:.1} | tail");
    for i in norms[norms.len() - 1]..step.len() - 1 {
        line += &format!(" {:.1}", span(i));
    }
    eprintln!("{line}");
}
