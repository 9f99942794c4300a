"""Playing lists of actions against a clock. Lists that play to their end cannot deadlock."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshwright.errors import StrategyError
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
    forward_only,
)

Lists = Sequence[Sequence[Action]]  # one for each place


class Span(NamedTuple):
    action: Action
    start: float
    end: float


def simulate(
    lists: Lists, seconds: Callable[[Action], float], first: float = 0
) -> list[list[Span]]:
    """When each action runs. A send and its receive block until both ranks have come to them."""
    places = len(lists)
    last = max(action.stage for actions in lists for action in actions)
    spans: list[list[Span]] = [[] for _ in lists]
    ends: dict[Action, float] = {}

    def head(place: int) -> Action | None:
        return lists[place][len(spans[place])] if len(spans[place]) < len(lists[place]) else None

    def clock(place: int) -> float:
        return spans[place][-1].end if spans[place] else first

    awake = list(range(places))
    while awake:
        place = awake.pop()
        while action := head(place):
            if action.link is None:
                earlier = _predecessor(action, last)
                if earlier is not None and earlier not in ends:
                    break
                start = max(clock(place), ends[earlier] if earlier else 0.0)
                end = ends[action] = start + seconds(action)
                awake += [(place + 1) % places, (place - 1) % places]
            else:
                partner = _partner(action)
                other = partner.stage % places
                if head(other) != partner:
                    break
                start = max(clock(place), clock(other))
                end = start + seconds(action)
                spans[other].append(Span(partner, start, end))
                awake.append(other)
            spans[place].append(Span(action, start, end))
    if stuck := [f"place {at} waits at the {head(at)}" for at in range(places) if head(at)]:
        raise StrategyError(f"The schedule deadlocks: {'; '.join(stuck)}.\nUse another schedule.")
    return spans


def _predecessor(action: Action, last_stage: int) -> Action | None:
    kind, stage, micro_batch, _ = action
    if kind == FORWARD:
        return Action(FORWARD, stage - 1, micro_batch) if stage else None
    if kind == WEIGHTS:
        return Action(BACKWARD, stage, micro_batch)
    if stage == last_stage:
        return Action(FORWARD, stage, micro_batch)
    return Action(BACKWARD, stage + 1, micro_batch)


def _partner(action: Action) -> Action:
    link = action.link
    assert link is not None
    if action.kind == SEND:
        return Action(RECEIVE, link.target, action.micro_batch, link)
    return Action(SEND, link.source, action.micro_batch, link)


def check(lists: Lists, links: Sequence[Link]) -> None:
    """Prove that the lists end even when sends block, and that each tensor arrives in time."""
    simulate(lists, lambda _: 0.0)
    order = {action: at for actions in lists for at, action in enumerate(actions)}
    micro_batches = {action.micro_batch for action in lists[0]}
    for link in _remote(links, len(lists)):
        for index in micro_batches:
            send = Action(SEND, link.source, index, link)
            made = Action(link.source_phase, link.source, index)
            needed = Action(link.target_phase, link.target, index)
            if (
                send not in order
                or order[send] < order[made]
                or order[needed] < order[_partner(send)]
            ):
                raise StrategyError(
                    f"The {needed} does not get what the {made} makes.\nUse another schedule."
                )


def _remote(links: Sequence[Link], places: int) -> list[Link]:
    return [link for link in links if (link.source - link.target) % places]


@functools.lru_cache(maxsize=32)
def action_lists(schedule: str | None, pipeline: Pipeline, links: tuple[Link, ...]) -> Lists:
    """Every place's actions, with the sends and receives. Without a schedule, forwards alone.

    Each message gets a moment on one ideal timeline, and each list is sorted by the moments. So all
    ranks meet in one order. The moment is the latest at which neither rank has to wait.
    """
    order = forward_only if schedule is None else SCHEDULES[schedule]
    lists = [order(pipeline, place) for place in range(pipeline.places)]
    backward = 1 if any(action.kind == WEIGHTS for action in lists[0]) else 2
    spans = simulate(lists, lambda action: backward if action.kind == BACKWARD else 1)
    timed = {span.action: span for own in spans for span in own}
    ends = [[span.end for span in own] for own in spans]

    def busy_for(place: int, moment: float) -> float:
        at = bisect.bisect_right(ends[place], moment)
        is_busy = at < len(ends[place]) and spans[place][at].start < moment
        return ends[place][at] - moment if is_busy else 0

    events = [[(span.start, 1, 0, span.action) for span in own] for own in spans]
    for number, link in enumerate(_remote(links, pipeline.places)):
        sender, receiver = link.source % pipeline.places, link.target % pipeline.places
        for index in range(pipeline.micro_batches):
            made = timed[Action(link.source_phase, link.source, index)].end
            needed = timed[Action(link.target_phase, link.target, index)].start
            moment, least = needed, busy_for(sender, needed)
            for other in range(int(needed) - 1, int(made) - 1, -1) if least else ():
                if (wait := busy_for(sender, other) + busy_for(receiver, other)) < least:
                    moment, least = other, wait
            # Every other place sends first, or each would wait for the next, all along the line.
            turn = (
                2 * (link.source_phase != FORWARD) + sender % 2
            ) * pipeline.micro_batches + index
            send, turn = Action(SEND, link.source, index, link), turn * len(links) + number
            events[sender].append((moment, 0, turn, send))
            events[receiver].append((moment, 0, turn, _partner(send)))
    return [[event[-1] for event in sorted(own)] for own in events]
