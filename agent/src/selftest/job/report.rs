//! What the preloaded library says of this process's calls.

use anyhow::Context;
use libloading::os::unix::Library;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Report {
    pub calls: Vec<Route>,
    pub warnings: Vec<String>,
}

/// Where the calls of one collective and size ran.
#[derive(Debug, Serialize, Deserialize)]
pub struct Route {
    pub collective: String,
    pub max_size: u64,
    pub on_plan: u64,
    /// Why calls went to NCCL, if any did.
    pub reason: Option<String>,
    /// `None` if there was no race.
    pub times: Option<Times>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Times {
    pub plan_us: f64,
    pub nccl_us: f64,
}

impl Report {
    pub fn read() -> anyhow::Result<Self> {
        type Write = unsafe extern "C" fn(*mut u8, usize) -> usize;
        // SAFETY: the signature is the library's, which writes only a report that fits.
        unsafe {
            let write = Library::this().get::<Write>("collsynth_report").ok();
            let write = write.context("the library is not loaded")?;
            let mut text = vec![0; write(std::ptr::null_mut(), 0)];
            write(text.as_mut_ptr(), text.len());
            serde_json::from_slice(&text).context("the library's report cannot be read")
        }
    }
}
