//! Compiles the kernels with NVRTC for the card at hand, and caches the results.
//!
//! A cache file is named by a hash of all that went into it, and ends with a hash of its content. It can always be
//! deleted, and one that is damaged or cannot be written costs only the time to compile again.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use rayon::prelude::*;
use skein_model::quant::NF4_CODES;
use skein_model::{Error, Quant, Result};

use super::class::Abilities;
use super::logs::LOG_ENTRIES;
use super::nvrtc::Nvrtc;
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

/// The machine code of every unit that the target can run.
pub(super) fn all(nvrtc: &Nvrtc, target: Target) -> Result<Vec<(Unit, Vec<u8>)>> {
    let variable = if cfg!(windows) { "LOCALAPPDATA" } else { "XDG_CACHE_HOME" };
    let folder = env::var_os(variable).map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|cache| cache.join("skein/kernels"));
    let cached = |unit: Unit| {
        let key = hash(&(unit.text(), HEADERS, target.options(unit), nvrtc.version));
        let path = folder.as_ref().map(|folder| folder.join(format!("{}-{key:016x}.bin", unit.source.file)));
        if let Some(cubin) = path.as_deref().and_then(read) {
            return Ok((unit, cubin));
        }
        let (cubin, _) = compile(nvrtc, unit, target)?;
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
fn compile(nvrtc: &Nvrtc, unit: Unit, target: Target) -> Result<(Vec<u8>, String)> {
    let (file, (major, minor)) = (unit.source.file, nvrtc.version);
    nvrtc.compile(file, &unit.text(), &HEADERS, &target.options(unit)).map_err(|cause| {
        Error::Failed(format!("NVRTC {major}.{minor} cannot compile {file} for sm_{}: {cause}", target.capability))
    })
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
    use crate::cuda::libraries::CudaLibrary;

    #[test]
    fn every_kernel_compiles_for_every_card_and_spills_no_register() {
        let Ok(nvrtc) = Nvrtc::find(120, 13) else {
            assert!(env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "NVRTC 12.8 or later cannot be found");
            let _ = writeln!(io::stderr(), "SKIPPED: compiling the kernels needs `pip install nvidia-cuda-nvrtc-cu12`");
            return;
        };
        let mut work = Vec::new();
        let cards = [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)];
        for (capability, shared_kibibytes) in cards {
            let abilities = Abilities::new(capability, 100, shared_kibibytes << 10, CudaKernels::Auto).unwrap();
            let target = Target { capability, abilities };
            work.extend(target.units().into_iter().map(|unit| (unit, target)));
        }
        // The compiler also reports warp-group matmuls that it had to run one at a time.
        let complaint = |(unit, target): (Unit, Target)| {
            let (_, warnings) = compile(&nvrtc, unit, target).unwrap_or_else(|error| panic!("{error}"));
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
