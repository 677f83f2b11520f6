"""A real Slurm of two nodes on this machine, each with eight stand-ins for GPUs."""

import contextlib
import getpass
import re
import socket
import subprocess
import time
from pathlib import Path

from conftest import running

NODES = "gpu1", "gpu2"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def configure(folder):
    """Gives the path of `slurm.conf`. Tasks see `folder/NODE` as `folder/local`."""
    for name in (*NODES, "local", "devices"):
        (folder / name).mkdir()
    for device in [*(f"gpu{gpu}" for gpu in range(8)), "nic0"]:
        (folder / "devices" / device).symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"""
Name=gpu Type=a File={folder}/devices/gpu[0-3]
Name=gpu Type=b File={folder}/devices/gpu[4-7]
Name=nic File={folder}/devices/nic0
""")
    nodes = "\n".join(f"NodeName={node} NodeAddr=127.0.0.1 Port={free_port()}" for node in NODES)
    (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmUser={getpass.getuser()}
SlurmdUser={getpass.getuser()}
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
PlugStackConfig={folder}/plugstack.conf
ProctrackType=proctrack/pgid
MessageTimeout=60
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
GresTypes=gpu,nic
NodeName=DEFAULT CPUs=16 Gres=gpu:a:4,gpu:b:4,nic:1
{nodes}
PartitionName=all Nodes=ALL Default=YES
""")
    return folder / "slurm.conf"


def build_plugin(folder):
    major, minor, patch = map(int, re.findall(r"\d+", subprocess.getoutput("slurmd -V"))[:3])
    source, plugin = Path(__file__).with_name("slurm_plugin.c"), folder / "plugin.so"
    version = f"-DSLURM_VERSION={major << 16 | minor << 8 | patch}"
    subprocess.run(["cc", "-shared", "-fPIC", version, source, "-o", plugin], check=True)
    (folder / "plugstack.conf").write_text(f"required {plugin} {folder}\n")


def cancel_jobs():
    subprocess.run(["scancel", "--partition=all"], check=True)
    wait_until(lambda: not subprocess.check_output(["squeue", "--noheader"]))


@contextlib.contextmanager
def daemons(folder):
    """`SLURM_CONF` must be set."""
    build_plugin(folder)
    subprocess.run(["mungekey", f"--keyfile={folder}/key"], check=True)
    munge_files = (f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed"))
    with contextlib.ExitStack() as started:
        started.enter_context(running("munged", "-Ff", f"--socket={folder}/munge", *munge_files))
        wait_until((folder / "munge").exists)
        started.enter_context(running("slurmctld", "-D"))
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
            started.enter_context(running("slurmd", "-D", "-N", node))
        wait_until(lambda: subprocess.getoutput("sinfo --noheader --format=%t%D") == "idle2")
        yield
