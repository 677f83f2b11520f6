//! The job's own NCCL: the first that it has loaded.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use collsynth_runtime::{library_of, loaded_libraries};

/// An `ncclResult_t`.
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const CUDA_ERROR: Status = 1;
pub const INTERNAL_ERROR: Status = 3;
pub const INVALID_USAGE: Status = 5;

/// Calls a function of the job's NCCL, whose arguments have these types in `nccl.h`.
macro_rules! nccl {
    ($name:ident($($value:expr => $type:ty),* $(,)?)) => {{
        static FUNCTION: $crate::real::Function = $crate::real::Function::new();
        match FUNCTION.get(concat!(stringify!($name), "\0")) {
            None => $crate::real::INVALID_USAGE,
            Some(address) => {
                type Function = unsafe extern "C" fn($($type),*) -> $crate::real::Status;
                std::mem::transmute::<*mut std::ffi::c_void, Function>(address)($($value),*)
            }
        }
    }};
}
pub(crate) use nccl;

pub struct Function(AtomicPtr<c_void>);

impl Function {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    #[inline]
    pub fn get(&self, name: &str) -> Option<*mut c_void> {
        let mut address = self.0.load(Relaxed);
        if address.is_null() {
            address = find(CStr::from_bytes_with_nul(name.as_bytes()).ok()?)?;
            self.0.store(address, Relaxed);
        }
        Some(address)
    }
}

/// `None` if the job has loaded no NCCL yet, or one without this function.
pub fn find(name: &CStr) -> Option<*mut c_void> {
    static NCCL: OnceLock<usize> = OnceLock::new();
    let library = match NCCL.get() {
        Some(library) => library,
        None => {
            let version = |path: &Path| symbol(open_loaded(path)?, c"ncclGetVersion");
            let function = loaded_libraries().iter().find_map(|path| version(path))?;
            let library = open_loaded(&library_of(function)?)?;
            NCCL.get_or_init(|| library)
        }
    };
    symbol(*library, name)
}

fn open_loaded(path: &Path) -> Option<usize> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: this loads nothing, so no code runs.
    let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    (!library.is_null()).then_some(library as usize)
}

fn symbol(library: usize, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the library is never closed.
    let address = unsafe { loader_dlsym()(library as *mut c_void, name.as_ptr()) };
    (!address.is_null()).then_some(address)
}

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The C library's `dlsym`, which ours hides.
pub fn loader_dlsym() -> Dlsym {
    // The first version of the C library on each architecture, which all later ones still have.
    const VERSION: &CStr =
        if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
    static DLSYM: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    // SAFETY: that symbol has this signature.
    unsafe {
        if DLSYM.load(Relaxed).is_null() {
            DLSYM
                .store(libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr()), Relaxed);
        }
        std::mem::transmute::<*mut c_void, Dlsym>(DLSYM.load(Relaxed))
    }
}

/// Such as 22809 for 2.28.9, or 0 without an NCCL.
pub fn version() -> c_int {
    let mut version = 0;
    // SAFETY: NCCL stores one number.
    unsafe { nccl!(ncclGetVersion(&raw mut version => *mut c_int)) };
    version
}
