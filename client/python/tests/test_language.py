import json
import os
import subprocess
import sys

import pytest

from collsynth.language import Buffer, Check, MSCCLProgram, ProgramError, ThreadblockPolicy, chunk
from collsynth.language.collectives import AllGather, AllReduce, AllToAll, ReduceScatter
from collsynth.language.routines import allgather_ring_inplace
from collsynth.topologies import (
    dgx1,
    distributed_hub_and_spoke,
    fully_connected,
    line,
    reverse_topology,
    ring,
)

EXAMPLES = [
    "ring 5",
    "all_pairs 4",
    "hierarchical_allreduce 3 4",
    "two_step_alltoall 3 2",
    "neighbour_sum 5",
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_compiles_and_runs(example, repository, run, tmp_path):
    name, *arguments = example.split()
    xml = tmp_path / "program.xml"
    script = repository / f"examples/{name}.py"
    xml.write_bytes(subprocess.check_output([sys.executable, script, *arguments]))
    checked = run("check", xml)
    assert checked["ok"]
    if checked["results_checked"]:
        command = ["collsynth-agent", "run", xml, "--json", "--device=host", "-b4K", "-n1"]
        assert json.loads(subprocess.check_output(command))["rows"][0]["wrong"] == 0
        referee = os.environ.get("COLLSYNTH_REFEREE") or pytest.skip("COLLSYNTH_REFEREE is not set")
        subprocess.check_output([sys.executable, "-B", referee, xml])


def stale():
    old = chunk(0, Buffer.input, 0)
    chunk(1, Buffer.input, 0).copy(0)
    old.copy(1, Buffer.output, 0)  # here


def unwritten():
    nothing = chunk(0, "spare", 0)  # here
    nothing.copy(1)


def unwritten_operand():
    chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.output, 0))  # here


def unlinked():
    chunk(0, Buffer.input, 0).copy(2)  # here


def past_the_end():
    chunk(0, Buffer.input, 0).copy(1, Buffer.output, 1)  # here


def counted_twice():
    total = chunk(0, Buffer.input, 0).copy(0, Buffer.output, 0)
    total.reduce(chunk(1, Buffer.input, 0))
    total.reduce(chunk(1, Buffer.input, 0))  # here
    Check()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (stale, "is stale"),
        (unwritten, r"`spare`\[0\] of rank 0 is not written"),
        (unwritten_operand, "is not written"),
        (unlinked, "no link from rank 0 to rank 2"),
        (past_the_end, "past the end"),
        (counted_twice, r"counts input\[0\] of rank 1 twice"),
    ],
)
def test_an_error_points_at_the_users_line(mistake, cause):
    with open(__file__) as source:
        lines = list(enumerate(source, 1))[mistake.__code__.co_firstlineno :]
    number = next(number for number, text in lines if text.endswith("# here\n"))
    program = MSCCLProgram("wrong", line(3), AllReduce(3, 1, False), 1)
    with pytest.raises(ProgramError, match=f"test_language.py, line {number}: .*{cause}"), program:
        mistake()


def test_a_wrong_program_gives_no_xml_even_if_it_never_calls_check():
    with MSCCLProgram("lazy", ring(3), AllGather(3, 1, True), 1, check_xml=False) as program:
        chunk(0, Buffer.input, 0).copy(1)
    with pytest.raises(ProgramError, match=r"output\[1\] of rank 0 is never written"):
        program.generate_xml()


def test_blocks_that_cannot_be_as_named_are_refused():
    manual = ThreadblockPolicy.manual
    with MSCCLProgram(
        "clash", ring(3), AllGather(3, 1, True), 1, threadblock_policy=manual
    ) as program:
        for rank, hop in [(rank, hop) for rank in range(3) for hop in (1, 2)]:
            chunk(rank, Buffer.input, 0).copy((rank + hop) % 3, sendtb=0, recvtb=hop)
    with pytest.raises(ProgramError, match="a block has one connection each way"):
        program.lower()


def test_a_receive_that_adds_into_another_slot_keeps_both_operands(run, tmp_path):
    """msccl-tools gives such a step the sender's slot as its own operand."""
    with MSCCLProgram("offsets", fully_connected(2), ReduceScatter(2, 1, False), 2) as program:
        for rank in range(2):
            own = chunk(rank, Buffer.input, rank).copy(rank, Buffer.output, 0)
            own.reduce(chunk(1 - rank, Buffer.input, rank))
    (tmp_path / "p.xml").write_text(program.generate_xml(runtime="azure", max_size="1G"))
    assert run("check", tmp_path / "p.xml")["ok"]


def test_references_split_group_and_know_their_chunks():
    with MSCCLProgram("parts", fully_connected(2), AllToAll(2, 2, False), 1):
        near, far = chunk(1, Buffer.input, 0, 4).split(2)
        assert near.group(far) == chunk(1, Buffer.input, 0, 4)
        assert (near.get_dst_rank(), near.get_dst_index(1), far.get_origin_index()) == (0, 3, 2)
        assert [far.copy(0, "queue").index for _ in range(2)] == [0, 2]
        assert far.copy(1) is None


def test_a_saved_plan_is_priced_on_the_programs_topology(run, tmp_path):
    with MSCCLProgram("mine", ring(4), AllGather(4, 1, True), 4) as program:
        allgather_ring_inplace(4)
    program.save(tmp_path / "p.plan", "1G")
    shown = run("show", tmp_path / "p.plan")
    assert shown["method"] == "mine"
    assert shown["predicted_us"] == pytest.approx(2 * shown["bound_us"], rel=0.05)


def test_topologies_are_those_of_msccl_tools():
    assert dgx1().links[0] == [0, 2, 1, 1, 2, 0, 0, 0]
    cluster = reverse_topology(distributed_hub_and_spoke(line(3), 2, 5))
    assert cluster.links[0] == [0, 1, 0, 5, 5, 5]
    assert cluster.switches[0][:3] == ([3, 4, 5], [0, 1, 2], 5)


def test_a_loaded_topology_is_priced_as_it_was_edited():
    topology = dgx1()
    topology.links[0][1] = 0
    assert topology._machine().links(only_nvlink=False)[0][1] == 0
