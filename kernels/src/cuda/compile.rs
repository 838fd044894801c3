//! Compiles the kernels with NVRTC for the card at hand, and caches the results.
//!
//! A cache file is named by a hash of all that went into it, and ends with a hash of its content. It can always be
//! deleted, and one that is damaged or cannot be written costs only the time to compile again.

use std::ffi::{CStr, CString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use cudarc::nvrtc::{result, sys};
use rayon::prelude::*;
use skein_model::quant::NF4_CODES;
use skein_model::{Error, Quant, Result};

use super::class::Abilities;
use super::logs::LOG_ENTRIES;
use super::ops::{HEADERS, SOURCES, Source};

#[derive(Debug, Clone, Copy)]
pub(super) struct Target {
    /// The card's own compute capability: 75 for 7.5.
    pub(super) capability: usize,
    pub(super) abilities: Abilities,
}

/// A source, for one format of matrix.
#[derive(Clone, Copy)]
pub(super) struct Unit {
    pub(super) source: &'static Source,
    pub(super) quant: Option<Quant>,
}

/// The machine code of every unit that the target can run. NVRTC must be loaded.
pub(super) fn all(target: Target) -> Result<Vec<(Unit, Vec<u8>)>> {
    let folder = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|cache| cache.join("skein/kernels"));
    let cached = |unit: Unit| {
        let key = hash(&(unit.text(), HEADERS, target.options(unit), nvrtc_version()));
        let path = folder.as_ref().map(|folder| folder.join(format!("{}-{key:016x}.bin", unit.source.file)));
        if let Some(cubin) = path.as_deref().and_then(read) {
            return Ok((unit, cubin));
        }
        let (cubin, _) = compile(unit, target)?;
        if let Some(Err(error)) = path.map(|path| write(&path, &cubin)) {
            tracing::info!("cannot cache the kernels of {}: {error}", unit.source.file);
        }
        Ok((unit, cubin))
    };
    target.units().into_par_iter().with_max_len(1).map(cached).collect()
}

impl Target {
    fn units(self) -> Vec<Unit> {
        let mut units = Vec::new();
        for source in SOURCES.iter().filter(|source| (source.runs_on)(self.abilities)) {
            let formats = source.formats.iter().filter(|&&quant| quant != Some(Quant::Fp8) || self.abilities.has_fp8());
            units.extend(formats.map(|&quant| Unit { source, quant }));
        }
        units
    }

    fn options(self, unit: Unit) -> Vec<String> {
        let [low, high]: [u64; 2] = bytemuck::cast(NF4_CODES.map(i8::unsigned_abs));
        let format = unit.quant.map_or("F16".into(), |quant| quant.to_string().to_uppercase());
        vec![
            format!("--gpu-architecture=sm_{}{}", self.capability, if self.abilities.has_wgmma() { "a" } else { "" }),
            format!("-DSM={}", self.abilities.sm),
            format!("-DSHARED_BYTES={}", self.abilities.shared_bytes),
            format!("-DMATRIX_FORMAT={format}"),
            format!("-DIS_QUANTISED={}", u8::from(unit.quant.is_some())),
            format!("-DLOG_ENTRIES={LOG_ENTRIES}"),
            format!("-DNF4_LOW={low:#x}ull"),
            format!("-DNF4_HIGH={high:#x}ull"),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
            "--ftz=true".into(),
            "--prec-div=false".into(),
            "--ptxas-options=--warn-on-spills".into(),
        ]
    }
}

impl Unit {
    /// The source, and then a check that each kernel is there and takes what its launcher passes.
    fn text(self) -> String {
        let mut text = format!("#include \"common.cuh\"\n#line 1\n{}", self.source.text);
        for (kernel, bytes) in self.source.kernels {
            text += &format!("static_assert(sizeof(parameter_of({kernel})) == {bytes}, \"{kernel}'s launcher\");\n");
        }
        text
    }
}

/// The machine code, and the compiler's warnings.
fn compile(unit: Unit, target: Target) -> Result<(Vec<u8>, String)> {
    let c_string = |text: &str| CString::new(text).unwrap_or_default();
    let (text, name) = (c_string(&unit.text()), c_string(unit.source.file));
    let (names, texts) = (HEADERS.map(|(name, _)| c_string(name)), HEADERS.map(|(_, text)| c_string(text)));
    let (names, texts) = (names.each_ref().map(|name| name.as_ptr()), texts.each_ref().map(|text| text.as_ptr()));
    let failed = |cause: String| {
        let (major, minor) = nvrtc_version();
        Error::Failed(format!(
            "NVRTC {major}.{minor} cannot compile {} for sm_{}: {cause}",
            unit.source.file, target.capability
        ))
    };

    let mut program = ptr::null_mut();
    // SAFETY: the strings outlive the program, which is destroyed once, and the buffer has the size that NVRTC names.
    unsafe {
        sys::nvrtcCreateProgram(
            &mut program,
            text.as_ptr(),
            name.as_ptr(),
            names.len() as i32,
            texts.as_ptr(),
            names.as_ptr(),
        )
        .result()
        .map_err(|error| failed(error.to_string()))?;
        let cubin = result::compile_program(program, &target.options(unit)).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        let _ = result::destroy_program(program);
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy();
        match cubin {
            Ok(cubin) => Ok((cubin, log.trim().to_owned())),
            Err(error) if log.is_empty() => Err(failed(error.to_string())),
            Err(_) => Err(failed(log.trim().to_owned())),
        }
    }
}

fn nvrtc_version() -> (i32, i32) {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are valid.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
    (major, minor)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (cubin, checksum) = bytes.split_last_chunk()?;
    (hash(&cubin) == u64::from_le_bytes(*checksum)).then(|| cubin.to_vec())
}

fn write(path: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[cubin, &hash(&cubin).to_le_bytes()].concat())?;
    Ok(file.persist(path).map(drop)?)
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cuda::CudaKernels;
    use crate::cuda::libraries::NVRTC;

    #[test]
    fn every_kernel_compiles_for_every_card_and_spills_no_register() {
        if !NVRTC.load(13) {
            assert!(env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "NVRTC cannot be found");
            let _ = writeln!(io::stderr(), "SKIPPED: compiling the kernels needs `pip install nvidia-cuda-nvrtc-cu12`");
            return;
        }
        let mut work = Vec::new();
        let cards = [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)];
        for (capability, shared_kibibytes) in cards {
            let abilities = Abilities::new(capability, 100, shared_kibibytes << 10, CudaKernels::Auto).unwrap();
            let target = Target { capability, abilities };
            work.extend(target.units().into_iter().map(|unit| (unit, target)));
        }
        // The compiler also reports warp-group matmuls that it had to run one at a time.
        let complaint = |(unit, target): (Unit, Target)| {
            let (_, warnings) = compile(unit, target).unwrap_or_else(|error| panic!("{error}"));
            (!warnings.is_empty()).then(|| format!("sm_{}, {:?}: {warnings}", target.capability, unit.quant))
        };
        let complaints: Vec<String> = work.into_par_iter().with_max_len(1).filter_map(complaint).collect();
        assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    }

    #[test]
    fn a_damaged_cache_file_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernel.bin");
        write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        fs::write(&path, &fs::read(&path).unwrap()[1..]).unwrap();
        assert_eq!(read(&path), None);
    }
}
