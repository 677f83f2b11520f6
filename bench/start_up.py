"""What a large communicator costs a rank to start: CPU time and memory.

One node's ranks really run, with the library, on an NCCL and a GPU that do nothing. This script
stands between them and their hub, and says there for every other node what they say.
"""

import hashlib
import json
import os
import resource
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from io import BufferedRWPair, BytesIO
from pathlib import Path
from typing import Any

from process import COLLSYNTH, REPOSITORY, header, measure, row

STAND_IN = REPOSITORY / "scripts/stand-in"
AGENT = REPOSITORY / "target/release/collsynth-agent"
GPUS = 8
KINDS = "allgather", "reduce-scatter", "allreduce"
CALLS = [(kind, 1 << power) for power in (24, 30, 16, 27, 20) for kind in KINDS]
# Where the library puts the hub's port in an id, and the numbers of its protobuf fields.
PORT = slice(74, 76)
SIGN_IN, SPEAKS, POST, SAID, RANK, MESSAGE = 1, 3, 3, 2, 1, 2


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def read_varint(stream: BufferedRWPair | BytesIO) -> int:
    [byte] = stream.read(1)
    return byte if byte < 128 else byte & 127 | read_varint(stream) << 7


def read_frame(stream: BufferedRWPair | BytesIO) -> bytes:
    return stream.read(read_varint(stream))


def frame(content: bytes) -> bytes:
    return varint(len(content)) + content


def decode(message: bytes) -> list[tuple[int, Any]]:
    stream, fields = BytesIO(message), []
    while stream.tell() < len(message):
        key = read_varint(stream)
        fields.append((key >> 3, read_frame(stream) if key & 7 else read_varint(stream)))
    return fields


def encode(*fields: tuple[int, Any]) -> bytes:
    return b"".join(
        varint(tag << 3) + varint(it) if isinstance(it, int) else varint(tag << 3 | 2) + frame(it)
        for tag, it in fields
    )


def said_on_node(said: bytes, node: int) -> bytes:
    fields, shift = dict(decode(said)), GPUS * node
    message = json.loads(fields[MESSAGE])
    value = message.get("Ok")
    if isinstance(value, dict) and "node" in value:
        value |= {"node": node, "host": f"node{node}", "job_rank": value["job_rank"] + shift}
        value["process"][0] = node
    elif isinstance(value, dict) and "ranks" in value:
        value["ranks"] = [rank + shift for rank in value["ranks"]]
    text = json.dumps(message, separators=(",", ":")).encode()
    return encode((RANK, fields.get(RANK, 0) + shift), (MESSAGE, text))


def as_of_node(request: bytes, node: int) -> bytes:
    [(wish, content)] = decode(request)
    if wish != POST or node == 0:
        return request
    post = [(tag, said_on_node(it, node) if tag == SAID else it) for tag, it in decode(content)]
    return encode((POST, encode(*post)))


def pass_on(links: dict[BufferedRWPair, list[BufferedRWPair]]) -> list[bytes]:
    """Each rank's next request goes to the hub once for each node, and the first answer back."""
    requests = [read_frame(rank) for rank in links]
    for request, of_nodes in zip(requests, links.values(), strict=True):
        for node, link in enumerate(of_nodes):
            link.write(frame(as_of_node(request, node)))
            link.flush()
    for rank, of_nodes in links.items():
        answers = [read_frame(link) for link in of_nodes]
        rank.write(frame(answers[0]))
        rank.flush()
    return requests


def relay(listener: socket.socket, port: int, nodes: int) -> None:
    """Ends when the ranks do."""
    ranks = [listener.accept()[0].makefile("rwb") for _ in range(GPUS)]
    hub = "127.0.0.1", port
    links = {
        rank: [socket.create_connection(hub).makefile("rwb") for _ in range(nodes)]
        for rank in ranks
    }
    signatures = [dict(decode(dict(decode(request))[SIGN_IN])) for request in pass_on(links)]
    [speaker] = [rank for rank, signed in zip(ranks, signatures, strict=True) if SPEAKS in signed]
    pass_on(links)
    while speaker.peek(1):
        pass_on({speaker: links[speaker]})


def own_megabytes(pid: int) -> float:
    """Without the stand-in GPU's memory, which is shared."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def stage(folder: Path, nodes: int) -> None:
    bindings = []
    for kind, size in CALLS:
        plan, topology = folder / "plan", ["-t", "dgx-h100", f"--nodes={nodes}"]
        measure(COLLSYNTH, "plan", kind, *topology, f"-s{size}", "--budget=0s", "-o", plan)
        plan = plan.rename(folder / f"{hashlib.sha256(plan.read_bytes()).hexdigest()}.plan")
        sizes = {"min_size": size, "max_size": size}
        bindings.append({"collective": kind, "in_place": False, "file": plan.name} | sizes)
    ranks = range(nodes * GPUS)
    places = [{"node": f"node{rank // GPUS}", "gpu": rank % GPUS} for rank in ranks]
    groups = [{"ranks": list(ranks), "bindings": bindings}]
    index = {"format_version": 1, "ranks": places, "groups": groups}
    (folder / "job.json").write_text(json.dumps(index))


def start_ranks(folder: Path, nodes: int, is_staged: bool) -> Iterator[subprocess.Popen[bytes]]:
    stand_ins = Path((measure(STAND_IN, "printenv", "LD_LIBRARY_PATH").output or "").split()[0])
    sources, program, nccl = REPOSITORY / "bench/library", folder / "rank", folder / "libnccl.so.2"
    cuda = stand_ins / "libcudart.so.13"
    measure("cc", "-O2", "-fPIC", "-shared", sources / "silent_nccl.c", cuda, "-o", nccl)
    measure("cc", "-O2", sources / "first_calls.c", nccl, cuda, "-o", program)
    variables = {"LD_LIBRARY_PATH": str(stand_ins), "STAND_IN_INSTANT": "1"}
    variables |= {"COLLSYNTH_CACHE_DIR": f"{folder}/cache"}
    variables |= {"COLLSYNTH_JOB_DIR": str(folder)} if is_staged else {}
    calls = [str(word) for call in CALLS for word in call]
    for rank in map(str, range(GPUS)):
        launcher: list[str | Path] = [AGENT, "exec", "--report", folder / "reports", "--"]
        command = [*launcher, program, rank, str(nodes * GPUS), *calls]
        environment = os.environ | variables | {"RANK": rank}
        yield subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )


def run(folder: Path, nodes: int, is_staged: bool) -> None:
    if is_staged:
        stage(folder, nodes)
    ranks = list(start_ranks(folder, nodes, is_staged))
    assert ranks[0].stdout
    unique, listener = bytearray(ranks[0].stdout.read(128)), socket.create_server(("127.0.0.1", 0))
    port, unique[PORT] = int.from_bytes(unique[PORT]), listener.getsockname()[1].to_bytes(2)
    for rank in ranks:
        assert rank.stdin
        rank.stdin.write(unique)
    others, most_mb = threading.Thread(target=relay, args=(listener, port, nodes)), 0.0
    others.start()
    while others.is_alive():
        most_mb = max(most_mb, *(own_megabytes(rank.pid) for rank in ranks))
        time.sleep(0.005)
    usages = [os.wait4(rank.pid, 0)[2] for rank in ranks]
    hub_s, *other_s = (usage.ru_utime + usage.ru_stime for usage in usages)
    rows = json.loads(next(folder.glob("reports/*")).read_text())["calls"]
    raced = f"{sum(bool(each['times']) for each in rows)} of {len(rows)}"
    source = "staged" if is_staged else "its own"
    row(nodes * GPUS, source, raced, f"{hub_s:.2f} s", f"{max(other_s):.2f} s", f"{most_mb:.0f} MB")


def main() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    header("Ranks", "Plans", "Classes raced", "CPU, with the hub", "CPU, another rank", "Memory")
    for nodes, is_staged in [(2, False), (8, False), (32, False), (32, True), (128, True)]:
        with tempfile.TemporaryDirectory() as folder:
            run(Path(folder), nodes, is_staged)


if __name__ == "__main__":
    main()
