//! Finds NVRTC and cuBLASLt where a toolkit, conda or NVIDIA's pip packages put them.

use std::env;
use std::path::{Path, PathBuf};

use cudarc::cublaslt;
use glob::{Pattern, glob};
use skein_model::{Error, Result};

use super::nvrtc::Nvrtc;

/// Below an installation's root, the folders that may hold libraries.
const FOLDERS: &[&str] = if cfg!(windows) {
    &[
        "bin",
        "bin/x64",
        "Library/bin",
        "Lib/site-packages/nvidia/*/bin",
        "Lib/site-packages/nvidia/*/bin/x86_64",
        "Python3*/site-packages/nvidia/*/bin",
        "Python3*/site-packages/nvidia/*/bin/x86_64",
    ]
} else {
    &[
        "lib64",
        "lib",
        "targets/*/lib",
        "lib/python3*/site-packages/nvidia/*/lib",
        "lib/python3*/dist-packages/nvidia/*/lib",
        "lib64/python3*/site-packages/nvidia/*/lib",
    ]
};

/// Where installers put a toolkit.
const USUAL_ROOTS: &[&str] = if cfg!(windows) {
    &["C:/Program Files/NVIDIA GPU Computing Toolkit/CUDA/v*"]
} else {
    &["/usr/local/cuda*", "/opt/cuda", "/usr/local"]
};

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
    let file_pattern = move |major| {
        if cfg!(windows) { format!("{library}64_{major}*.dll") } else { format!("lib{library}.so.{major}*") }
    };
    let files = (12..=driver_major.min(13)).rev().map(file_pattern);
    let patterns = files.flat_map(|file| folders().map(move |folder| format!("{folder}/{file}")));
    patterns.flat_map(|pattern| glob(&pattern).into_iter().flatten().flatten())
}

/// Prefers the system's own copy. cudarc loads a library by its bare name, which also finds one that this process has
/// already loaded by its full path.
fn load_cublas(driver_major: i32) -> bool {
    // SAFETY: this loads NVIDIA's library, whose initialisers are sound.
    let is_present = || unsafe { cublaslt::sys::is_culib_present() };
    // SAFETY: as above. The library stays loaded for good.
    let load = |path: PathBuf| unsafe { libloading::Library::new(&path) }.map(std::mem::forget).is_ok();
    is_present() || installed("cublasLt", driver_major).any(|path| load(path) && is_present())
}

/// Patterns for all the folders to look in.
fn folders() -> impl Iterator<Item = String> {
    let named = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"]
        .into_iter()
        .filter_map(env::var_os)
        .map(PathBuf::from);
    let pythons: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter(|folder| folder.is_absolute())
        .filter_map(|folder| python_root(&folder).map(PathBuf::from))
        .collect();
    // This is where `pip install --user` puts packages.
    let user = if cfg!(windows) {
        env::var_os("APPDATA").map(|data| Path::new(&data).join("Python"))
    } else {
        env::home_dir().map(|home| home.join(".local"))
    };
    let roots = named
        .chain(pythons)
        .chain(user)
        .filter(|root| root.is_absolute())
        .filter_map(|root| root.to_str().map(Pattern::escape));
    let roots = roots.chain(USUAL_ROOTS.iter().copied().map(String::from));
    roots.flat_map(|root| FOLDERS.iter().map(move |folder| format!("{root}/{folder}")))
}

/// The root of the Python whose interpreter is in this folder, if one is.
fn python_root(folder: &Path) -> Option<&Path> {
    let interpreter = if cfg!(windows) { "python.exe" } else { "python3" };
    if !folder.join(interpreter).exists() {
        return None;
    }
    // On Windows, only a virtual environment has it in a folder below its root.
    if cfg!(windows) && !folder.ends_with("Scripts") { Some(folder) } else { folder.parent() }
}
