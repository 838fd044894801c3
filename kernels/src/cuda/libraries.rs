//! Finds NVRTC and cuBLASLt where a toolkit, conda or NVIDIA's pip packages put them.
//!
//! A machine may have several of each, such as an old toolkit's on the library path and a newer one from pip. cudarc
//! would take the first that has the bare name, so this loads each itself and asks whether it knows the card.

use std::env;
use std::path::{Path, PathBuf};

use glob::{Pattern, glob};
use skein_model::{Error, Result};

use super::cublas::CublasLt;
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

/// Major and minor.
pub(super) type Version = (i32, i32);

pub(super) trait CudaLibrary: Sized {
    const NAME: &str;
    /// Its files' name, without `lib`, version or extension.
    const STEM: &str;
    /// Its package on PyPI, for CUDA 13.
    const PACKAGE: &str;
    /// Its files on Windows, for CUDA 13 and 12.
    const DLLS: [&str; 2];

    fn load(file: &Path) -> Option<Self>;
    fn version(&self) -> Version;
    /// Whether it can run on a card of this compute capability: 75 for 7.5.
    fn knows(&self, capability: usize) -> bool;

    /// Prefers the system's own copy, and then the newest major version that the driver can run.
    fn find(capability: usize, driver_major: i32) -> Result<Self> {
        let on_path = if cfg!(windows) {
            Self::DLLS.map(String::from).to_vec()
        } else {
            ["", ".13", ".12"].map(|version| format!("lib{}.so{version}", Self::STEM)).to_vec()
        };
        let files = on_path.into_iter().map(PathBuf::from).chain(installed(Self::STEM, driver_major));
        Self::choose(files, capability, driver_major)
    }

    fn choose(files: impl IntoIterator<Item = PathBuf>, capability: usize, driver_major: i32) -> Result<Self> {
        let mut unfit = Vec::new();
        for library in files.into_iter().filter_map(|file| Self::load(&file)) {
            let (major, minor) = library.version();
            if (12..=driver_major).contains(&major) && library.knows(capability) {
                return Ok(library);
            }
            let version = format!("{major}.{minor}");
            if !unfit.contains(&version) {
                unfit.push(version);
            }
        }

        let (name, (major, minor)) = (Self::NAME, first_release_for(capability));
        let package = format!("{}{}", Self::PACKAGE, if major == 12 { "-cu12" } else { "" });
        let found = if unfit.is_empty() { "none".to_owned() } else { format!("only {}", unfit.join(" and ")) };
        Err(Error::Failed(format!(
            "a GPU of compute capability {:.1} needs {name} {major}.{minor} or later, within the driver's CUDA \
             {driver_major}, and Skein finds {found}; install such a CUDA toolkit and set CUDA_HOME, or run \
             `pip install --upgrade {package}`",
            capability as f32 / 10.
        )))
    }
}

/// The first release of CUDA that knows such a card, among those that Skein runs on.
pub(super) fn first_release_for(capability: usize) -> Version {
    match capability {
        ..=90 => (12, 0),
        100 | 101 | 120 => (12, 8),
        103 | 121 => (12, 9),
        _ => (13, 0),
    }
}

/// Loads both libraries for good, for a card of this compute capability and a driver that supports this major version
/// of CUDA.
pub(super) fn load(capability: usize, driver_major: i32) -> Result<(Nvrtc, &'static CublasLt)> {
    if driver_major < 12 {
        return Err(Error::Failed(format!(
            "the NVIDIA driver supports CUDA {driver_major}, and Skein needs 12 or later"
        )));
    }
    match (Nvrtc::find(capability, driver_major), CublasLt::find(capability, driver_major)) {
        (Err(no_nvrtc), Err(no_cublas)) => Err(Error::Failed(format!("{no_nvrtc}; and {no_cublas}"))),
        (nvrtc, cublas) => Ok((nvrtc?, Box::leak(Box::new(cublas?)))),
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
