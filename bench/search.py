"""The quick stage over a few hundred requests: the figures of docs/benchmarks.md on the search."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from process import REPOSITORY, header, measure, row

SEARCH = REPOSITORY / "target/release/examples/search"


def cases(program: Path, mode: str) -> dict[str, Any]:
    lines = (measure(program, mode).output or "").splitlines()
    return {case["case"]: case for case in map(json.loads, lines)}


def report(title: str, ratios: list[float], limit: float) -> None:
    over = sum(ratio > limit for ratio in ratios)
    row(
        title,
        len(ratios),
        f"{geometric_mean(ratios):.3f}",
        f"{max(ratios):.3f}",
        f"{over} over {limit}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="the same example, built from another commit")
    against = parser.parse_args().against
    header("Ratio of predicted times", "Requests", "Geometric mean", "Largest", "Outliers")
    times = [[case["us"], *case["others"]] for case in cases(SEARCH, "numberings").values()]
    report("Slowest numbering over fastest", [max(us) / min(us) for us in times], 1.03)
    named = [case for case in cases(SEARCH, "methods").values() if case["others"]]
    report("All methods over the best one", [it["us"] / min(it["others"]) for it in named], 1.05)
    faster = [case["others"][0] / case["us"] for case in cases(SEARCH, "links").values()]
    report("With one link doubled, over without", faster, 1.1)
    if against:
        new, old = cases(SEARCH, "times"), cases(against, "times")
        report("This commit over the other", [new[it]["us"] / old[it]["us"] for it in old], 1.1)
        spent = [sum(case["cpu_s"] for case in run.values()) for run in (new, old)]
        print(f"\nCPU time, this commit over the other: {spent[0] / spent[1]:.2f}")


if __name__ == "__main__":
    main()
