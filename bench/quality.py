"""How good plans are, and what large ones cost: the tables of docs/benchmarks.md."""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from process import COLLSYNTH, REPOSITORY, header, measure, row

PLANS = REPOSITORY / "target/release/examples/plans"
KINDS = "allgather", "reduce-scatter", "allreduce", "alltoall"
MACHINES = [
    ("dgx1", 1),
    *(("dgx-a100", nodes) for nodes in (1, 2, 4, 8)),
    *(("mi250", nodes) for nodes in (1, 2)),
    *((f"{shape}:{side}x{side}", 1) for shape in ("torus", "mesh") for side in (8, 16)),
    ("dgx-h100", 32),
]
ONE_NODE = [
    "dgx1",
    "dgx1 --gpus 0,1,4",
    "dgx1 --gpus 0,1,2,3,4",
    "dgx1 --gpus 0,1,2,3,4,5",
    "dgx1 --without-link 3-7",
    "bench/bridged_pairs.txt --gpu-model a100",
    "runtime/tests/pcie.txt --gpu-model l40s",
    "dgx-a100",
    "dgx-h100",
    "dgx-b200",
]
GAIN_CASES = [(kind, size) for kind in KINDS[:3] for size in ("64K", "16M", "1G")]
MISSING_GPUS = 1, 1, 2, 2, 3, 4


def run(*words: str | Path) -> Any:
    return json.loads(measure(COLLSYNTH, "--json", *words).output or "")


def bounds(referee: str, only: str) -> None:
    """Shares of the bound by links and by order of steps, and hops, as another's code finds them."""
    header("Topology", *KINDS)
    for name, nodes in MACHINES:
        if only not in f"{name} x {nodes}":
            continue
        topology = "-t", name, f"--nodes={nodes}"
        described = run("topology", *topology)
        size = "16G" if described["gpus"] >= 256 else "1G"
        cells = []
        for kind in KINDS:
            is_gather = kind in KINDS[:2]
            with tempfile.TemporaryDirectory() as folder:
                plan, xml, even = (Path(folder, file) for file in ("plan", "xml", "even.json"))
                run("topology", *topology, "-o", even)
                # The judge takes all links to deliver the same share of their bandwidth.
                calibration = {"link_efficiency": 0.8, "network_efficiency": 0.8}
                even.write_text(
                    json.dumps(json.loads(even.read_text()) | {"calibration": calibration})
                )
                budget = "0s" if is_gather else "5s"
                run("plan", kind, "-t", even, "-s", size, "--budget", budget, "-o", plan)
                run("export", plan, "--format=msccl-xml", "-o", xml)
                judged = measure(sys.executable, referee, xml, f"--fabric={name}", "--runs=1")
            verdict = json.loads(judged.output or "")
            assert verdict["ok"], verdict
            bound = described["bounds"]["allgather" if is_gather else kind]
            links, order = (verdict[f"{by}_limited_algbw"] / bound for by in ("link", "order"))
            cells.append(f"{links:.1%}, {min(order, 1):.0%}, {verdict['hops']}")
        row(f"{nodes} x `{name}`", *cells)


def scale() -> None:
    """The quick stage's share of the bound by its own link loads, its CPU time and its memory."""
    header("DGX H100 nodes", *KINDS)
    for nodes in (8, 32, 128):
        cells = []
        for kind in KINDS:
            cost = measure(PLANS, stdin=f"{kind} dgx-h100 {nodes} {'1G' if nodes < 32 else '16G'}")
            share = (cost.output or "").splitlines()[-1].split(" | ")[2]
            cells.append(f"{share}, {cost.cpu_s:.2f} s, {cost.memory_mb:.0f} MB")
        row(nodes, *cells)


def mixed() -> None:
    """The bound over the plan's predicted time, on unequal and damaged clusters."""
    kinds = "allgather", "allreduce", "alltoall"
    header("Topology", *kinds)
    for topology in (
        "dgx-a100 --nodes 3 --gpus 0-7/0-3/1-6",
        "dgx-a100 --nodes 4 --gpus 0-7/0-7/0-7/0-4",
        "dgx-a100 -t dgx-h100",
        "dgx1 --nodes 2 --without-link 3-7",
        "dgx-h100 --nodes 8 --gpus " + "0-7/" * 7 + "0-5",
    ):
        plans = (run("plan", kind, "-t", *topology.split(), "-s1G") for kind in kinds)
        row(f"`{topology}`", *(f"{plan['bound_us'] / plan['predicted_us']:.0%}" for plan in plans))


def gain(plan: Any) -> str:
    ratio = f"{plan['nccl_us'] / plan['predicted_us']:.2f}"
    return f"({ratio})" if plan["use_nccl"] else ratio


def gains() -> None:
    """NCCL's predicted time over that of the plan that a job runs."""
    os.chdir(REPOSITORY)
    header("Topology", *(f"{kind} {size}" for kind, size in GAIN_CASES))
    for topology in (
        *ONE_NODE,
        *(f"gb200 --nodes {nodes}" for nodes in (18, 36)),
        *(f"dgx-a100 --nodes {nodes}" for nodes in (2, 8, 32)),
        *(f"dgx-h100 --nodes {nodes}" for nodes in (2, 8, 32)),
        "dgx-h100 --nodes 32 --fabric efa",
    ):
        words = "-t", *topology.split(), "--budget=0s"
        plans = (run("plan", kind, *words, "-s", size) for kind, size in GAIN_CASES)
        row(f"`{topology}`", *map(gain, plans))


def share_and_cpu(kind: str, *flags: str) -> tuple[float, float]:
    words = "plan", kind, "-t", "dgx-h100", *flags, "-s1G", "--budget=0s"
    cost = min((measure(COLLSYNTH, "--json", *words) for _ in range(2)), key=lambda it: it.cpu_s)
    plan = json.loads(cost.output or "")
    return plan["bound_us"] / plan["predicted_us"], cost.cpu_s


def irregular() -> None:
    """The whole cluster's share of the bound, and the least and the mean with GPUs missing at random."""
    header("DGX H100 nodes", *KINDS[:3], "Most CPU, over the whole cluster's")
    for nodes in (2, 4, 8, 16, 32, 64, 128):
        draws = []
        for seed, missing in enumerate(MISSING_GPUS if nodes > 2 else []):
            gone = random.Random(seed).sample(range(8 * nodes), missing)
            kept = (
                (gpu for gpu in range(8) if 8 * node + gpu not in gone) for node in range(nodes)
            )
            draws.append("/".join(",".join(map(str, gpus)) for gpus in kept))
        cells, ratios = [], []
        for kind in KINDS[:3]:
            whole, whole_s = share_and_cpu(kind, f"--nodes={nodes}")
            found = [share_and_cpu(kind, f"--nodes={nodes}", "--gpus", gpus) for gpus in draws]
            shares = [share for share, _ in found]
            ratios += [cpu_s / whole_s for _, cpu_s in found]
            lacking = f"; {min(shares):.1%}, {mean(shares):.1%}" if shares else ""
            cells.append(f"{whole:.1%}{lacking}")
        row(nodes, *cells, f"{max(ratios):.1f}" if ratios else "")
    share, cpu_s = share_and_cpu("alltoall", "--nodes=256")
    print(f"\nAn alltoall on 256 nodes: {share:.1%} of the bound, in {cpu_s:.1f} s.")


def sketches(folder: Path) -> None:
    """Takes TACCL's examples, in which a sketch's name holds its machine's."""
    lines = []
    for sketch in sorted(folder.glob("sketch/*.json")):
        machine = sketch.stem.split("-")[1]
        topology = min(folder.glob(f"topo/topo-{machine}*1MB*"))
        nodes = json.loads(sketch.read_text())["nnodes"]
        kinds = ["allgather", "alltoall"] if sketch.stem == "sk1-ndv2-n2" else ["allgather"]
        lines += [f"{kind} {topology} {nodes} 1G 60 {sketch}" for kind in kinds]
    print(f"\n{measure(PLANS, stdin=chr(10).join(lines)).output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tables = parser.add_subparsers(dest="table", required=True)
    of_bounds = tables.add_parser("bounds")
    of_bounds.add_argument("referee")
    of_bounds.add_argument("--only", default="", help="such as `mi250 x 2`")
    tables.add_parser("scale")
    tables.add_parser("mixed")
    tables.add_parser("gains")
    tables.add_parser("irregular")
    tables.add_parser("sketches").add_argument("folder", type=Path)
    arguments = vars(parser.parse_args())
    globals()[arguments.pop("table")](**arguments)


if __name__ == "__main__":
    main()
