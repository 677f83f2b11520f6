"""This machine, as NVML's stand-in and trees of sysfs describe it."""

import json
import os
import subprocess

import pytest
import sysfs
from conftest import BUILT, STAND_IN


@pytest.fixture
def local(tmp_path):
    """Runs `collsynth topology local` on the tree in `sys`, and gives the file that it writes."""

    def read(*flags, **variables):
        clean = {k: v for k, v in os.environ.items() if not k.startswith("NCCL")}
        clean |= {"HOME": tmp_path, "COLLSYNTH_SYSFS": tmp_path / "sys"} | variables
        command = [STAND_IN, BUILT / "collsynth", "topology", "local", "-o", "-", *flags]
        environment = {name: str(value) for name, value in clean.items()}
        ended = subprocess.run(
            command, env=environment, capture_output=True, text=True, check=False
        )
        return json.loads(ended.stdout) if ended.returncode == 0 else ended.stderr

    return read


def nics(node):
    found = [it for it in node["switches"] if it["kind"] == "nic"]
    return {it["device"]: it.get("bandwidth", "down") for it in found}


def parent(node, end):
    [link] = [
        it for it in node["links"] if it["between"][0] == end and "nvswitch0" not in it["between"]
    ]
    return link["between"][1], link["bandwidth"]


def parent_of_nic(node, device):
    return parent(node, next(it["name"] for it in node["switches"] if it.get("device") == device))


def test_nics_have_their_places_rates_and_states(local, tmp_path):
    tree = sysfs.infiniband(tmp_path / "sys", down=[3], slow=[5], missing=[6])
    tree.nic("mlx5_6", 6, current_link_width=8, current_link_speed="16.0 GT/s PCIe")
    node = local()
    own = {f"mlx5_{gpu}": "400 Gb/s" for gpu in range(8)} | {"mlx5_3": "down", "mlx5_5": "200 Gb/s"}
    assert nics(node) == own | {"mlx5_8": "100 Gb/s", "mlx5_9": "100 Gb/s"}
    assert all(parent_of_nic(node, f"mlx5_{gpu}")[0] == parent(node, gpu)[0] for gpu in range(8))
    assert [parent_of_nic(node, f"mlx5_{nic}")[0] for nic in (8, 9)] == ["cpu0", "cpu1"]
    assert [parent_of_nic(node, f"mlx5_{nic}")[1] for nic in (6, 7)] == ["16 GB/s", "64 GB/s"]
    assert "fabric" not in node


def test_only_the_nics_that_nccl_would_use_count(local, tmp_path):
    sysfs.infiniband(tmp_path / "sys")
    assert set(nics(local(NCCL_IB_HCA="=mlx5_1,mlx5_7:1"))) == {"mlx5_1", "mlx5_7"}
    (tmp_path / ".nccl.conf").write_text("# Not the storage\nNCCL_IB_HCA=^mlx5_8,mlx5_9\n")
    assert len(nics(local())) == 8
    assert len(nics(local(NCCL_IB_HCA="mlx5"))) == 10
    sockets = local(NCCL_IB_DISABLE=1)
    assert (nics(sockets), sockets["fabric"]) == ({}, "tcp")


def test_a_bond_has_the_rate_of_its_ports_that_carry_data(local, tmp_path):
    tree = sysfs.Sysfs(tmp_path / "sys")
    for gpu, ports_up in enumerate([(True, True), (False, True), (False, False)]):
        tree.bond(gpu, ports_up)
    tree.bond(3, (True, True), has_backup=True)
    tree.nic("mlx5_storage", 0, slot=-1)
    node = local()
    assert list(nics(node).values()) == ["400 Gb/s", "200 Gb/s", "down", "200 Gb/s"]
    assert node["fabric"] == "roce"


def test_a_cards_ports_add_up_and_its_virtual_functions_do_not(local, tmp_path):
    tree = sysfs.Sysfs(tmp_path / "sys")
    physical = tree.nic("mlx5_0", 0, rate=200)
    tree.nic("mlx5_1", 0, function=1, rate=200)
    sysfs.link(tree.nic("mlx5_2", 0, function=2, rate=200) / "physfn", physical)
    assert nics(local()) == {"mlx5_0": "400 Gb/s"}
    assert nics(local(NCCL_IB_HCA="mlx5_2")) == {"mlx5_2": "200 Gb/s"}


def test_a_spare_port_that_is_down_hides_no_network(local, tmp_path):
    tree = sysfs.Sysfs(tmp_path / "sys")
    tree.nic("spare", 0, up=False, layer="Ethernet")
    assert nics(local()) == {}
    tree.nic("mlx5_0", 4, slot=-1)
    assert nics(local()) == {"mlx5_0": "400 Gb/s"}


def test_efas_are_known_by_their_maker(local, tmp_path):
    tree = sysfs.Sysfs(tmp_path / "sys")
    for gpu in range(8):
        for slot in range(1, 5):
            tree.nic(
                f"rdmap{gpu}s{slot}", gpu, slot=slot, rate=100, layer="Unknown", vendor="0x1d0f"
            )
    node = local()
    assert (list(nics(node).values()), node["fabric"]) == (["100 Gb/s"] * 32, "efa")


@pytest.mark.parametrize("content", ["", "unknown", "-1 Gb/sec", "1e999", "nan", "\x00\xff"])
def test_a_file_that_tells_nothing_costs_only_its_own_figure(local, tmp_path, content):
    tree = sysfs.Sysfs(tmp_path / "sys")
    device = tree.nic("mlx5_0", 0, rate=100, current_link_speed=content, current_link_width=content)
    sysfs.write(device / "infiniband/mlx5_0/ports/1", rate=content)
    (tree.root / "class/infiniband/rxe0").mkdir()
    node = local()
    assert (nics(node), parent_of_nic(node, "mlx5_0")[1]) == ({"mlx5_0": "400 Gb/s"}, "64 GB/s")


@pytest.mark.parametrize("knob", ["STAND_IN_LOST_GPU", "STAND_IN_FORBIDDEN_GPU"])
@pytest.mark.parametrize("gpu", [0, 5])
def test_a_lost_or_forbidden_gpu_costs_that_gpu(local, job, tmp_path, knob, gpu):
    sysfs.infiniband(tmp_path / "sys")
    node = local(**{knob: gpu})
    assert (node["gpus"], node["lost_gpus"], len(nics(node))) == (8, [gpu], 10)
    assert f"GPU {gpu} is lost or forbidden" in local("--gpus", f"{gpu},7", **{knob: gpu})
    outcome = job("sums()", "aabb", CUDA_VISIBLE_DEVICES="1,2,6,7", **{knob: gpu})
    assert (outcome.count("on_nccl"), outcome.warnings) == (0, [])


def test_agents_tell_their_nodes_problems(service, tmp_path):
    trees = [{"down": [3], "slow": [4]}, {"missing": [0]}, {}]
    a, b, c = (
        {"COLLSYNTH_SYSFS": sysfs.infiniband(tmp_path / f"sys{at}", **faults).root}
        for at, faults in enumerate(trees)
    )
    run = service(a=a, b=b | {"STAND_IN_WEAK_GPU": 5}, c=c | {"STAND_IN_LOST_GPU": 6})
    assert [node["problems"] for node in run("node list")["nodes"]] == [
        ["NIC 3 is down (mlx5_3)", "NIC 4 carries 200 of 400 Gb/s (mlx5_4)"],
        ["GPU 5 has 12 of 18 NVLinks", "NIC 0 is missing"],
        ["GPU 6 is lost or forbidden"],
    ]
    flags = "--tp 2 --need tp:allreduce:1M --prefer-plans --budget 0s"
    working, lost = run(f"job create j --ranks c:4-7 {flags}")["bindings"]
    assert working["fallback"] is None
    assert lost["fallback"]["message"] == "GPU 6 of c is lost or forbidden"


def test_a_job_without_a_server_plans_round_a_nic_that_is_down(job, tmp_path):
    trees = {"a": sysfs.infiniband(tmp_path / "a"), "b": sysfs.infiniband(tmp_path / "b", [1])}
    program = "Collective(world(), 'AllGather', 1 << 16).issue().check()"
    plans = []
    for roots in (
        {"a": trees["a"].root, "b": trees["a"].root},
        {k: v.root for k, v in trees.items()},
    ):
        outcome = job(program, "bbaa", COLLSYNTH_SYSFS=roots)
        assert (outcome.count("on_plan"), outcome.warnings) == (4, [])
        plans.append(outcome.rows[0]["plan_id"])
    assert plans[0] != plans[1]
