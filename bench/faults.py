"""What faulty NICs cost a job with `--tp 8` on H100 nodes, and how long it takes to stage.

This runs a server and an agent for each node. The times of calls are predicted, and those of staging
are measured.
"""

import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from process import COLLSYNTH, header, row

NEEDS = ["allgather", "reduce-scatter"]
FULL_RATE = 400
DRAWS = 5

Faults = dict[tuple[int, int], int]
"""By node and NIC, the Gb/s that are left."""


def node_file(rates: dict[int, int]) -> str:
    command = [str(COLLSYNTH), "topology", "dgx-h100", "-o", "-"]
    node = json.loads(subprocess.check_output(command))
    nics = [switch for switch in node["switches"] if switch["kind"] == "nic"]
    for nic, rate in rates.items():
        nics[nic] |= {"bandwidth": f"{rate} Gb/s"} if rate else {"down": True}
    return json.dumps(node)


@contextmanager
def cluster(nodes: int, faults: Faults) -> Iterator[Callable[[str], Any]]:
    """Gives a function that runs `collsynth` there, and returns its JSON."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def start(program: str, *words: str) -> "subprocess.Popen[str]":
            command, quiet = (
                [str(COLLSYNTH.with_name(program)), "serve", *words],
                subprocess.DEVNULL,
            )
            process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=quiet, text=True)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        def run(words: str) -> Any:
            command = [str(COLLSYNTH), "--json", *words.split(), server]
            return json.loads(subprocess.check_output(command))

        Path(folder).chmod(0o755)
        serving = start("collsynth", "--listen=127.0.0.1:0", f"--data-dir={folder}/data")
        assert serving.stdout
        server = f"--server={serving.stdout.readline().split()[-1]}"
        for node in range(nodes):
            file = Path(folder, f"{node}.json")
            file.write_text(node_file({nic: r for (at, nic), r in faults.items() if at == node}))
            own = f"--node=n{node}", f"--stage-dir={folder}/n{node}", f"--topology={file}"
            start("collsynth-agent", server, "--device=host", *own)
        while len(run(f"node list --limit {nodes}")["nodes"]) < nodes:
            time.sleep(0.1)
        yield run


def measure(nodes: int, faults: Faults) -> dict[str, Any]:
    needs = " ".join(f"--need dp:{need}:1G" for need in NEEDS)
    with cluster(nodes, faults) as run:
        began = time.monotonic()
        job = run(f"job create a --ranks n[0-{nodes - 1}]:0-7 --tp 8 --lockstep dp {needs}")
        seconds, syntheses = time.monotonic() - began, run("cache stats")["entries"]
    assert job["ready_nodes"] == nodes

    def slowest(need: str, on_plan: bool) -> float:
        bindings = [it for it in job["bindings"] if it["collective"] == need]
        return float(
            max(
                it["plan"]["predicted_us" if on_plan and not it["fallback"] else "nccl_us"]
                for it in bindings
            )
        )

    return {
        "bound": [slowest(need, True) for need in NEEDS],
        "nccl": [slowest(need, False) for need in NEEDS],
        "staging": f"{seconds:.1f} s, {syntheses} syntheses",
    }


def allowed(faults: Faults) -> float:
    """What the worst node's NICs allow, over the healthy time."""
    lost = dict.fromkeys((node for node, _ in faults), 0)
    for (node, _), rate in faults.items():
        lost[node] += FULL_RATE - rate
    return 8 * FULL_RATE / (8 * FULL_RATE - max(lost.values()))


def ratios(times: list[float], healthy: list[float]) -> list[float]:
    return [own / usual for own, usual in zip(times, healthy, strict=True)]


def cell(figures: list[float]) -> str:
    return " / ".join(f"{figure:.2f}" for figure in figures)


def main() -> None:
    header("Nodes", "One lost: NCCL", "Tied", "One at half: NCCL", "Tied", "Several", "Staging")
    chance = random.Random(0)
    for nodes in 4, 8, 16, 32, 64:
        healthy, cells = measure(nodes, {})["bound"], []
        for rate in 0, FULL_RATE // 2:
            found = measure(nodes, {(1, 3): rate})
            cells += [cell(ratios(found[key], healthy)) for key in ("nccl", "bound")]
        worst = 0.0
        for _ in range(DRAWS):
            places = [(chance.randrange(4), chance.randrange(8)) for _ in range(6)]
            faults = {place: chance.choice([0, 0, 100, 200]) for place in places}
            found = measure(nodes, faults)
            worst = max(worst, max(ratios(found["bound"], healthy)) / allowed(faults))
        staging = measure(nodes, {(1, 3): 0, (2, 5): FULL_RATE // 2})["staging"]
        row(nodes, *cells, f"{worst:.2f}", staging)


if __name__ == "__main__":
    main()
