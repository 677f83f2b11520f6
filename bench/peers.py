"""The quick stage beside ForestColl and TACOS, on an allgather of 1 GiB. Whole processes."""

import argparse
import json
import sys
from itertools import permutations, product

from process import COLLSYNTH, Run, header, measure, median_run, row

GIB = 1 << 30
Links = list[tuple[int, int, float]]

FORESTCOLL = """
import sys
sys.path.insert(0, sys.argv[1])
import networkx
from pipeline_allgather import optimal_pipeline_spanning_trees
from topologies import a100_topology, mi250_topology
def grid(side, wraps):
    graph = networkx.grid_2d_graph(side, side, periodic=wraps).to_directed()
    networkx.set_edge_attributes(graph, 50, "capacity")
    return graph, list(graph)
graph, gpus = {}
optimal_pipeline_spanning_trees(graph, compute_nodes=gpus)
"""
FORESTCOLL_CASES = {
    "dgx-a100 --nodes 2": "a100_topology(2)",
    "dgx-a100 --nodes 4": "a100_topology(4)",
    "mi250 --nodes 2": "mi250_topology(2)",
    "torus:8x8": "grid(8, True)",
    "mesh:8x8": "grid(8, False)",
}


def ours(topology: str) -> Run:
    return median_run(
        COLLSYNTH, "plan", "allgather", "-s1G", "--budget=0s", "-t", *topology.split()
    )


def forestcoll(folder: str) -> None:
    header("Topology", "ForestColl", "collsynth", "Ratio")
    for topology, graph in FORESTCOLL_CASES.items():
        theirs = measure(sys.executable, "-c", FORESTCOLL.format(graph), folder)
        cpu_s = ours(topology).cpu_s
        row(
            f"`{topology}`",
            f"{theirs.cpu_s:.1f} s",
            f"{cpu_s:.3f} s",
            f"{theirs.cpu_s / cpu_s:.0f}",
        )


def a100(nodes: int, rail_peers: int) -> Links:
    """TACOS has no switches, so each GPU's ports are split among some peers."""
    links: Links = []
    for node in range(nodes):
        links += [(8 * node + a, 8 * node + b, 300 / 7) for a, b in permutations(range(8), 2)]
        for gpu, step in product(range(8), range(1, rail_peers + 1)):
            links.append((8 * node + gpu, 8 * ((node + step) % nodes) + gpu, 25 / rail_peers))
    return links


def torus(side: int) -> Links:
    steps = product(range(side), range(side), [(0, 1), (1, 0), (0, -1), (-1, 0)])
    return [
        (x * side + y, (x + dx) % side * side + (y + dy) % side, 50) for x, y, (dx, dy) in steps
    ]


def tacos(driver: str, cap_s: int) -> None:
    header(
        "Topology", "TACOS's best setting", "Its share of the bound", "TACOS", "collsynth", "Ratio"
    )
    cases = {f"dgx-a100 --nodes {n}": (8 * n, [a100(n, 1), a100(n, n - 1)]) for n in (4, 8)}
    for topology, (gpus, wirings) in (cases | {"torus:16x16": (256, [torus(16)])}).items():
        tried = []
        for links, chunks in product(wirings, (1, 2, 4, 8)):
            text = "\n".join(" ".join(map(str, line)) for line in [(gpus, chunks, GIB), *links])
            run = measure(driver, stdin=text, cap_s=cap_s)
            if run.output:
                setting = f"chunks: {chunks}, links of a GPU: {len(links) // gpus}"
                tried.append((float(run.output), run.cpu_s, setting))
        time_us, theirs_s, setting = min(tried)
        described = measure(COLLSYNTH, "topology", "--json", *topology.split()).output or ""
        share = GIB / time_us / 1e3 / json.loads(described)["bounds"]["allgather"]
        cpu_s = ours(topology).cpu_s
        row(
            f"`{topology}`",
            setting,
            f"{share:.0%}",
            f"{theirs_s:.3f} s",
            f"{cpu_s:.3f} s",
            f"{theirs_s / cpu_s:.2f}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forestcoll", help="a checkout of it; this Python needs networkx")
    parser.add_argument("--tacos", help="tacos_driver.cpp, built")
    parser.add_argument("--cap", type=int, default=30, help="CPU seconds for one TACOS setting")
    arguments = parser.parse_args()
    if arguments.forestcoll:
        forestcoll(arguments.forestcoll)
    if arguments.tacos:
        tacos(arguments.tacos, arguments.cap)


if __name__ == "__main__":
    main()
