"""Finds a group's plans: in the job's staged folder, or else on a server."""

import functools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from .._native import Connection, RankRounds

FOLDER_VERSION = 1

# A collective, its root, the least and the most size, and None or a plan's id in the cache with its
# renumbered file.
Binding = tuple[str, int, int, int, tuple[str, bytes] | None]


@dataclass(frozen=True)
class Choice:
    """What a group does for one collective at a range of sizes."""

    collective: str
    root: int
    min_size: int
    max_size: int
    # None means "use NCCL".
    plan: RankRounds | None
    cache_id: str | None


def load_choices(ranks: tuple[int, ...], rank: int) -> list[Choice]:
    """For the group of these global ranks, of which this process is number `rank`."""
    compiled: Callable[[bytes], RankRounds] = functools.cache(lambda file: RankRounds(file, rank))
    choices = []
    for collective, root, min_size, max_size, found in _bindings(ranks):
        cache_id, plan = (found[0], compiled(found[1])) if found else (None, None)
        if plan and (plan.collective, plan.root, plan.ranks) != (collective, root, len(ranks)):
            raise ValueError(
                f"plan {plan.id[:12]} is for {plan.collective} on {plan.ranks} ranks with root "
                f"{plan.root}, not for {collective} on {len(ranks)} with root {root}"
            )
        choices.append(Choice(collective, root, min_size, max_size, plan, cache_id))
    return choices


def find_choice(choices: list[Choice], collective: str, root: int, size: int) -> Choice | None:
    for choice in choices:
        matches = (choice.collective, choice.root) == (collective, root)
        if matches and choice.min_size <= size <= choice.max_size:
            return choice
    return None


def _bindings(ranks: tuple[int, ...]) -> list[Binding]:
    folder, server, job = (
        os.environ.get(f"COLLSYNTH_{n}") for n in ("JOB_DIR", "SERVER", "JOB_ID")
    )
    if folder and (index := Path(folder, "job.json")).exists():
        try:
            return list(_staged(index, ranks))
        except KeyError as error:
            raise ValueError(f"{index} lacks the field {error}") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{index}: {error}") from error
    if server and job:
        token_file, ca_file = (os.environ.get(f"COLLSYNTH_{n}_FILE") for n in ("TOKEN", "CA"))
        return Connection(server, token_file or None, ca_file or None).group_plans(job, ranks)
    if folder:
        raise OSError(f"COLLSYNTH_JOB_DIR is {folder}, which has no job.json")
    return []


def _staged(index: Path, ranks: tuple[int, ...]) -> Iterator[Binding]:
    job = json.loads(index.read_bytes())
    if job["format_version"] != FOLDER_VERSION:
        raise ValueError(
            f"its version is {job['format_version']}, and only {FOLDER_VERSION} is known"
        )
    if job["runtime"] != "torch":
        raise ValueError(f"its plans are priced for the runtime {job['runtime']}, not torch")
    for group in job["groups"]:
        if tuple(group["ranks"]) == ranks:
            for entry in group["bindings"]:
                file = entry["file"] and (
                    entry["plan_id"],
                    (index.parent / entry["file"]).read_bytes(),
                )
                sizes = int(entry["min_size"]), int(entry["max_size"])
                yield (entry["collective"], int(entry["root"] or 0), *sizes, file)
