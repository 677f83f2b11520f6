//! The example at the end of each command's help.

use clap::Command;

const EXAMPLES: &[&str] = &[
    "plan allreduce -t dgx1 --gpus 0,1,2,3,4 -s 64M -o allreduce.plan",
    "solve allgather -t dgx1 --chunks 6 --steps 3 --rounds 7",
    "pareto allgather -t dgx1 --plot frontier.svg",
    "check algorithm.xml",
    "show allreduce.plan --html allreduce.html",
    "export allreduce.plan --format msccl-xml --runtime azure -o allreduce.xml",
    "topology topo.txt --gpu-model a100 --nodes 4 --plot cluster.svg",
    "calibrate all_reduce_perf.txt -t dgx-h100 -o calibrated.json",
    "profile nccl.log -t dgx-a100 --nodes 4 --html report.html",
    "serve --listen 127.0.0.1:7470",
    "worker --database-url postgres://collsynth@database/collsynth --deep-slots 8",
    "cache list --collective allreduce --ranks 8",
    "cache show 3fa9c1",
    "cache submit mine.xml -t dgx1 -s 64M",
    "cache stats",
    "cache pin 3fa9c1",
    "cache unpin 3fa9c1",
    "cache evict 3fa9c1",
    "cache ban 3fa9c1 --reason hangs",
    "cache unban 3fa9c1",
    "cache cancel 3fa9c1",
    "cache export all.cache",
    "cache import all.cache",
    "job create run-17 --ranks gpu[01-04]:0-7 --tp 8 --need dp:allreduce:1M..1G",
    "job show run-17",
    "job list --node gpu01",
    "job end run-17",
    "node list --problems NIC",
    "node show gpu01",
    "node run gpu01 3fa9c1 --gpus 4-7",
    "completions bash",
];

/// `path` is the words that lead to `command`, each with a space after it.
pub fn add(command: Command, path: &str) -> Command {
    command.mut_subcommands(|subcommand| {
        let path = format!("{path}{} ", subcommand.get_name());
        if subcommand.has_subcommands() {
            return add(subcommand, &path);
        }
        let example = EXAMPLES.iter().find(|it| it.starts_with(&path) || **it == path.trim_end());
        match example {
            Some(example) => subcommand.after_help(format!("Example: collsynth {example}")),
            None => subcommand,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(command: &Command) {
        if command.has_subcommands() {
            return command.get_subcommands().filter(|it| !it.is_hide_set()).for_each(check);
        }
        let help = command.get_after_help().ok_or(command.get_name()).unwrap().to_string();
        crate::command().try_get_matches_from(help.split(' ').skip(1)).unwrap();
    }

    #[test]
    fn every_command_has_an_example_that_it_accepts() {
        check(&crate::command());
    }
}
