//! `collsynth-agent run`: a sweep of sizes, as nccl-tests makes one.

use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use clap::value_parser;
use collsynth_agent::{Device, Executor, Operator, Options, Repeat, protocol_used};
use collsynth_model::{Op, Program, Protocol, Step, format_size, parse_size};
use collsynth_topology::parse_gpus;
use collsynth_verify::Verified;
use itertools::Itertools;
use serde_json::json;

use crate::choose::gpus_wired_as;
use crate::elements::{ElementType, OPERATORS, OneOrAll, TYPES, one_or_all};
use crate::load::{Loaded, Source};
use crate::table::{self, Row};
use crate::{DeviceName, Failure};

/// That of nccl-tests, for a file that was made for no one size.
const DEFAULT_SIZE: u64 = 32 << 20;
/// The host is for checking results, which a large size only slows down.
const MOST_DEFAULT_SIZE_ON_HOST: u64 = 1 << 20;
const MAX_SIZES: usize = 100_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// The first size, such as 4K [default: the plan's size, or 32M; on the host at most 1M]
    #[arg(short = 'b', long, value_parser = parse_size, value_name = "SIZE")]
    minbytes: Option<u64>,
    /// The last size [default: the first]
    #[arg(short = 'e', long, value_parser = parse_size, value_name = "SIZE")]
    maxbytes: Option<u64>,
    /// The factor from one size to the next
    #[arg(short = 'f', long, default_value_t = 2, value_parser = value_parser!(u64).range(2..), value_name = "N")]
    stepfactor: u64,
    /// The step from one size to the next, in place of a factor
    #[arg(short = 'i', long, value_parser = parse_size, conflicts_with = "stepfactor", value_name = "SIZE")]
    stepbytes: Option<u64>,
    /// The type of the elements. Those of fp8 are only for collectives that do not add
    #[arg(short, long, default_value = "f32", ignore_case = true, value_parser = one_or_all(&TYPES), value_name = "TYPE")]
    datatype: OneOrAll<ElementType>,
    /// How elements are reduced
    #[arg(short, long, default_value = "sum", ignore_case = true, value_parser = one_or_all(&OPERATORS))]
    op: OneOrAll<Operator>,
    /// Timed launches at each size
    #[arg(short = 'n', long, default_value_t = 20, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    iters: u32,
    /// Launches before those
    #[arg(short, long, alias = "warmup_iters", default_value_t = 1, value_name = "N")]
    warmup_iters: u32,
    /// Checked runs after those, each on fresh inputs
    #[arg(short, long, default_value_t = 1, value_name = "N")]
    check: u32,
    /// Spread the ranks over this many GPUs [default: one for each rank, or else one for all]
    #[arg(short = 'g', long, value_name = "N")]
    ngpus: Option<usize>,
    /// The GPU of each rank, such as 0,1,4 [default: GPUs that are wired as the plan's]
    #[arg(long, value_name = "LIST")]
    gpus: Option<String>,
    /// This machine's wiring: a name such as dgx1, or a file such as the output of `nvidia-smi topo -m`
    #[arg(short, long, default_value = "local", conflicts_with = "gpus")]
    topology: String,
    /// Capture the timed launches in a CUDA graph, and replay it this many times
    #[arg(short = 'G', long, default_value_t = 0, value_name = "N")]
    cudagraph: u32,
    /// Give up when one wait in the kernel takes this long
    #[arg(short = 'T', long, default_value_t = 60, value_parser = value_parser!(u64).range(1..), value_name = "SECONDS")]
    timeout: u64,
    #[command(flatten)]
    source: Source,
}

pub fn run(arguments: &Arguments, device_name: DeviceName, json: bool) -> Result<(), Failure> {
    let loaded = arguments.source.load()?;
    let types = arguments.types(&loaded).map_err(Failure::BadInput)?;
    let mut device = device_name.open()?;
    let chosen = arguments.choose_gpus(&loaded, &device).map_err(Failure::BadInput)?;
    if let Some(gpus) = &chosen {
        device = Device::cuda_on(gpus)?;
    }
    let sizes = arguments.sizes(&loaded, &device).map_err(Failure::BadInput)?;
    let first = &loaded.programs[0];
    let ranks = first.ranks.len();
    let gpus = device.gpus_for(ranks, arguments.ngpus)?;
    let mut description = device.describe(ranks, gpus);
    if let Some(chosen) = &chosen {
        description += &format!(" (GPUs {})", chosen[..gpus].iter().join(","));
    }
    warn(&loaded);

    let reduces = table::reduces(&first.collective) || !loaded.has_definition;
    let operators = if reduces { &arguments.op.0[..] } else { &[Operator::Sum] };
    let checks = if loaded.has_definition { arguments.check } else { 0 };
    let mut rows = Vec::new();
    for element_type in types {
        let data_type = element_type.runs_as();
        for &operator in operators {
            for &size in &sizes {
                let options = Options {
                    data_type,
                    operator,
                    elements_per_part: size / data_type.bytes() / first.collective.parts() as u64,
                    gpus: Some(gpus),
                    timeout: Duration::from_secs(arguments.timeout),
                    ..Options::default()
                };
                let measure = |program: &Verified<Program>| {
                    let (time, wrong) = arguments.measure(&device, program, options, checks)?;
                    Ok::<_, Failure>(Row::new(program, element_type, &options, time, wrong))
                };
                let line = loaded.programs.iter().map(measure).collect::<Result<Vec<_>, _>>()?;
                if !json && rows.is_empty() {
                    table::print_header(&loaded, &description);
                }
                if !json {
                    table::print_line(&line);
                }
                rows.extend(line);
            }
        }
    }

    let wrong: Option<u64> = rows.iter().map(|row| row.wrong).sum();
    if json {
        let result = json!({
            "device": device_name.name(),
            "description": description,
            "id": loaded.plan.map(|(id, _)| id.to_string()),
            "collective": first.collective.name(),
            "ranks": ranks,
            "gpus": if device.is_gpu() { gpus } else { 0 },
            "protocol": protocol_used(first).name(),
            "rows": rows,
        });
        println!("{result:#}");
    } else {
        table::print_footer(&rows, wrong);
    }
    match wrong {
        Some(wrong @ 1..) => Err(Failure::Wrong(anyhow!("{wrong} elements are wrong"))),
        _ => Ok(()),
    }
}

/// Also looks at the steps, since an XML file may not say what it computes.
fn adds(program: &Program) -> bool {
    let adds = |step: &Step| {
        let operands = step.senders().count() + u32::from(step.op.reads_source());
        step.op == Op::Reduce || operands > 1
    };
    table::reduces(&program.collective)
        || program.blocks().any(|(_, block)| block.steps.iter().any(adds))
}

fn warn(loaded: &Loaded) {
    let changed = |program: &&Verified<Program>| protocol_used(program) != program.protocol;
    match loaded.programs.iter().find(changed).map(|program| program.protocol) {
        Some(Protocol::Ll128) => eprintln!("note: the kernel has no LL128, so this runs as Simple"),
        Some(_) => eprintln!(
            "note: this runs as Simple: it orders some accesses by its messages, which LL cannot do"
        ),
        None => {}
    }
    if !loaded.has_definition {
        eprintln!(
            "warning: the file does not say what it computes, so no result is checked: \
             name that with --collective"
        );
    }
}

impl Arguments {
    /// `None` where it makes no difference: on the host, for XML, and for ranks that share GPUs.
    fn choose_gpus(&self, loaded: &Loaded, device: &Device) -> anyhow::Result<Option<Vec<usize>>> {
        let (program, most) = (&loaded.programs[0], device.gpus());
        let named = self.gpus.as_deref().map(parse_gpus).transpose()?.map(|lists| lists.concat());
        let ranks = program.ranks.len();
        match (named, &loaded.topology) {
            _ if !device.is_gpu() => Ok(None),
            (Some(gpus), _) => {
                let are_here = gpus.iter().all_unique() && gpus.iter().all(|&gpu| gpu < most);
                ensure!(are_here, "--gpus must name different GPUs, from 0 to {}", most - 1);
                let wanted = self.ngpus.unwrap_or(ranks);
                ensure!(gpus.len() == wanted, "--gpus must name {wanted} GPUs, or as many as -g");
                Ok(Some(gpus))
            }
            (None, Some(priced)) if ranks > 1 && device.gpus_for(ranks, self.ngpus)? == ranks => {
                gpus_wired_as(priced, program, &self.topology).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// Where the program adds, `all` leaves fp8 out.
    fn types(&self, loaded: &Loaded) -> anyhow::Result<Vec<ElementType>> {
        let adds = loaded.programs.iter().any(|program| adds(program));
        match self.datatype.0[..] {
            [ElementType::Fp8(name)] if adds => bail!(
                "this {} adds, and the kernel can only move {name}: choose another type with -d",
                loaded.programs[0].collective.name()
            ),
            ref all => {
                let can_run =
                    |given: &ElementType| !adds || matches!(given, ElementType::Native(_));
                Ok(all.iter().copied().filter(can_run).collect())
            }
        }
    }

    fn sizes(&self, loaded: &Loaded, device: &Device) -> anyhow::Result<Vec<u64>> {
        let usual = loaded.plan.map_or(DEFAULT_SIZE, |(_, size)| size);
        let usual = if device.is_gpu() { usual } else { usual.min(MOST_DEFAULT_SIZE_ON_HOST) };
        let first = self.minbytes.unwrap_or(usual.min(self.maxbytes.unwrap_or(usual)));
        let last = self.maxbytes.unwrap_or(first);
        ensure!(first <= last, "-b {} is above -e {}", format_size(first), format_size(last));
        let next = |&size: &u64| match self.stepbytes {
            Some(step) => size.checked_add(step),
            None => size.checked_mul(self.stepfactor).map(|next| next.max(1)),
        };
        let all = std::iter::successors(Some(first), next).take_while(|&size| size <= last);
        let sizes: Vec<_> = all.take(MAX_SIZES + 1).collect();
        ensure!(sizes.len() <= MAX_SIZES, "that is over {MAX_SIZES} sizes: raise -i");
        Ok(sizes)
    }

    /// The time of one launch, and the wrong elements if any run was checked.
    fn measure(
        &self,
        device: &Device,
        program: &Verified<Program>,
        options: Options,
        checks: u32,
    ) -> Result<(Duration, Option<u64>), Failure> {
        let mut executor = Executor::new(device, program, options)?;
        executor.write_inputs(0)?;
        executor.run(Repeat::launches(self.warmup_iters))?;
        let repeat = Repeat { launches: self.iters, graph_replays: self.cudagraph };
        let time = executor.run(repeat)?;
        let wrong = (1..=checks).map(|seed| executor.check(seed.into(), repeat.shortest()));
        let wrong = wrong.sum::<Result<u64, _>>()?;
        Ok((time, (checks > 0).then_some(wrong)))
    }
}
