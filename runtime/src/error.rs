//! Why a run could not be made, or did not end.

use collsynth_model::{Rank, format_size};

use crate::Stall;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no GPU can be used: {0}. To run on CPU threads instead, pass --device host")]
    NoGpu(String),
    #[error(
        "NVRTC, which compiles the kernel, cannot be loaded: {0}. Install that of CUDA 12 or 13, \
         from the toolkit or with pip, or set COLLSYNTH_NVRTC to its path"
    )]
    NoNvrtc(String),
    #[error("NVRTC cannot compile the kernel for {architecture}: {log}")]
    Compile { architecture: String, log: String },
    #[error("CUDA could not {action}: {reason}")]
    Cuda { action: &'static str, code: i32, reason: String },
    #[error("{ranks} ranks can run on 1 to {most} of this machine's GPUs, not on {wanted}")]
    Gpus { ranks: usize, wanted: usize, most: usize },
    #[error(
        "the program needs {blocks} thread blocks at once on {place}, which holds only {most}: \
         they would wait for each other for ever"
    )]
    NotResident { place: String, blocks: usize, most: usize },
    #[error(
        "the program sends between GPUs {0} and {1}, which have no peer access. Plan again with \
         --without-link {0}-{1}, or run all ranks on one GPU with -g 1"
    )]
    NoPeerAccess(Rank, Rank),
    #[error(
        "this size needs {} of memory on {place}, which has {} to spare",
        format_size(*needed), format_size(*free)
    )]
    Memory { place: String, needed: u64, free: u64 },
    #[error("the plan needs more {0} than a communicator has")]
    DoesNotFit(&'static str),
    #[error("this plan crosses a network, and its legs cannot run here as one launch: {0}")]
    NotOneLaunch(String),
    #[error("a part of {} is above the limit of {}", format_size(*part_bytes), format_size(*most))]
    TooLarge { part_bytes: u64, most: u64 },
    #[error("the host cannot start a thread for each of {0} thread blocks: {1}")]
    Threads(usize, std::io::Error),
    #[error(transparent)]
    Stuck(#[from] Stall),
}
