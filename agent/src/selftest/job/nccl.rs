//! Finds NCCL and calls it, as a job does that opens it by itself.

use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int};
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use collsynth_model::Kind;
use libloading::Library;

use super::process::Process;

const NAME: &str = "libnccl.so.2";
const IN_WHEEL: &str = "nvidia/nccl/lib/libnccl.so.2";
const PYTHON_PATIENCE: Duration = Duration::from_secs(10);

/// Calls a function of an [`Nccl`], whose arguments have these types in `nccl.h`.
macro_rules! call {
    ($nccl:expr, $name:expr $(, $value:expr => $type:ty)* $(,)?) => {
        $nccl
            .function::<unsafe extern "C" fn($($type),*) -> std::ffi::c_int>($name)
            .and_then(|function| $nccl.outcome($name, function($($value),*)))
    };
}
pub(super) use call;

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct UniqueId(pub [u8; 128]);

pub struct Nccl {
    library: Library,
    /// A path, or a name that the loader finds.
    pub file: PathBuf,
    /// Such as 22809 for 2.28.9.
    pub version: c_int,
}

impl Nccl {
    /// The one on the loader's path, or else the one in the wheels of `python3`.
    pub fn find() -> anyhow::Result<Self> {
        Self::open(NAME.as_ref()).or_else(|by_name| {
            let folders = python_path().unwrap_or_default();
            let mut files = folders.lines().map(|folder| Path::new(folder).join(IN_WHEEL));
            let file = files.find(|file| file.is_absolute() && file.exists());
            Self::open(&file.with_context(|| {
                format!("NCCL is neither in the wheels of python3 nor installed ({by_name})")
            })?)
        })
    }

    pub fn open(file: &Path) -> anyhow::Result<Self> {
        // SAFETY: NCCL's initializers have no preconditions.
        let library = unsafe { Library::new(file) }
            .map_err(|error| anyhow!("{}", error.source().unwrap_or(&error)))?;
        let (nccl, mut version) = (Self { library, file: file.into(), version: 0 }, 0);
        // SAFETY: NCCL stores one number.
        unsafe { call!(nccl, "ncclGetVersion", &raw mut version => *mut c_int) }?;
        Ok(Self { version, ..nccl })
    }

    /// Alltoall, gather and scatter came with NCCL 2.28.
    pub(super) fn collectives(&self) -> Vec<Kind> {
        // SAFETY: the function is not called.
        let exists = |kind: &Kind| unsafe { self.function::<fn()>(function_of(*kind)) }.is_ok();
        Kind::STANDARD.into_iter().filter(exists).collect()
    }

    /// # Safety
    /// `T` is the function's type.
    pub(super) unsafe fn function<T: Copy>(&self, name: &str) -> anyhow::Result<T> {
        let function = unsafe { self.library.get::<T>(name) }.ok().map(|function| *function);
        function.with_context(|| format!("{} has no {name}", self.file.display()))
    }

    pub(super) fn outcome(&self, name: &str, status: c_int) -> anyhow::Result<()> {
        type Describe = unsafe extern "C" fn(c_int) -> *const c_char;
        ensure!(status == 0, "{name} failed: {}. NCCL_DEBUG=WARN tells more", {
            // SAFETY: the signature is that of nccl.h, and every status has a text.
            unsafe { CStr::from_ptr(self.function::<Describe>("ncclGetErrorString")?(status)) }
                .to_string_lossy()
        });
        Ok(())
    }
}

pub(super) fn function_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Allreduce => "ncclAllReduce",
        Kind::Allgather => "ncclAllGather",
        Kind::ReduceScatter => "ncclReduceScatter",
        Kind::Alltoall => "ncclAlltoAll",
        Kind::Broadcast => "ncclBroadcast",
        Kind::Reduce => "ncclReduce",
        Kind::Gather => "ncclGather",
        Kind::Scatter => "ncclScatter",
        Kind::Scan | Kind::Custom => unreachable!("NCCL has no {kind}"),
    }
}

/// The folders from which `python3` imports, one on each line.
fn python_path() -> anyhow::Result<String> {
    let (mut output, mut folders) = (tempfile::tempfile()?, String::new());
    let mut python = Command::new("python3");
    python.args(["-c", r"import sys; print(*sys.path, sep='\n')"]);
    python.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(Stdio::null());
    Process::start(python)?.wait(Instant::now() + PYTHON_PATIENCE)?;
    output.rewind()?;
    output.read_to_string(&mut folders)?;
    Ok(folders)
}
