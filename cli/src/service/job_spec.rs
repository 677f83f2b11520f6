//! A job's ranks, groups and needs, as flags.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use collsynth_client::{parallel_groups, v1};
use collsynth_model::{Kind, Runtime};
use collsynth_proto::WireEnum;
use collsynth_topology::{parse_gpus, parse_hosts, parse_lists};
use itertools::Itertools;

use crate::parse::{List, parse_sizes};
use crate::profile::add_needs;

const WORLD: &str = "world";
/// More than any server takes.
const MOST_RANKS: usize = 1 << 16;

#[derive(clap::Args)]
pub struct SpecArguments {
    /// Where the ranks run, in rank order: HOSTLIST:GPUS, such as gpu[01-04]:0-7 or gpu09:3. Repeat it
    #[arg(long, required = true, num_args = 1.., value_name = "HOSTS:GPUS", value_parser = parse_places)]
    ranks: Vec<List<v1::Place>>,
    /// The size of the tensor-parallel groups, which are the set `tp`
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    tp: Option<u16>,
    /// The size of the pipeline groups, which are the set `pp`
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pp: Option<u16>,
    /// The size of the data-parallel groups, which are the set `dp` [default: the remaining ranks]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    dp: Option<u16>,
    /// A set of groups that run at once, such as experts=0,2/1,3. It replaces a set of that name
    #[arg(long, value_name = "SET=RANKS/RANKS", value_parser = parse_set)]
    groups: Vec<v1::GroupSet>,
    /// Promise that the groups of this set make the same calls in the same order. They can then use
    /// each other's NICs. Repeat it
    #[arg(long, value_name = "SET", value_delimiter = ',')]
    lockstep: Vec<String>,
    /// Such as allreduce:1M..256M for all ranks, dp:allgather:64M, or broadcast@2:4K for root 2
    #[arg(long, value_name = "[SET:]COLLECTIVE:SIZES", value_parser = parse_need)]
    #[arg(required_unless_present = "profile")]
    need: Vec<(String, v1::Need)>,
    /// Take needs from what `collsynth profile --json` has printed
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// What will run the plans: agent (also called torch), msccl, azure or rccl
    #[arg(long, default_value = "agent")]
    runtime: Runtime,
    /// Use a plan even where NCCL is predicted to be as good
    #[arg(long)]
    prefer_plans: bool,
    /// Have the agents run and time each plan that lies within one node
    #[arg(long)]
    measure: bool,
    /// When the job expires, unless it is ended first
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = humantime::parse_duration)]
    lifetime: Duration,
}

impl SpecArguments {
    pub fn spec(&self) -> anyhow::Result<v1::JobSpec> {
        let ranks = self.ranks.concat();
        let all = v1::Group { ranks: (0..ranks.len() as u32).collect() };
        let mut sets = vec![set(WORLD, vec![all.clone()])];
        sets.extend(self.parallel_sets(ranks.len())?);
        sets.retain(|set| self.groups.iter().all(|given| given.name != set.name));
        sets.extend(self.groups.clone());
        let twice = sets.iter().map(|set| &set.name).duplicates().next();
        twice.map_or(Ok(()), |name| Err(anyhow!("--groups names the set `{name}` twice")))?;
        let names = sets.iter().map(|set| &set.name).join(", ");
        let place = |sets: &[v1::GroupSet], name: &str| {
            let place = sets.iter().position(|set| set.name == name.trim());
            place.ok_or_else(|| anyhow!("there is no set `{name}`, only {names}"))
        };
        for (name, need) in &self.need {
            place(&sets, name).map(|at| sets[at].needs.push(*need))?;
        }
        for name in &self.lockstep {
            place(&sets, name).map(|at| sets[at].lockstep = true)?;
        }
        if let Some(path) = &self.profile {
            add_needs(path, ranks.len(), &mut sets)?;
        }
        sets.retain(|set| !set.needs.is_empty());
        Ok(v1::JobSpec {
            ranks,
            group_sets: sets,
            runtime: self.runtime.to_wire(),
            prefer_plans: self.prefer_plans,
            measure: self.measure,
            lifetime: Some(self.lifetime.try_into()?),
        })
    }

    fn parallel_sets(&self, ranks: usize) -> anyhow::Result<Vec<v1::GroupSet>> {
        let [tp, pp] = [self.tp, self.pp].map(|size| usize::from(size.unwrap_or(1)));
        let dp = self.dp.map_or(ranks / (tp * pp), usize::from).max(1);
        ensure!(
            tp * pp * dp == ranks,
            "tp {tp} x pp {pp} x dp {dp} is not the job's {ranks} ranks"
        );
        let sets = parallel_groups(tp as u32, pp as u32, dp as u32);
        Ok(sets.into_iter().map(|(name, groups)| set(name, groups)).collect())
    }
}

fn set(name: &str, groups: Vec<v1::Group>) -> v1::GroupSet {
    v1::GroupSet { name: name.into(), groups, ..Default::default() }
}

fn parse_places(text: &str) -> anyhow::Result<Vec<v1::Place>> {
    let (hosts, gpus) =
        text.rsplit_once(':').context("write HOSTS:GPUS, such as gpu[01-04]:0-7")?;
    let (hosts, gpus) = (parse_hosts(hosts)?, parse_gpus(gpus)?.concat());
    ensure!(hosts.len() * gpus.len() <= MOST_RANKS, "that is over {MOST_RANKS} ranks");
    let places = hosts.into_iter().cartesian_product(gpus);
    Ok(places.map(|(node, gpu)| v1::Place { node, gpu: gpu as u32 }).collect())
}

fn parse_set(text: &str) -> anyhow::Result<v1::GroupSet> {
    let (name, groups) =
        text.split_once('=').context("write SET=RANKS/RANKS, such as experts=0,2/1,3")?;
    let group = |ranks: Vec<usize>| v1::Group {
        ranks: ranks.into_iter().map(|rank| rank as u32).collect(),
    };
    Ok(set(name.trim(), parse_lists(groups, "rank", MOST_RANKS)?.into_iter().map(group).collect()))
}

fn parse_need(text: &str) -> anyhow::Result<(String, v1::Need)> {
    let (set, collective, sizes) = match text.split(':').collect_vec()[..] {
        [collective, sizes] => (WORLD, collective, sizes),
        [set, collective, sizes] => (set, collective, sizes),
        _ => bail!("write [SET:]COLLECTIVE:SIZES, such as dp:allreduce:1M..256M"),
    };
    let (kind, root) = collective.split_once('@').unwrap_or((collective, "0"));
    let sizes = parse_sizes(sizes)?;
    let need = v1::Need {
        kind: kind.parse::<Kind>()?.to_wire(),
        root: root.parse().with_context(|| format!("`{root}` is not a rank"))?,
        in_place: false,
        min_size: *sizes.start(),
        max_size: *sizes.end(),
    };
    Ok((set.trim().into(), need))
}
