import itertools

import pytest

import meshwright as mw
from meshwright.schedule.actions import (
    BACKWARD,
    FORWARD,
    RECEIVE,
    SCHEDULES,
    SEND,
    WEIGHTS,
    Action,
    Link,
    Pipeline,
)
from meshwright.schedule.simulator import action_lists, check, simulate


def links_of(stages, schedule):
    """Neighbours, and tensors that skip stages in both directions."""
    pairs = [*itertools.pairwise(range(stages)), *((0, far) for far in range(2, stages))]
    links = [Link(low, FORWARD, high, FORWARD) for low, high in pairs]
    if schedule is not None:
        links += [Link(high, BACKWARD, low, BACKWARD) for low, high in pairs]
    return tuple(links)


@pytest.mark.parametrize("schedule", [*SCHEDULES, None])
def test_every_pipeline_runs_each_action_once_and_ends_with_blocking_sends(schedule):
    for sizes in itertools.product((1, 2, 3, 5), (1, 2, 3, 7, 10), (1, 2, 3)):
        pipeline = Pipeline(*sizes)
        stages = pipeline.places * pipeline.interleave
        links = links_of(stages, schedule)
        lists = action_lists(schedule, pipeline, links)
        check(lists, links)
        kinds = [FORWARD, BACKWARD, WEIGHTS][: {None: 1, "zero-bubble": 3}.get(schedule, 2)]
        expected = itertools.product(kinds, range(stages), range(pipeline.micro_batches))
        assert sorted(a[:3] for own in lists for a in own if not a.link) == sorted(expected)


def step_time(schedule, interleave=1):
    pipeline = Pipeline(4, 8, interleave)
    lists = action_lists(
        schedule, pipeline, links_of(4 * interleave, schedule)[: 4 * interleave - 1]
    )
    backward = 1 if schedule == "zero-bubble" else 2
    seconds = {FORWARD: 1, BACKWARD: backward, WEIGHTS: 1, SEND: 0, RECEIVE: 0}
    spans = simulate(lists, lambda action: seconds[action.kind] / interleave)
    return max(own[-1].end for own in spans)


def test_the_bubbles_are_those_of_the_textbooks():
    work, bubble = 8 * 3, 3 * 3
    assert step_time("gpipe") == step_time("1f1b") == work + bubble
    assert step_time("interleaved", 2) == work + bubble / 2
    assert step_time("zero-bubble") == work + bubble / 3


def test_1f1b_holds_no_more_micro_batches_than_there_are_stages_ahead():
    for place in range(4):
        actions = SCHEDULES["1f1b"](Pipeline(4, 16), place)
        held = itertools.accumulate(1 if action.kind == FORWARD else -1 for action in actions)
        assert max(held) == 4 - place


def test_two_ranks_that_both_send_first_are_found_out():
    down, up = Link(0, FORWARD, 1, FORWARD), Link(1, BACKWARD, 0, BACKWARD)
    lists = [list(own) for own in action_lists("1f1b", Pipeline(2, 2), (down, up))]
    for own, first, second in (
        (lists[0], Action(SEND, 0, 1, down), Action(RECEIVE, 0, 0, up)),
        (lists[1], Action(SEND, 1, 0, up), Action(RECEIVE, 1, 1, down)),
    ):
        low, high = sorted([own.index(first), own.index(second)])
        own[low], own[high] = first, second
    with pytest.raises(mw.StrategyError, match="deadlocks: place 0 waits at the send"):
        check(lists, [down, up])


def test_a_missing_message_is_found_out():
    lists = action_lists("gpipe", Pipeline(2, 1), ())
    with pytest.raises(mw.StrategyError, match="does not get what the forward"):
        check(lists, [Link(0, FORWARD, 1, FORWARD)])
