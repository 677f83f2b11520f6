"""What the library costs a job: host time for each call, and CPU time for planning."""

import json
import os
import tempfile
from pathlib import Path

from process import REPOSITORY, header, measure, row

STAND_IN = REPOSITORY / "scripts/stand-in"
AGENT = REPOSITORY / "target/release/collsynth-agent"
JOBS = REPOSITORY / "target/release/examples/jobs"
WAYS = {
    "passed": "Passed on",
    "passed_beside_plans": "Passed on, by a communicator that also runs plans",
    "passed_in_group": "The same, with a group's start and end",
    "launched": "Launched",
    "launched_in_group": "The same, with a group's start and end",
}
RANKS = 8


def nanoseconds(*command: str | Path) -> dict[str, float]:
    lines = (measure(STAND_IN, *command).output or "").splitlines()
    return {name: float(time) for name, time in map(str.split, lines)}


def calls(folder: Path) -> None:
    program, source = folder / "calls", REPOSITORY / "bench/library/calls.c"
    # The stand-ins are preloaded, so the program needs only their names.
    libraries = (measure(STAND_IN, "printenv", "LD_PRELOAD").output or "").strip().split(":")
    measure("cc", "-O2", source, *libraries, "-o", program)
    bare = nanoseconds(program)
    ours = nanoseconds(AGENT, "exec", "--prefer-plans", "--report", folder, "--", program)
    for report in folder.glob("*.json"):
        rows = json.loads(report.read_text())["calls"]
        planned = [each["type"] for each in rows if each["on_plan"] and not each["on_nccl"]]
        assert planned == ["float"]
    header("A call", "Without the library", "With it", "Added")
    for way, title in WAYS.items():
        row(title, *(f"{time:.0f} ns" for time in (bare[way], ours[way], ours[way] - bare[way])))


def planning() -> None:
    """The ranks take turns at planning, and each verifies every plan."""
    kinds = "allreduce", "allgather", "reduce-scatter", "broadcast"
    header("Machine", "Plans", "Planning, the busiest rank", "Verifying", "Together")
    for topology in "dgx1", "dgx-h100", str(REPOSITORY / "runtime/tests/pcie.txt"):
        lines = [f"{kind} {topology} {1 << power}\n" for kind in kinds for power in range(10, 31)]
        printed = measure(JOBS, stdin="".join(lines)).output or ""
        plans = list(map(json.loads, printed.splitlines()))
        busiest = max(sum(plan["cpu_s"] for plan in plans[rank::RANKS]) for rank in range(RANKS))
        verifying = sum(plan["verify_s"] for plan in plans)
        times = (f"{seconds:.2f} s" for seconds in (busiest, verifying, busiest + verifying))
        row(f"`{Path(topology).name}`", len(plans), *times)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["COLLSYNTH_CACHE_DIR"] = f"{folder}/cache"
        calls(Path(folder))
    planning()


if __name__ == "__main__":
    main()
