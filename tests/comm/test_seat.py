"""A rank's place, from the variables that launchers document."""

import pytest

import meshwright as mw
from meshwright.comm.connecting import Card, Roster
from meshwright.comm.seat import Seat, find_seat

TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "MASTER_ADDR": "first", "MASTER_PORT": "29500"}
BATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}
STEP |= {"SLURM_PROCID": "5", "SLURM_STEP_NODELIST": "gpu[07-08]"}


def test_a_batch_script_is_one_rank():
    assert find_seat(BATCH) == find_seat({}) == Seat()


def test_torchrun_s_variables_win_over_those_of_the_srun_that_started_it():
    assert find_seat(STEP | TORCHRUN) == Seat(2, 4, "first", 29500)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-09,12],cpu3", "gpu07"), ("a,b", "a"), ("rack[1,3]-n[4-5].site", "rack1-n4.site")],
)
def test_srun_s_tasks_meet_on_the_first_node(nodes, first):
    seat = find_seat(STEP | {"SLURM_STEP_NODELIST": nodes})
    assert (seat.rank, seat.size, seat.address) == (5, 8, first)


def test_steps_of_one_job_meet_at_different_ports():
    assert find_seat(STEP).port != find_seat(STEP | {"SLURM_STEP_ID": "1"}).port


@pytest.mark.parametrize(
    ("name", "text"), [("RANK", "4"), ("RANK", "-1"), ("MASTER_ADDR", ""), ("MASTER_PORT", "70000")]
)
def test_a_bad_variable_is_named(name, text):
    with pytest.raises(mw.CommunicationError, match=name):
        find_seat(TORCHRUN | {name: text})


@pytest.mark.parametrize(
    ("chosen", "visible", "taken"),
    [([0] * 4, 2, [0, 0, 1, 1]), ([0] * 4, 1, [0] * 4), ([1, 0, 0, 0], 2, [1, 0, 0, 1])],
    ids=["in turn", "one each", "as the launcher chose"],
)
def test_each_rank_takes_a_gpu_of_its_host(chosen, visible, taken):
    own = Card.own(Seat())
    cards = [own._replace(host="ab"[rank % 2], chosen_gpu=gpu) for rank, gpu in enumerate(chosen)]
    assert [Roster(rank, cards).gpu(visible) for rank in range(4)] == taken
