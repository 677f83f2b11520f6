"""The scripts of deploy/slurm, on a real Slurm of two nodes."""

import contextlib
import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import slurm_cluster
from conftest import BINARIES, REPOSITORY, STAND_IN, reported_calls, running
from slurm_cluster import NODES, wait_until

SCRIPTS = REPOSITORY / "deploy/slurm"
JOB = "--need allreduce:1K --prefer-plans --budget 0s --deadline 120s"
ALL_GPUS = "--nodes=2 --gpus-per-node=8"
EVERY_RANK = [[node, gpu] for node in NODES for gpu in range(8)]

# What a task has, as one line of JSON. Slurm would cut a line of over 1 KiB.
TASK = """
import json, os, sys
index = os.environ.get("COLLSYNTH_JOB_DIR", "") + "/job.json"
ranks = json.load(open(index))["ranks"] if os.path.exists(index) else []
stage = os.environ.get("COLLSYNTH_STAGE_DIR", "")
print(json.dumps({
    "has_library": "libcollsynth_nccl" in open("/proc/self/maps").read(),
    "has_stage": os.path.isdir(stage),
    "in_container": not os.path.exists("/var"),
    "ranks": [[rank["node"], rank["gpu"]] for rank in ranks],
    "arguments": sys.argv[1:],
    **{name: value for name, value in os.environ.items() if name.startswith(
        ("COLLSYNTH_JOB", "OWN", "LD_PRELOAD", "SLURMD_NODENAME", "SLURM_JOB_NAME"))},
}))
sys.exit(7)
"""
SHOW = shlex.join(["/usr/bin/python3", "-ISc", TASK])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The cluster's folder. Each node has an agent, of a server that other tests do not share."""
    if not shutil.which("slurmd"):
        pytest.skip("needs the packages slurmctld, slurmd, slurm-client and munge")
    if subprocess.call(["unshare", "--map-root-user", "--mount", "true"]):
        pytest.skip("needs user namespaces")
    folder = tmp_path_factory.mktemp("slurm")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as started:
        patch.setenv("SLURM_CONF", str(slurm_cluster.configure(folder)))
        started.enter_context(slurm_cluster.daemons(folder))
        serve = "collsynth", "serve", "--listen=127.0.0.1:0", f"--data-dir={folder}/data"
        server = started.enter_context(running(*serve)).stdout.readline().split()[-1]
        patch.setenv("COLLSYNTH_SERVER", server)
        for node in NODES:
            flags = f"--node={node}", "-t", "dgx-a100", f"--stage-dir={folder}/{node}/stage"
            started.enter_context(running("collsynth-agent", "serve", "--device=host", *flags))
        patch.setenv("COLLSYNTH_STAGE_DIR", f"{folder}/local/stage")
        patch.setenv("PATH", f"{SCRIPTS}:{os.environ['PATH']}")
        listing = "collsynth", "--json", "node", "list"
        wait_until(lambda: len(json.loads(subprocess.check_output(listing))["nodes"]) == 2)
        yield folder


@pytest.fixture(autouse=True)
def empty_queue(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    slurm_cluster.cancel_jobs()


def submit(lines, allocation, **variables):
    """Starts a batch job in the working directory, and gives its id."""
    Path("job.sh").write_text(f"#!/bin/bash\n{lines}\necho $? >status\n")
    command = ["sbatch", "--parsable", "--output=out", "--error=err", *allocation.split()]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.check_output([*command, "job.sh"], env=environment, text=True).strip()


@dataclass
class Outcome:
    status: int
    printed: str
    said: str

    @property
    def tasks(self):
        """What `SHOW` printed, node by node."""
        assert self.status == 7, self.said
        tasks = [json.loads(line[line.index("{") :]) for line in self.printed.splitlines()]
        return sorted(tasks, key=lambda task: task["SLURMD_NODENAME"])

    def each(self, name):
        return [task.get(name) for task in self.tasks]


def outcome():
    wait_until(lambda: not subprocess.check_output(["squeue", "--noheader", "--name=job.sh"]))
    status, printed, said = (Path(name).read_text() for name in ("status", "out", "err"))
    return Outcome(int(status), printed, said)


def sbatch(lines, allocation=ALL_GPUS, **variables):
    submit(lines, allocation, **variables)
    return outcome()


def script(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"#!/bin/bash\n{text}\n")
    Path(name).chmod(0o755)
    return Path(name).absolute()


def test_without_options_a_step_gets_the_library_and_no_job(server_that_is_down):
    ran = sbatch(f"collsynth-srun -- {SHOW}", COLLSYNTH_SERVER=server_that_is_down)
    assert ran.each("SLURMD_NODENAME") == list(NODES)
    assert ran.each("has_library") == [True] * 2
    assert ran.each("COLLSYNTH_JOB_ID") == ran.each("COLLSYNTH_JOB_DIR") == [None] * 2
    assert "collsynth" not in ran.said


def test_outside_an_allocation_the_step_runs_without_a_job():
    command = f"collsynth-srun {JOB} -- --nodes=2 {SHOW}"
    ran = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    ran = Outcome(ran.returncode, ran.stdout, ran.stderr)
    assert ran.each("has_library") == [True] * 2 and "needs an allocation" in ran.said
    assert ran.each("SLURM_JOB_NAME") == ["python3"] * 2


@pytest.mark.parametrize(
    ("allocation", "before", "srun_options"),
    [
        (ALL_GPUS, "", ""),
        ("--nodes=2 --ntasks=16 --gpus-per-task=1", "", ""),
        ("--nodes=2 --gpus=16", "", ""),
        ("--nodes=2 --gres=nic:1,gpu:a:4,gpu:b:4", "", ""),
        (ALL_GPUS, "SLURM_LABELIO=1", ""),
        (ALL_GPUS, "", "--export=NONE"),
        (ALL_GPUS, "SLURM_EXPORT_ENV=NONE", ""),  # as `sbatch --export=NONE` sets it
    ],
)
def test_a_job_has_every_gpu_of_its_allocation(allocation, before, srun_options, run):
    ran = sbatch(f"{before} collsynth-srun {JOB} -- {srun_options} {SHOW}", allocation)
    assert set(ran.each("SLURMD_NODENAME")) == set(NODES)
    assert all(task["has_library"] and task["ranks"] == EVERY_RANK for task in ran.tasks), ran.said
    [job] = set(ran.each("COLLSYNTH_JOB_ID"))
    assert run(f"job show {job}")["state"] == "ended"


def hold(gpus):
    """Has another job take these GPUs of the first node."""
    holder = ["sbatch", "--nodelist=gpu1", f"--gres={gpus}", "--wrap=touch held; sleep 600"]
    subprocess.run(holder, check=True)
    wait_until(Path("held").exists)


def test_a_job_leaves_out_the_gpus_of_another():
    hold("gpu:a:1,gpu:b:2")
    ran = sbatch(f"collsynth-srun {JOB} -- {SHOW}", "--nodes=2 --gpus=13")
    ranks = [["gpu1", gpu] for gpu in (1, 2, 3, 6, 7)] + EVERY_RANK[8:]
    assert ran.each("ranks") == [ranks] * 2, ran.said


def test_the_last_job_of_an_array_leaves_out_the_gpus_of_the_others():
    first = "while [ $SLURM_ARRAY_TASK_ID = 0 ]; do [ -e status ] && exit; sleep 0.1; done"
    ran = sbatch(f"{first}; collsynth-srun {JOB} -- {SHOW}", "--array=0-1 -w gpu1 --gpus=2")
    assert [len(ranks) for ranks in ran.each("ranks")] == [2], ran.said


def test_calls_run_on_the_servers_plan(run):
    options = "--need allreduce:1M --prefer-plans --budget 0s --deadline 120s"
    # Slurm's GPUs are no GPUs, so the stand-ins must not hear of them.
    job = f"env CUDA_VISIBLE_DEVICES=0,1 {sys.executable} {REPOSITORY}/examples/nccl_job.py"
    flags = "-t dgx-a100 --prefer-plans --report reports"
    step = f"collsynth-srun {options} -- collsynth-agent exec {flags} -- {job}"
    ran = sbatch(f"{STAND_IN} {step}", "--nodelist=gpu1 --gpus=2")
    assert ran.status == 0, ran.said
    same = run(f"job create same --ranks gpu1:0-1 {options}")["bindings"][0]["plan"]["id"]
    calls = [(row["plan_id"], row["on_plan"]) for row in reported_calls(Path("reports"))]
    assert calls == [(same, 3)] * 2


@pytest.mark.parametrize(
    "options",
    [
        "-N2 -n 2",
        "-ln 2 --unbuffered",
        "--ntasks-per-no 1 --unbuf",
        "--job-name -- -k",
        "--exclusive --",
        "--container-readonly",
        "-N1 -n1 : -N1 -n1",
    ],
)
def test_the_command_is_found_behind_any_options(options):
    arguments = ["a b", "", "--", "-n", "$(touch ran)", "'*\"\n"]
    ran = sbatch(f"collsynth-srun -- {options} {SHOW} {shlex.join(arguments)}")
    assert ran.each("has_library") == [True] * 2
    assert ran.each("arguments") == [arguments] * 2


def test_each_part_of_a_heterogeneous_job_has_the_library_and_its_ranks():
    step = f"collsynth-srun {JOB} -- {SHOW} first : {SHOW} second"
    ran = sbatch(step, "--nodelist=gpu1 --gpus=1 : --nodelist=gpu2 --gpus=2")
    assert ran.each("arguments") == [["first"], ["second"]]
    assert ran.each("has_library") == [True] * 2
    assert ran.each("ranks") == [[["gpu1", 0], ["gpu2", 0], ["gpu2", 1]]] * 2, ran.said


@pytest.mark.parametrize("step", ["--multi-prog tasks.conf", "--bcast=copy -N1 -n1 ./show"])
def test_a_command_that_cannot_be_wrapped_runs_as_it_is(step):
    Path("tasks.conf").write_text(f"* {script('show', SHOW)}\n")
    ran = sbatch(f"collsynth-srun -- {step}")
    assert set(ran.each("has_library")) == {False} and "only a command that" in ran.said


@pytest.mark.parametrize("options", ["", JOB])
def test_a_step_keeps_its_input_the_jobs_name_and_the_users_functions(options):
    script("step", "read -r line; greet $line $SLURM_JOB_NAME")
    greet = 'greet() { echo "$@"; }; export -f greet'
    ran = sbatch(f"{greet}; echo hello | collsynth-srun {options} -- -N1 -n1 step")
    assert (ran.status, ran.printed) == (0, "hello job.sh\n"), ran.said


def test_the_users_prolog_export_and_preload_are_kept():
    prolog = script("prolog", "echo export OWN_PROLOG=ran")
    options = f"--task-prolog={prolog} --export=OWN_NAMED,LD_PRELOAD=libm.so.6"
    ran = sbatch(f"collsynth-srun {JOB} -- {options} {SHOW}", OWN_NAMED="yes", OWN_OTHER="no")
    assert ran.each("ranks") == [EVERY_RANK] * 2
    for task in ran.tasks:
        assert (task["OWN_PROLOG"], task["OWN_NAMED"]) == ("ran", "yes") and "OWN_OTHER" not in task
        assert task["has_library"] and task["LD_PRELOAD"].endswith(":libm.so.6")


# Once a task has had a signal, it says which, and ends when it is told to.
CATCH = """
trap 'echo USR1; touch caught.$SLURM_PROCID' USR1
trap 'echo USR2; touch caught.$SLURM_PROCID' USR2
echo $COLLSYNTH_JOB_ID >started.$SLURM_PROCID
until [ -e finish ]; do sleep 0.1; done 2>/dev/null
exit 7
"""


def wait_for_both_tasks(name):
    wait_until(lambda: all(Path(f"{name}.{task}").exists() for task in (0, 1)))


def start_and_signal(options, name):
    """The batch script passes the signal to the wrapper alone, as checkpointing scripts do."""
    step = f"collsynth-srun {options} -- {script('catch', CATCH)} &"
    job = submit(f"{step}\ntrap 'kill -{name} $!' USR1; wait $!; wait $!", ALL_GPUS)
    wait_for_both_tasks("started")
    subprocess.run(["scancel", "--batch", "--signal=USR1", job], check=True)


@pytest.mark.parametrize(("options", "name"), [("", "USR1"), (JOB, "USR1"), (JOB, "USR2")])
def test_a_checkpoint_signal_reaches_each_task_once(options, name):
    start_and_signal(options, name)
    wait_for_both_tasks("caught")
    Path("finish").touch()
    ran = outcome()
    assert (ran.status, ran.printed) == (7, f"{name}\n" * 2), ran.said


def test_a_step_that_is_terminated_ends_its_job(run):
    start_and_signal(JOB, "TERM")
    assert outcome().status == 137  # srun kills the tasks
    assert run(f"job show {Path('started.0').read_text()}")["state"] == "ended"


def test_a_checkpoint_signal_before_the_step_does_not_stop_it():
    real = shutil.which("collsynth")
    folder = script("bin/collsynth", f'[ $2 = end ] || kill -USR1 $PPID; exec {real} "$@"').parent
    ran = sbatch(f"PATH={folder}:$PATH collsynth-srun {JOB} -- {SHOW}")
    assert ran.each("ranks") == [EVERY_RANK] * 2 and "misses a signal" in ran.said


def test_one_ctrl_c_reaches_srun_once():
    step = f"collsynth-srun {JOB} -- --input=none {script('catch', CATCH)} 2>err"
    terminal, far_end = pty.openpty()
    command = ["setsid", "--ctty", "salloc", *ALL_GPUS.split(), "sh", "-c", f"exec {step}"]
    with subprocess.Popen(command, stdin=far_end) as allocation:
        try:
            wait_for_both_tasks("started")
            os.write(terminal, b"\x03")
            wait_until(lambda: "one more within" in Path("err").read_text())
        finally:
            Path("finish").touch()
    os.close(terminal)
    os.close(far_end)
    assert allocation.returncode == 7, Path("err").read_text()


def test_a_step_runs_while_the_service_is_down(server_that_is_down):
    step = f"collsynth-srun --need allreduce:1K --deadline 1s -- {SHOW}"
    ran = sbatch(step, COLLSYNTH_SERVER=server_that_is_down, COLLSYNTH_JOB_ID="earlier")
    assert ran.each("has_library") == [True] * 2 and ran.each("COLLSYNTH_JOB_ID") == [None] * 2
    assert "without the server's plans" in ran.said


@pytest.mark.parametrize(("options", "allocation"), [("--tp 8", ALL_GPUS), (JOB, "--nodes=2")])
def test_a_step_runs_if_no_job_can_be_made_of_it(options, allocation):
    ran = sbatch(f"collsynth-srun {options} -- {SHOW}", allocation)
    assert ran.each("has_library") == [True] * 2 and "without the server's plans" in ran.said


@pytest.fixture
def on_the_first_node(cluster, tmp_path):
    """A folder with the agent and the wrapper, but not the prolog. The second node lacks it."""
    folder = cluster / "gpu1" / tmp_path.name
    folder.mkdir()
    shutil.copy(SCRIPTS / "collsynth-srun", folder)
    (folder / "collsynth-agent").symlink_to(BINARIES / "collsynth-agent")
    return cluster / "local" / tmp_path.name


def path_with(folder):
    """Without the tests' own binaries."""
    return f"{folder}:{Path(shutil.which('srun')).parent}:/usr/bin:/bin"


def test_a_step_runs_on_a_node_that_has_nothing_of_collsynth(on_the_first_node):
    ran = sbatch(f"PATH={path_with(on_the_first_node)} collsynth-srun -- {SHOW}")
    assert ran.each("has_library") == [True, False]
    assert "no collsynth-agent runs on gpu2" in ran.said


@pytest.fixture
def image(tmp_path):
    (tmp_path / "image").mkdir()
    return tmp_path / "image"


def test_a_container_gets_the_library_and_the_staged_job(image):
    step = f"collsynth-srun {JOB} -- --container-image {image} --export=NONE {SHOW}"
    ran = sbatch(f"SLURM_LABELIO=1 {step}", "--nodes=2 --ntasks=16 --gpus-per-task=1")
    assert ran.each("in_container") == ran.each("has_library") == [True] * 16, ran.said
    assert ran.each("ranks") == [EVERY_RANK] * 16


@pytest.mark.parametrize(
    "step",
    [
        "collsynth-srun -- --container-image={image} --container-mounts={mount}",
        "collsynth-srun -- --container-mounts {mount} --container-image {image}",
        "PYXIS_CONTAINER_IMAGE={image} PYXIS_CONTAINER_MOUNTS={mount} collsynth-srun --",
    ],
)
def test_a_container_keeps_the_users_mounts(step, image):
    step = step.format(image=image, mount=f"{script('own/show', SHOW).parent}:/own:ro")
    ran = sbatch(f"unset COLLSYNTH_CACHE_DIR; {step} /own/show")
    assert ran.each("in_container") == ran.each("has_library") == [True] * 2, ran.said
    assert ran.each("has_stage") == [True] * 2


def test_a_container_gets_its_mounts_while_another_step_has_the_nodes(image):
    other = (
        f"srun --exclusive {script('catch', CATCH)} & until [ -e started.1 ]; do sleep 0.1; done"
    )
    ran = sbatch(f"{other}; collsynth-srun -- --overlap --container-image={image} {SHOW}")
    assert ran.each("has_stage") == [True] * 2


def test_a_container_starts_if_one_node_lacks_the_stage_folder(image, on_the_first_node):
    step = f"unset COLLSYNTH_CACHE_DIR; collsynth-srun -- --container-image={image} {SHOW}"
    ran = sbatch(step, COLLSYNTH_STAGE_DIR=on_the_first_node)
    assert ran.each("has_library") == [True] * 2 and ran.each("has_stage") == [False] * 2


def test_a_container_starts_if_one_node_lacks_the_agent(image, on_the_first_node):
    step = f"collsynth-srun -- --container-image={image} {SHOW}"
    ran = sbatch(f"PATH={path_with(on_the_first_node)} {step}")
    assert ran.each("has_library") == [False] * 2 and ran.each("has_stage") == [True] * 2


@pytest.mark.parametrize(
    "launch", [f"srun --task-prolog={SCRIPTS}/collsynth-task-prolog", "collsynth-srun --"]
)
def test_a_step_finds_the_job_that_its_site_has_created(launch):
    create = f"collsynth job create slurm-$SLURM_JOB_ID --ranks 'gpu[1-2]:0-7' {JOB} >&2"
    assert sbatch(f"{create}; {launch} {SHOW}").each("ranks") == [EVERY_RANK] * 2
