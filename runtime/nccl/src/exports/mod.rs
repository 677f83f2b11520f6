//! The names that this library defines. The loader binds all of NCCL's others to NCCL itself, and
//! the handles are NCCL's own, so those calls never come here.

mod dlsym;
mod lifecycle;
mod operations;

use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::real::{INTERNAL_ERROR, Status};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs our side of a call. `None` if the caller is NCCL itself, which reaches some of its own
/// functions through the loader.
#[inline]
pub fn enter(ours: impl FnOnce() -> Status) -> Option<Status> {
    INSIDE.with(|inside| {
        if inside.replace(true) {
            return None;
        }
        let status = catch_unwind(AssertUnwindSafe(ours)).unwrap_or(INTERNAL_ERROR);
        inside.set(false);
        Some(status)
    })
}

/// Defines functions of `nccl.h`. In a body, `$real` passes the call on as it came.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),*) |$real:pat_param| $body:expr;)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $crate::real::Status {
                // SAFETY: the caller keeps the rules of this function, as NCCL documents them.
                let real = || unsafe { $crate::real::nccl!($name($($argument => $type),*)) };
                let $real = real;
                #[allow(unused_unsafe)]
                $crate::exports::enter(|| unsafe { $body }).unwrap_or_else(real)
            }
        )*

        pub(super) fn address_of(name: &[u8]) -> Option<*mut std::ffi::c_void> {
            $(if name == stringify!($name).as_bytes() {
                return Some($name as *mut std::ffi::c_void);
            })*
            None
        }
    };
}
use export;

/// Returns the length of this process's report, as JSON, and writes it if it fits.
#[unsafe(no_mangle)]
unsafe extern "C" fn collsynth_report(buffer: *mut c_char, capacity: usize) -> usize {
    let report = catch_unwind(|| crate::report::json().to_string()).unwrap_or_default();
    if report.len() <= capacity && !buffer.is_null() {
        // SAFETY: the caller's buffer holds `capacity` bytes.
        unsafe { buffer.copy_from_nonoverlapping(report.as_ptr().cast(), report.len()) };
    }
    report.len()
}
