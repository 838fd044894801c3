//! Finds NVRTC and cuBLASLt where a toolkit, conda or NVIDIA's pip packages put them.

use std::env;
use std::path::PathBuf;

use cudarc::cublaslt;
use glob::{Pattern, glob};
use skein_model::{Error, Result};

use super::nvrtc::Nvrtc;

/// Below an installation's root, the folders that may hold libraries.
const FOLDERS: [&str; 6] = [
    "lib64",
    "lib",
    "targets/*/lib",
    "lib/python3*/site-packages/nvidia/*/lib",
    "lib/python3*/dist-packages/nvidia/*/lib",
    "lib64/python3*/site-packages/nvidia/*/lib",
];

/// Loads both libraries, for a card of this compute capability and a driver that supports this major version of CUDA.
pub(super) fn load(capability: usize, driver_major: i32) -> Result<Nvrtc> {
    const NO_CUBLAS: &str = "CUDA's cuBLASLt cannot be found; install the CUDA toolkit and set CUDA_HOME, or run \
                             `pip install nvidia-cublas-cu12`";
    if driver_major < 12 {
        return Err(Error::Failed(format!(
            "the NVIDIA driver supports CUDA {driver_major}, and Skein needs 12 or later"
        )));
    }
    match (Nvrtc::find(capability, driver_major), load_cublas(driver_major)) {
        (nvrtc, true) => nvrtc,
        (Ok(_), false) => Err(Error::Failed(NO_CUBLAS.into())),
        (Err(no_nvrtc), false) => Err(Error::Failed(format!("{no_nvrtc}; and {NO_CUBLAS}"))),
    }
}

/// Every copy of a library that the driver can run, with the newest major version first.
pub(super) fn installed(library: &str, driver_major: i32) -> impl Iterator<Item = PathBuf> {
    let majors = (12..=driver_major.min(13)).rev();
    let patterns = majors.flat_map(move |major| folders().map(move |folder| format!("{folder}/{library}.so.{major}*")));
    patterns.flat_map(|pattern| glob(&pattern).into_iter().flatten().flatten())
}

/// Prefers the system's own copy. cudarc loads a library by its bare name, which also finds one that this process has
/// already loaded by its full path.
fn load_cublas(driver_major: i32) -> bool {
    // SAFETY: this loads NVIDIA's library, whose initialisers are sound.
    let is_present = || unsafe { cublaslt::sys::is_culib_present() };
    // SAFETY: as above. The library stays loaded for good.
    let load = |path: PathBuf| unsafe { libloading::Library::new(&path) }.map(std::mem::forget).is_ok();
    is_present() || installed("libcublasLt", driver_major).any(|path| load(path) && is_present())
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
