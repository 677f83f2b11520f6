"""What profiling costs: logs of 1 GB beside grep, and a call under the capture library."""

import json
import random
import tempfile
from pathlib import Path

from process import COLLSYNTH, REPOSITORY, header, measure, median_run, row


def write_log(path: Path, ranks: int) -> int:
    """A job that logs every call, with 200 sizes. Returns the number of calls.

    Its nodes have the same process ids and addresses, as containers do.
    """
    chance = random.Random(1)
    counts = [chance.randrange(1, 1 << 24) for _ in range(200)]
    starts = [f"node{r // 8}:{40 + r % 8}:{40 + r % 8} [{r % 8}] NCCL INFO" for r in range(ranks)]
    calls = 0
    with path.open("w") as log:
        for rank, start in enumerate(starts):
            log.write(
                f"{start} comm 0x55aa00001000 rank {rank} nranks {ranks} cudaDev {rank % 8} "
                "busId 17000 commId 0x54fe282d32a87d85 - Init COMPLETE\n"
            )
        while log.tell() < 10**9:
            name = chance.choice(["AllReduce", "AllGather", "ReduceScatter"])
            call = (
                f"{name}: opCount {calls // ranks:x} sendbuff 0x7f0720000000 "
                f"recvbuff 0x7f0920000000 count {chance.choice(counts)} datatype 9 op 0 root 0"
            )
            log.writelines(
                f"{start} {call} comm 0x55aa00001000 [nranks={ranks}] stream 0x55b6a98daaf0\n"
                for start in starts
            )
            calls += ranks
    return calls


def main() -> None:
    header("Measure", "Result")
    with tempfile.TemporaryDirectory() as folder:
        log, driver = Path(folder, "nccl.log"), Path(folder, "driver")
        for ranks in 32, 2048, 16384:
            calls = write_log(log, ranks)
            grep = median_run("grep", "-c", "opCount", log)
            ours = median_run(COLLSYNTH, "profile", "--json", log)
            counted = sum(each["calls"] for each in json.loads(ours.output or "")["operations"])
            assert counted == calls
            row(
                f"A log of 1 GB from {ranks:,} ranks, against `grep -c opCount`",
                f"{ours.cpu_s:.2f} s against {grep.cpu_s:.2f} s: "
                f"{ours.cpu_s / grep.cpu_s:.1f} times, in {ours.memory_mb:.0f} MB",
            )

        measure("cc", "-O2", REPOSITORY / "capture/tests/driver.c", "-ldl", "-o", driver)
        # Few enough calls for the buffer to hold, since a dropped call is cheaper.
        job = "sh", "-c", '"$0" 10000 >> "$0.ns"', driver
        for _ in range(5):
            measure(COLLSYNTH, "profile", f"--records={folder}/records", "--", *job)
        times = sorted(map(int, driver.with_suffix(".ns").read_text().split()))
        row("Capture, for each call", f"{times[2]} ns")


if __name__ == "__main__":
    main()
