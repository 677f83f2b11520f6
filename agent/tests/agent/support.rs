use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use collsynth_agent::selftest::programs;
use collsynth_model::{
    Block, Buffer, Collective, LinkKind, Op, Plan, Program, Protocol, RankProgram, Request, Slot,
    Step, Topology, Wiring,
};
use collsynth_verify::{Verified, verify};

#[path = "../../../tests/needs.rs"]
mod needs;
pub use needs::path_from;

pub fn input(index: u32) -> Slot {
    Slot { buffer: Buffer::Input, index }
}

pub fn output(index: u32) -> Slot {
    Slot { buffer: Buffer::Output, index }
}

pub fn scratch(index: u32) -> Slot {
    Slot { buffer: Buffer::Scratch, index }
}

pub fn step(op: Op, source: Slot, destination: Slot, count: u32) -> Step {
    Step::new(op, source, destination, count)
}

/// Two ranks, each with one block that talks to the other.
pub fn two_ranks(collective: Collective, chunks: u32, steps: [Vec<Step>; 2]) -> Program {
    let rank = |(rank, steps): (usize, Vec<Step>)| {
        let peer = vec![1 - rank];
        let block = Block { send_to: peer.clone(), receive_from: peer, channel: 0, steps };
        RankProgram { scratch_chunks: 16, blocks: vec![block] }
    };
    let ranks = steps.into_iter().enumerate().map(rank).collect();
    Program {
        collective,
        chunks,
        in_place: false,
        protocol: Protocol::Simple,
        tile_bytes: 64,
        legs: None,
        ranks,
    }
}

pub fn ring_allreduce(ranks: usize, protocol: Protocol) -> Verified<Program> {
    let options = collsynth_compile::Options {
        protocol,
        tile_bytes: 256,
        paired: true,
        ..Default::default()
    };
    programs::program(&programs::allreduce(ranks, programs::Pattern::Ring), &options)
}

/// Writes a plan file for 64 KiB, whether or not the program is right.
pub fn write_plan(folder: &Path, program: &Program) -> PathBuf {
    let mut wiring = Wiring::with_gpus(program.ranks.len());
    for a in 0..wiring.gpus() {
        (0..a).for_each(|b| wiring.join(a, b, 25.0, LinkKind::Nvlink));
    }
    let request =
        Request::new(Topology::new(wiring).unwrap(), program.collective.clone(), 64 << 10);
    let plan = Plan {
        layout: Default::default(),
        request: Request { in_place: program.in_place, ..request.unwrap() },
        program: program.clone(),
        schedule: None,
        method: "ring".into(),
        predicted_us: 2.0,
        score: collsynth_model::Score::WORST,
        bound_us: 1.0,
        limited_by: "the links".into(),
        nccl_us: None,
    };
    let path = folder.join("allreduce.plan");
    std::fs::write(&path, collsynth_proto::v1::PlanFile::from(&plan).into_bytes()).unwrap();
    path
}

pub fn verified(program: Program) -> Verified<Program> {
    verify(program).unwrap()
}

pub fn agent() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collsynth-agent"));
    command.env_remove("COLLSYNTH_SERVER").env_remove("COLLSYNTH_TOKEN_FILE");
    command
}

/// The agent on the stand-ins, with this folder as its cache.
pub fn agent_on_stand_ins(cache: &Path) -> Command {
    let mut command =
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/stand-in"));
    command.env_remove("COLLSYNTH_NVRTC").env("COLLSYNTH_CACHE_DIR", cache);
    command.arg(agent().get_program());
    command
}

/// Runs a command that must end with `status`. Returns its stdout and stderr.
pub fn expect_status(command: &mut Command, status: i32) -> (String, String) {
    let Output { status: found, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(found.code(), Some(status), "{command:?}\n{stdout}\n{stderr}");
    (stdout, stderr)
}

pub fn kernel_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../runtime/kernel")
}

pub fn build_library(source: &Path, library: &Path, flags: &[&str]) {
    let mut compiler = Command::new("g++");
    compiler.args(["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"]);
    expect_status(compiler.args(flags).arg(source).arg("-o").arg(library), 0);
}
