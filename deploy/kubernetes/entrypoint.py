"""Gets a server's plans for the pods of a training job, and runs its command. See job.yaml.

Each pod must have all the GPUs of its node: a container cannot tell how the host numbers its GPUs.
"""

import argparse
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable

import torch
from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]

from collsynth import Client, ServerError
from collsynth.client import GroupSet, Need

SETS = "world", "tp", "pp", "dp"
NEED = re.compile(rf"(?:({'|'.join(SETS)}):)?([\w-]+)(?:@(\d+))?:([^:]+)")


def need(text: str) -> tuple[str, Need]:
    if not (match := NEED.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"write [{'|'.join(SETS)}:]COLLECTIVE[@ROOT]:SIZES")
    name, collective, root, sizes = match.groups()
    least, _, most = sizes.partition("..")
    return name or "world", Need(collective, least, most or None, root=int(root or 0))


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def gpu_count(text: str) -> int:
    """`auto` and `gpu` are torchrun's words for all GPUs."""
    if text not in ("auto", "gpu"):
        return count(text)
    if not (found := torch.cuda.device_count()):
        raise argparse.ArgumentTypeError("this pod has no GPUs")
    return found


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)

    def add(flag: str, kind: Callable[[str], object], meaning: str, *variables: str) -> None:
        default = next(filter(None, map(os.environ.get, variables)), None)
        meaning += f" [default: {' or '.join(variables)}]"
        parser.add_argument(flag, type=kind, default=default, required=not default, help=meaning)

    add("--job", str, "an id that no other job has", "COLLSYNTH_JOB_ID")
    add("--pods", count, "how many", "PET_NNODES")
    add("--gpus", gpu_count, "of each pod", "PET_NPROC_PER_NODE")
    add("--first-pod", str, "the host name of pod 0", "PET_MASTER_ADDR")
    add("--index", int, "of this pod", "PET_NODE_RANK", "JOB_COMPLETION_INDEX")
    add("--node", str, "the name of this pod's node", "NODE_NAME")
    parser.add_argument("--port", type=int, default=29499, help="a free port on pod 0")
    job = parser.add_argument_group("as for `collsynth job create`")
    job.add_argument("--need", type=need, action="append", required=True)
    job.add_argument("--tp", type=count, default=1)
    job.add_argument("--pp", type=count, default=1)
    job.add_argument("--dp", type=count)
    job.add_argument("--lockstep", choices=SETS, action="append", default=[])
    job.add_argument("--prefer-plans", action="store_true")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()

    ranks, tp, pp = arguments.pods * arguments.gpus, arguments.tp, arguments.pp
    dp = arguments.dp = arguments.dp or max(ranks // (tp * pp), 1)
    if tp * pp * dp != ranks:
        parser.error(f"tp {tp} x pp {pp} x dp {dp} is not the job's {ranks} ranks")
    return arguments


def group_sets(arguments: argparse.Namespace) -> list[GroupSet]:
    """The tensor index changes fastest, and the pipeline stage slowest."""
    tp, pp, dp = arguments.tp, arguments.pp, arguments.dp
    ranks = tp * pp * dp
    shapes = {"world": (ranks, 1), "tp": (tp, 1), "pp": (pp, tp * dp), "dp": (dp, tp)}
    sets = []
    for name, (size, stride) in shapes.items():
        if needs := [need for its_set, need in arguments.need if its_set == name]:
            firsts = (rank for rank in range(ranks) if rank // stride % size == 0)
            groups = [list(range(first, first + size * stride, stride)) for first in firsts]
            sets.append(GroupSet(name, groups, needs, lockstep=name in arguments.lockstep))
    return sets


def next_attempt(client: Client, job: str) -> str:
    """An unused id. A Job that is resumed keeps its UID, but may have other nodes."""
    attempt = job
    for number in itertools.count(2):
        try:
            # An attempt whose pod 0 was killed is still live.
            client.end_job(attempt)
        except ServerError as error:
            if error.code != "NOT_FOUND":
                raise
            break
        attempt = f"{job}.attempt-{number}"
    return attempt


def create_job(arguments: argparse.Namespace, nodes: list[str]) -> str:
    """The job's id, which is empty if there is no job."""
    ranks = [(node, gpu) for node in nodes for gpu in range(arguments.gpus)]
    try:
        client = Client()
        job = next_attempt(client, arguments.job)
        client.create_job(job, ranks, group_sets(arguments), prefer_plans=arguments.prefer_plans)
    except (OSError, ValueError) as error:
        warn(error)
        return ""
    return job


def agree_on_job(store: TCPStore, arguments: argparse.Namespace) -> str:
    """Pod 0 alone creates the job, so that all pods have it or none."""
    store.set(f"node/{arguments.index}", arguments.node)
    if arguments.index == 0:
        nodes = [store.get(f"node/{pod}").decode() for pod in range(arguments.pods)]
        store.set("job", create_job(arguments, nodes))
    return store.get("job").decode()


def warn(error: Exception) -> None:
    print(f"collsynth: this job gets no plans from the server: {error}", file=sys.stderr)


def run(command: list[str]) -> int:
    with subprocess.Popen(command) as process:
        signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def main() -> int:
    arguments = parse_arguments()
    is_first = arguments.index == 0
    try:
        # Pod 0 serves this store until the command ends.
        store = TCPStore(arguments.first_pod, arguments.port, arguments.pods, is_master=is_first)
        job = agree_on_job(store, arguments)
    except DistError as error:
        warn(error)
        job = ""

    # An empty id also keeps the launcher from fetching an earlier attempt's plans.
    os.environ["COLLSYNTH_JOB_ID"] = job
    status = run(arguments.command)
    if job and is_first:
        # A job that is not ended expires.
        with contextlib.suppress(ServerError):
            Client().end_job(job)
    return status


if __name__ == "__main__":
    sys.exit(main())
