//! Finds NVRTC and cuBLASLt where a toolkit, conda or NVIDIA's pip packages put them.
//!
//! cudarc loads a library by its bare name. That also finds one which this process has already loaded by its full path,
//! so loading it here first is all that it takes.

use std::env;
use std::path::PathBuf;

use cudarc::{cublaslt, nvrtc};
use glob::{Pattern, glob};
use skein_model::{Error, Result};

pub(super) struct Library {
    title: &'static str,
    /// Its files, in the order in which they must be loaded.
    files: &'static [&'static str],
    package: &'static str,
    is_present: unsafe fn() -> bool,
}

pub(super) const NVRTC: Library = Library {
    title: "NVRTC",
    files: &["libnvrtc-builtins", "libnvrtc"],
    package: "nvidia-cuda-nvrtc-cu12",
    is_present: nvrtc::sys::is_culib_present,
};

const CUBLAS_LT: Library = Library {
    title: "cuBLASLt",
    files: &["libcublasLt"],
    package: "nvidia-cublas-cu12",
    is_present: cublaslt::sys::is_culib_present,
};

/// Below an installation's root, the folders that may hold libraries.
const FOLDERS: [&str; 6] = [
    "lib64",
    "lib",
    "targets/*/lib",
    "lib/python3*/site-packages/nvidia/*/lib",
    "lib/python3*/dist-packages/nvidia/*/lib",
    "lib64/python3*/site-packages/nvidia/*/lib",
];

/// Loads both libraries, for a driver that supports this major version of CUDA.
pub(super) fn load(driver_major: i32) -> Result<()> {
    if driver_major < 12 {
        return Err(Error::Failed(format!(
            "the NVIDIA driver supports CUDA {driver_major}, and Skein needs 12 or later"
        )));
    }
    let missing: Vec<_> = [NVRTC, CUBLAS_LT].into_iter().filter(|library| !library.load(driver_major)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let list = |part: fn(&Library) -> &'static str, between| missing.iter().map(part).collect::<Vec<_>>().join(between);
    Err(Error::Failed(format!(
        "CUDA's {} cannot be found; install the CUDA toolkit and set CUDA_HOME, or run `pip install {}`",
        list(|library| library.title, " and "),
        list(|library| library.package, " "),
    )))
}

impl Library {
    /// Prefers the system's own copy, and then the newest that the driver can run.
    pub(super) fn load(&self, driver_major: i32) -> bool {
        // SAFETY: this loads NVIDIA's library, whose initialisers are sound.
        let is_present = || unsafe { (self.is_present)() };
        let mut candidates =
            (12..=driver_major.min(13)).rev().flat_map(|major| folders().map(move |folder| (major, folder)));
        is_present() || candidates.any(|(major, folder)| self.load_from(&folder, major) && is_present())
    }

    fn load_from(&self, folder: &str, major: i32) -> bool {
        self.files.iter().all(|file| {
            // SAFETY: as above. The library stays loaded for good.
            let load = |path: PathBuf| unsafe { libloading::Library::new(&path) }.map(std::mem::forget).is_ok();
            glob(&format!("{folder}/{file}.so.{major}*")).into_iter().flatten().flatten().any(load)
        })
    }
}

/// Patterns for all the folders to look in.
fn folders() -> impl Iterator<Item = String> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"]
        .into_iter()
        .filter_map(env::var_os)
        .map(PathBuf::from);
    let pythons: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter(|folder| folder.is_absolute() && folder.join("python3").exists())
        .filter_map(|folder| folder.parent().map(PathBuf::from))
        .collect();
    let user = env::home_dir().map(|home| home.join(".local"));
    let roots = named
        .chain(pythons)
        .chain(user)
        .filter(|root| root.is_absolute())
        .filter_map(|root| root.to_str().map(Pattern::escape));
    let roots = roots.chain(["/usr/local/cuda*", "/opt/cuda", "/usr/local"].map(String::from));
    roots.flat_map(|root| FOLDERS.map(|folder| format!("{root}/{folder}")))
}
