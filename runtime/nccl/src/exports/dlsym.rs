//! Catches the programs that open NCCL themselves and look its functions up, as vLLM and JAX do.

use std::arch::naked_asm;
use std::ffi::{CStr, c_char, c_void};

use super::{lifecycle, operations};
use crate::real::{self, Dlsym, loader_dlsym};

/// Jumps to whatever `choose` returns. A call would not do: the C library reads its caller from
/// the return address, to know what `RTLD_NEXT` and `RTLD_DEFAULT` mean.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        "endbr64",
        "push rdi",
        "push rsi",
        "push rax",
        "call {choose}",
        "pop rsi",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        "stp x29, x30, [sp, -32]!",
        "stp x0, x1, [sp, 16]",
        "bl {choose}",
        "mov x16, x0",
        "ldp x0, x1, [sp, 16]",
        "ldp x29, x30, [sp], 32",
        "br x16",
        choose = sym choose,
    );
}

fn ours(name: &CStr) -> Option<*mut c_void> {
    match name.to_bytes() {
        b"ncclGetLastError" => Some(lifecycle::ncclGetLastError as *mut c_void),
        name if name.starts_with(b"nccl") => {
            operations::address_of(name).or(lifecycle::address_of(name))
        }
        _ => None,
    }
}

unsafe extern "C" fn choose(library: *mut c_void, name: *const c_char) -> Dlsym {
    // SAFETY: the caller of `dlsym` passes a text.
    let is_ours = library != libc::RTLD_NEXT && ours(unsafe { CStr::from_ptr(name) }).is_some();
    if is_ours { look_up } else { loader_dlsym() }
}

/// Hands out our function only in place of the job's NCCL's. So a program that asks whether its
/// NCCL has a function gets the true answer, and a second NCCL is left alone.
unsafe extern "C" fn look_up(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: these are the arguments of `dlsym`. The loader is asked last, so `dlerror` is right.
    unsafe {
        let (theirs, ours) = (real::find(CStr::from_ptr(name)), ours(CStr::from_ptr(name)));
        let found = loader_dlsym()(library, name);
        match ours {
            Some(ours) if theirs == Some(found) => ours,
            Some(ours) if theirs.is_none() && found == ours => {
                loader_dlsym()(libc::RTLD_NEXT, name)
            }
            _ => found,
        }
    }
}
