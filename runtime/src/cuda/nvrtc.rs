//! Finds an NVRTC that suits the GPU and the driver, and calls it.

use std::error::Error as _;
use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use libloading::os::unix::{Library, Symbol};

use super::{Compiled, Handle};
use crate::{Error, loaded_libraries};

const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];
/// Where the wheels of CUDA 13 and of CUDA 12 put it, below the package `nvidia`.
const IN_WHEELS: [&str; 2] = ["cu13/lib", "cuda_nvrtc/lib"];

type Texts = *const *const c_char;

pub struct Nvrtc {
    library: Library,
    major: i32,
    capabilities: Vec<i32>,
    /// Tells this NVRTC from others, for the cache.
    pub identity: String,
}

impl Nvrtc {
    /// The first that can compile for this GPU and whose code a driver of this CUDA can load.
    pub fn find(capability: u32, cuda: i32) -> Result<&'static Self, Error> {
        static FOUND: Mutex<Vec<&Nvrtc>> = Mutex::new(Vec::new());
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(nvrtc) = found.iter().find(|nvrtc| nvrtc.suits(capability, cuda).is_ok()) {
            return Ok(nvrtc);
        }
        let named = std::env::var_os("COLLSYNTH_NVRTC").filter(|path| !path.is_empty());
        let mut reason = format!("neither {} nor {} was found", NAMES[0], NAMES[1]);
        for path in named.clone().map_or_else(candidates, |path| vec![path.into()]) {
            match Self::open(&path).map(|nvrtc| (nvrtc.suits(capability, cuda), nvrtc)) {
                Ok((Ok(()), nvrtc)) => {
                    let nvrtc = &*Box::leak(Box::new(nvrtc));
                    found.push(nvrtc);
                    return Ok(nvrtc);
                }
                Ok((Err(lack), _)) => reason = format!("{} {lack}", path.display()),
                Err(error) if named.is_some() || !error.contains("cannot open shared object") => {
                    reason = error
                }
                Err(_) => {}
            }
        }
        Err(Error::NoNvrtc(reason))
    }

    fn suits(&self, capability: u32, cuda: i32) -> Result<(), String> {
        if self.major > cuda {
            Err(format!("is of CUDA {}, and the driver of CUDA {cuda}", self.major))
        } else if !self.capabilities.contains(&(capability as i32)) {
            Err(format!("cannot compile for sm_{capability}"))
        } else {
            Ok(())
        }
    }

    fn open(path: &Path) -> Result<Self, String> {
        type Numbers = unsafe extern "C" fn(*mut i32) -> i32;
        type Version = unsafe extern "C" fn(*mut i32, *mut i32) -> i32;
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: NVRTC's initializers have no preconditions, and the signatures are nvrtc.h's.
        unsafe {
            let library = Library::new(path).map_err(explain)?;
            let version = entry::<Version>(&library, "nvrtcVersion")?;
            version(&raw mut major, &raw mut minor);
            entry::<Numbers>(&library, "nvrtcGetNumSupportedArchs")?(&raw mut count);
            let mut capabilities = vec![0; count as usize];
            entry::<Numbers>(&library, "nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr());

            // NVRTC asks for this by name, which the loader finds only if it is already loaded.
            let file = crate::library_of(version.into_raw()).unwrap_or(path.into());
            let builtins = file.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
            let _ = Library::new(&builtins).map(Library::into_raw);
            let bytes = file.metadata().map_or(0, |file| file.len());
            Ok(Self { library, major, capabilities, identity: format!("{major}.{minor} {bytes}") })
        }
    }

    /// `sources` holds the file to compile, and then its headers. An error is the compiler's log.
    pub fn compile(
        &self,
        sources: &[(&CStr, &str)],
        options: &[String],
    ) -> Result<Compiled, String> {
        type Create = unsafe extern "C" fn(
            *mut Handle,
            *const c_char,
            *const c_char,
            i32,
            Texts,
            Texts,
        ) -> i32;
        type Compile = unsafe extern "C" fn(Handle, i32, Texts) -> i32;
        type Destroy = unsafe extern "C" fn(*mut Handle) -> i32;
        let own = |text: &str| CString::new(text).expect("our own text has no NUL");
        let pointers = |texts: &[CString]| texts.iter().map(|t| t.as_ptr()).collect::<Vec<_>>();
        let contents: Vec<_> = sources.iter().map(|(_, content)| own(content)).collect();
        let options: Vec<_> = options.iter().map(|option| own(option)).collect();
        let names: Vec<_> = sources.iter().map(|(name, _)| name.as_ptr()).collect();
        let (texts, flags, mut program) = (pointers(&contents), pointers(&options), 0);
        // SAFETY: the signatures are nvrtc.h's, and all texts outlive the calls.
        unsafe {
            let create = entry::<Create>(&self.library, "nvrtcCreateProgram")?;
            let compile = entry::<Compile>(&self.library, "nvrtcCompileProgram")?;
            let destroy = entry::<Destroy>(&self.library, "nvrtcDestroyProgram")?;
            let (count, headers) = (texts.len() as i32 - 1, texts[1..].as_ptr());
            let status =
                create(&raw mut program, texts[0], names[0], count, headers, names[1..].as_ptr());
            if status != 0 {
                return Err(format!("error {status}"));
            }
            let status = compile(program, flags.len() as i32, flags.as_ptr());
            let (log, cubin) = (self.fetch(program, "ProgramLog"), self.fetch(program, "CUBIN"));
            destroy(&raw mut program);
            let log = String::from_utf8_lossy(&log?).trim_end_matches('\0').trim().to_owned();
            if status == 0 {
                Ok(Compiled { cubin: cubin?, log })
            } else {
                Err(format!("error {status} {log}"))
            }
        }
    }

    unsafe fn fetch(&self, program: Handle, what: &str) -> Result<Vec<u8>, String> {
        type Get<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;
        let mut size = 0;
        unsafe {
            entry::<Get<usize>>(&self.library, &format!("nvrtcGet{what}Size"))?(
                program,
                &raw mut size,
            );
            let mut bytes = vec![0; size];
            match entry::<Get<u8>>(&self.library, &format!("nvrtcGet{what}"))?(
                program,
                bytes.as_mut_ptr(),
            ) {
                0 => Ok(bytes),
                status => Err(format!("error {status}")),
            }
        }
    }
}

unsafe fn entry<T>(library: &Library, name: &str) -> Result<Symbol<T>, String> {
    unsafe { library.get(name) }.map_err(explain)
}

fn explain(error: libloading::Error) -> String {
    error.source().map_or(error.to_string(), ToString::to_string)
}

/// By name, which finds one that the job has loaded or that is on the loader's path. Then beside
/// the job's other wheels from NVIDIA, and last in a toolkit.
fn candidates() -> Vec<PathBuf> {
    let mut folders = vec![PathBuf::new()];
    for library in loaded_libraries() {
        let package = library.ancestors().find(|folder| folder.ends_with("nvidia"));
        folders.extend(package.iter().flat_map(|package| IN_WHEELS.map(|lib| package.join(lib))));
    }
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let toolkits = named.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    folders.extend(toolkits.filter(|root| root.is_absolute()).map(|root| root.join("lib64")));
    folders.iter().flat_map(|folder| NAMES.map(|name| folder.join(name))).collect()
}
