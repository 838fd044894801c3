//! NVRTC, in a version that can compile for the card at hand.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use libloading::Library;

use super::libraries::{CudaLibrary, Version};

type Program = *mut c_void;
type Strings = *const *const c_char;

pub(super) struct Nvrtc {
    pub(super) version: Version,
    /// The compute capabilities that it compiles for: 75 for 7.5.
    capabilities: Vec<c_int>,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    error_text: unsafe extern "C" fn(c_int) -> *const c_char,
    cubin: Output,
    log: Output,
}

/// The two calls that fetch one of a program's results.
struct Output {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    read: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

impl CudaLibrary for Nvrtc {
    const NAME: &str = "NVRTC";
    const STEM: &str = "nvrtc";
    const PACKAGE: &str = "nvidia-cuda-nvrtc";
    const DLLS: [&str; 2] = ["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"];

    /// A library stays loaded for good, so that its functions do.
    fn load(file: &Path) -> Option<Self> {
        // SAFETY: this is NVIDIA's library, whose initialisers are sound, and each type is that of nvrtc.h.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::new(file).ok()?);
            let version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int = *library.get("nvrtcVersion").ok()?;
            let count: unsafe extern "C" fn(*mut c_int) -> c_int = *library.get("nvrtcGetNumSupportedArchs").ok()?;
            let list: unsafe extern "C" fn(*mut c_int) -> c_int = *library.get("nvrtcGetSupportedArchs").ok()?;
            let (mut major, mut minor, mut length) = (0, 0, 0);
            if version(&mut major, &mut minor) != 0 || count(&mut length) != 0 {
                return None;
            }
            let mut capabilities = vec![0; usize::try_from(length).ok()?];
            list(capabilities.as_mut_ptr());

            // NVRTC looks for this by its bare name, which finds it once it is loaded.
            let builtins = file.with_file_name(if cfg!(windows) {
                format!("nvrtc-builtins64_{major}{minor}.dll")
            } else {
                format!("libnvrtc-builtins.so.{major}.{minor}")
            });
            std::mem::forget(Library::new(&builtins));
            let output = |size: &str, read: &str| {
                Some(Output { size: *library.get(size).ok()?, read: *library.get(read).ok()? })
            };
            Some(Self {
                version: (major, minor),
                capabilities,
                create: *library.get("nvrtcCreateProgram").ok()?,
                compile: *library.get("nvrtcCompileProgram").ok()?,
                destroy: *library.get("nvrtcDestroyProgram").ok()?,
                error_text: *library.get("nvrtcGetErrorString").ok()?,
                cubin: output("nvrtcGetCUBINSize", "nvrtcGetCUBIN")?,
                log: output("nvrtcGetProgramLogSize", "nvrtcGetProgramLog")?,
            })
        }
    }

    fn version(&self) -> Version {
        self.version
    }

    fn knows(&self, capability: usize) -> bool {
        self.capabilities.contains(&(capability as c_int))
    }
}

impl Nvrtc {
    /// Gives the machine code and the compiler's warnings, or else why there is none. A header is a name and a text.
    pub(super) fn compile(
        &self,
        name: &str,
        text: &str,
        headers: &[(&str, &str)],
        options: &[String],
    ) -> Result<(Vec<u8>, String), String> {
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>();
        let (name, text) = (c_string(name), c_string(text));
        let (names, texts): (Vec<_>, Vec<_>) =
            headers.iter().map(|(name, text)| (c_string(name), c_string(text))).unzip();
        let options: Vec<_> = options.iter().map(|option| c_string(option)).collect();
        let (names, texts, options) = (pointers(&names), pointers(&texts), pointers(&options));

        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, which is destroyed once.
        unsafe {
            let count = names.len() as c_int;
            self.check((self.create)(
                &mut program,
                text.as_ptr(),
                name.as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
            ))?;
            let compiled = self.check((self.compile)(program, options.len() as c_int, options.as_ptr()));
            let cubin = compiled.and_then(|()| self.fetch(program, &self.cubin));
            let log = self.fetch(program, &self.log).unwrap_or_default();
            (self.destroy)(&mut program);
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().trim().to_owned();
            match cubin {
                Ok(cubin) => Ok((cubin, log)),
                Err(error) if log.is_empty() => Err(error),
                Err(_) => Err(log),
            }
        }
    }

    /// # Safety
    /// The program must be live.
    unsafe fn fetch(&self, program: Program, output: &Output) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC names.
        unsafe {
            self.check((output.size)(program, &mut size))?;
            let mut bytes = vec![0; size];
            self.check((output.read)(program, bytes.as_mut_ptr())).map(|()| bytes)
        }
    }

    fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC gives a static string for any code.
        Err(unsafe { CStr::from_ptr((self.error_text)(code)) }.to_string_lossy().into_owned())
    }
}

#[cfg(test)]
mod tests {
    use std::env;
    use std::io::{self, Write};
    use std::path::PathBuf;

    use super::*;
    use crate::cuda::libraries;

    /// The old one must be from before 12.8, which was the first to compile for an RTX 5090.
    #[test]
    fn an_old_nvrtc_is_passed_over_for_a_card_that_it_does_not_know() {
        let (Some(old), Ok(found)) = (env::var_os("SKEIN_TEST_OLD_NVRTC"), Nvrtc::find(120, 13)) else {
            assert!(env::var_os("SKEIN_TEST_NO_SKIPS").is_none(), "two versions of NVRTC cannot be found");
            let _ = writeln!(io::stderr(), "SKIPPED: this needs NVRTC, and an older one as SKEIN_TEST_OLD_NVRTC");
            return;
        };
        assert!(found.version >= (12, 8));
        let both = || [PathBuf::from(&old)].into_iter().chain(libraries::installed("nvrtc", 13));
        for (capability, is_old) in [(80, true), (120, false)] {
            let nvrtc = Nvrtc::choose(both(), capability, 13).unwrap();
            assert_eq!(nvrtc.version < (12, 8), is_old);
            let options = [format!("--gpu-architecture=sm_{capability}")];
            let (cubin, _) = nvrtc.compile("k.cu", "__global__ void k(int* x) { *x = 1; }", &[], &options).unwrap();
            assert!(cubin.starts_with(b"\x7fELF"));
            assert!(nvrtc.compile("k.cu", "nonsense", &[], &options).unwrap_err().contains("k.cu(1)"));
        }

        let refusal =
            |files: &[&std::ffi::OsStr]| Nvrtc::choose(files.iter().map(PathBuf::from), 120, 13).err().unwrap();
        assert!(refusal(&[&old]).to_string().contains("12.0 needs NVRTC 12.8 or later"));
        assert!(refusal(&[&old]).to_string().contains("finds only 12."));
        assert!(refusal(&[]).to_string().contains("finds none"));
    }
}
