"""An estimate over time, thinned out to what a picture can show."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from meshwright.planner.estimate import Estimate
from meshwright.planner.scripts.memory import Bytes
from meshwright.planner.scripts.script import AFTER, Piece
from meshwright.report.page import Bar, Sample

_PLACES, _BARS, _SAMPLES = 16, 300, 200


def _short(seconds: float) -> float:
    return float(f"{seconds:.6g}")


def timeline(estimate: Estimate) -> tuple[Bar, ...]:
    """Of a long schedule, the start and the end."""
    timing, bars = estimate.timing, []
    places = np.unique(np.linspace(0, len(timing.spans) - 1, _PLACES).round()).astype(int).tolist()
    for place in places:
        own = [
            Bar(place, action.kind, action.stage, action.micro_batch, _short(start), _short(end))
            for action, start, end in timing.spans[place]
            if action.link is None and end > start
        ]
        if len(own) > _BARS:
            first, last = own[_BARS // 2], own[-_BARS // 2 - 1]
            own[_BARS // 2 : -_BARS // 2] = [first._replace(kind="steady", end=last.end)]
        bars += [*own, Bar(place, "update", place, 0, _short(timing.end), _short(estimate.seconds))]
    return tuple(bars)


def memory_over_time(estimate: Estimate) -> tuple[Sample, ...]:
    """Of the fullest rank: the highest moment in each short period."""
    period = estimate.seconds / _SAMPLES or 1
    moments = itertools.groupby(_moments(estimate), lambda moment: moment[0] // period)
    highest = [max(group, key=lambda moment: moment[1].sum()) for _, group in moments]
    return tuple(
        Sample(_short(at), tuple(max(round(n), 0) for n in sizes)) for at, sizes in highest
    )


def _moments(estimate: Estimate) -> Iterator[tuple[float, Bytes]]:
    place = max(range(len(estimate.memory)), key=lambda at: estimate.memory[at].peak.sum())
    usage, timing, parts = estimate.usage(place), estimate.timing, estimate.parts
    held, spans = estimate.resident(place).end, timing.spans[place]
    yield 0, held
    steps = usage.steps(estimate.lists[place], parts)
    for (action, start, end), step in zip(spans, steps, strict=True):
        piece, part = Piece(*action[:2]), parts[action.micro_batch]
        if action.link is None and (end - start) * _SAMPLES > 4 * estimate.seconds:
            trace = usage.trace(piece, part, not action.micro_batch)
            # Some of what the last piece starts from has been freed just before it.
            base = held + step.end - trace[-1] if piece.phase == AFTER else held
            for clock, sizes in zip(timing.course(piece, part).clocks, trace, strict=False):
                yield start + clock, base + sizes
        else:
            yield (start + end) / 2, held + step.peak
        held = held + step.end
        yield end, held
    yield estimate.seconds, held
