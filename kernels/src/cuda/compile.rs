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
use skein_model::{Error, Result};

use super::ops::{HEADERS, SOURCES, Source};

#[derive(Debug, Clone, Copy)]
pub(super) struct Target {
    /// 75 for compute capability 7.5.
    pub(super) capability: usize,
    /// Use only what the oldest supported card has.
    pub(super) portable: bool,
}

impl Target {
    pub(super) fn is_hopper(self) -> bool {
        self.capability == 90 && !self.portable
    }

    fn sources(self) -> impl ParallelIterator<Item = &'static Source> {
        SOURCES.par_iter().filter(move |source| self.is_hopper() || !source.needs_hopper)
    }

    fn options(self) -> Vec<String> {
        let [low, high]: [u64; 2] = bytemuck::cast(NF4_CODES);
        vec![
            format!("--gpu-architecture=sm_{}{}", self.capability, if self.is_hopper() { "a" } else { "" }),
            format!("-DHOPPER={}", u8::from(self.is_hopper())),
            format!("-DPORTABLE={}", u8::from(self.portable)),
            format!("-DNF4_LOW={low:#x}ull"),
            format!("-DNF4_HIGH={high:#x}ull"),
            "--std=c++17".into(),
            "--device-as-default-execution-space".into(),
            "--ftz=true".into(),
            "--prec-div=false".into(),
        ]
    }
}

/// The machine code of every source that the target can run. NVRTC must be loaded.
pub(super) fn all(target: Target) -> Result<Vec<(&'static Source, Vec<u8>)>> {
    let folder = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = folder.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|cache| cache.join("skein/kernels"));
    let cached = |source: &'static Source| {
        let key = hash(&(source.text, HEADERS, target.options(), nvrtc_version()));
        let path = folder.as_ref().map(|folder| folder.join(format!("{}-{key:016x}.bin", source.file)));
        if let Some(cubin) = path.as_deref().and_then(read) {
            return Ok((source, cubin));
        }
        let cubin = compile(source, target)?;
        if let Some(Err(error)) = path.map(|path| write(&path, &cubin)) {
            tracing::info!("cannot cache the kernels of {}: {error}", source.file);
        }
        Ok((source, cubin))
    };
    target.sources().map(cached).collect()
}

fn compile(source: &Source, target: Target) -> Result<Vec<u8>> {
    let c_string = |text: &str| CString::new(text).unwrap_or_default();
    let (text, name) = (c_string(&format!("#include \"common.cuh\"\n#line 1\n{}", source.text)), c_string(source.file));
    let (names, texts) = (HEADERS.map(|(name, _)| c_string(name)), HEADERS.map(|(_, text)| c_string(text)));
    let (names, texts) = (names.each_ref().map(|name| name.as_ptr()), texts.each_ref().map(|text| text.as_ptr()));
    let failed = |cause: String| {
        let (major, minor) = nvrtc_version();
        Error::Failed(format!(
            "NVRTC {major}.{minor} cannot compile {} for sm_{}: {cause}",
            source.file, target.capability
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
        let cubin = result::compile_program(program, &target.options()).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        let _ = result::destroy_program(program);
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default().to_string_lossy();
        cubin.map_err(|error| failed(if log.is_empty() { error.to_string() } else { log.trim().to_owned() }))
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
    use crate::cuda::libraries::NVRTC;

    #[test]
    fn every_kernel_compiles_for_the_oldest_card_and_for_hopper() {
        if !NVRTC.load(13) {
            assert!(env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "NVRTC cannot be found");
            let _ = writeln!(io::stderr(), "SKIPPED: compiling the kernels needs `pip install nvidia-cuda-nvrtc-cu12`");
            return;
        }
        for capability in [75, 86, 90] {
            let target = Target { capability, portable: false };
            target.sources().for_each(|source| {
                let cubin = compile(source, target).unwrap_or_else(|error| panic!("{error}"));
                for kernel in source.kernels {
                    let section = format!(".text.{kernel}\0");
                    assert!(
                        cubin.windows(section.len()).any(|bytes| bytes == section.as_bytes()),
                        "{kernel} is missing"
                    );
                }
            });
        }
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
