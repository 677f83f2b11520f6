//! The plans that a job makes for itself, one case for each line of stdin: `COLLECTIVE TOPOLOGY
//! SIZE`, where the topology is a name or a file. Prints one JSON object for each.

use std::error::Error;
use std::time::Duration;

use collsynth_model::{Collective, JOB_BLOCKS, Request, parse_size};
use collsynth_synthesize::quick_for_job;
use collsynth_topology as topology;
use collsynth_topology::Options;
use collsynth_verify::verify;
use nix::time::{ClockId, clock_gettime};

fn cpu_time() -> nix::Result<Duration> {
    clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from)
}

fn main() -> Result<(), Box<dyn Error>> {
    for line in std::io::stdin().lines() {
        let line = line?;
        let [kind, name, size] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!("`{line}` is not COLLECTIVE TOPOLOGY SIZE").into());
        };
        let topology = topology::load(name, &Options::default())?.topology;
        let collective = Collective::new(kind.parse()?, topology.gpus(), 0)?;
        let request = Request::new(topology, collective, parse_size(size)?)?;
        let began = cpu_time()?;
        let plan = quick_for_job(&request, JOB_BLOCKS)?;
        let planned = cpu_time()?;
        let plan = verify(plan.into_inner())?;
        let verified = cpu_time()?;
        println!(
            r#"{{"predicted_us": {}, "nccl_us": {}, "use_nccl": {}, "cpu_s": {}, "verify_s": {}}}"#,
            plan.predicted_us,
            plan.nccl_us.ok_or("NCCL cannot run this")?,
            plan.use_nccl(),
            (planned - began).as_secs_f64(),
            (verified - planned).as_secs_f64()
        );
    }
    Ok(())
}
