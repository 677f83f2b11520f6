//! Asks the dynamic loader what this process has loaded.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// In the order in which they were loaded.
pub fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid object, and our own vector.
        unsafe { (*all.cast::<Vec<PathBuf>>()).extend(path((*object).dlpi_name)) };
        0
    }
    let mut all = Vec::<PathBuf>::new();
    // SAFETY: the vector outlives the walk.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

/// The file that holds this function.
pub fn library_of<T>(function: *mut T) -> Option<PathBuf> {
    // SAFETY: the loader only compares the address, and names a file if it finds one.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function.cast(), &raw mut info);
        path(info.dli_fname)
    }
}

unsafe fn path(name: *const c_char) -> Option<PathBuf> {
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) })?;
    (!name.is_empty()).then(|| OsStr::from_bytes(name.to_bytes()).into())
}
