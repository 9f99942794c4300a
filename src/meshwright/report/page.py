"""A plan as one HTML page: tables, and pictures in SVG. The template escapes every name."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshwright.report.table import bytes_text, seconds_text

_WIDTH, _HEIGHT, _LANE = 960, 220, 22  # of a picture's inside, and of one place's lane
_NAMES = {
    "forward": "forward",
    "backward": "backward",
    "weights": "weight gradients",
    "steady": "forward and backward in turn",
    "before": "before the micro-batches",
    "after": "after the micro-batches",
    "update": "update",
}


class Section(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


class Bar(NamedTuple):
    """What the ranks at one place in the pipeline do for a time."""

    place: int
    kind: str
    stage: int
    micro_batch: int
    start: float
    end: float


class Sample(NamedTuple):
    seconds: float
    sizes: tuple[int, ...]  # by kind


def render(
    title: str,
    figures: Mapping[str, str],
    notes: Sequence[str],
    sections: Sequence[Section],
    timeline: Sequence[Bar],
    kinds: Sequence[str],
    samples: Sequence[Sample],
    limit_bytes: int | None,
) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=title,
        figures=figures,
        notes=notes,
        sections={section.title: section for section in sections},
        timeline=_timeline(timeline) if timeline else None,
        memory=_memory(kinds, samples, limit_bytes) if samples else None,
        width=_WIDTH,
    )


def _ticks(seconds: float) -> list[tuple[float, str]]:
    return [(_WIDTH * at / 4, seconds_text(seconds * at / 4)) for at in range(5)]


def _timeline(bars: Sequence[Bar]) -> dict[str, Any]:
    seconds = max(bar.end for bar in bars) or 1
    lanes = {place: at * _LANE for at, place in enumerate(sorted({bar.place for bar in bars}))}

    def drawn(bar: Bar) -> dict[str, Any]:
        is_part = bar.kind in ("forward", "backward", "weights")
        which = f" of micro-batch {bar.micro_batch} in stage {bar.stage}" * is_part
        width = _WIDTH * (bar.end - bar.start) / seconds
        return {
            "kind": bar.kind,
            "x": round(_WIDTH * bar.start / seconds, 2),
            "y": lanes[bar.place],
            "width": round(max(width, 0.3), 2),
            "label": bar.micro_batch if is_part and width > 8 * len(str(bar.micro_batch)) else "",
            "hint": f"{_NAMES.get(bar.kind)}{which}: {seconds_text(bar.end - bar.start)}",
        }

    shown = {bar.kind for bar in bars}
    return {
        "bars": [drawn(bar) for bar in bars],
        "lanes": lanes,
        "height": len(lanes) * _LANE,
        "ticks": _ticks(seconds),
        "legend": {kind: name for kind, name in _NAMES.items() if kind in shown},
    }


def _memory(kinds: Sequence[str], samples: Sequence[Sample], limit: int | None) -> dict[str, Any]:
    seconds, peak = samples[-1].seconds or 1, max(sum(sample.sizes) for sample in samples) or 1
    # A limit far above the peak would flatten the picture.
    top = 1.05 * (max(limit, peak) if limit and limit < 3 * peak else peak)

    def height(size: float) -> float:
        return round(_HEIGHT * (1 - size / top), 1)

    stacks = [[0, *itertools.accumulate(sample.sizes)] for sample in samples]
    times = [round(_WIDTH * sample.seconds / seconds, 1) for sample in samples]
    lines = [
        [f"{x},{height(size)}" for x, size in zip(times, sizes, strict=True)]
        for sizes in zip(*stacks, strict=False)
    ]
    areas = [
        (number, kind, " ".join([*upper, *lower[::-1]]))
        for number, (kind, (lower, upper)) in enumerate(
            zip(kinds, itertools.pairwise(lines), strict=False)
        )
        if lower != upper
    ]
    return {
        "areas": areas,
        "height": _HEIGHT,
        "ticks": _ticks(seconds),
        "levels": [(height(peak * share), bytes_text(peak * share)) for share in (0, 0.5, 1)],
        "limit": (height(limit), bytes_text(limit)) if limit and limit < top else None,
    }
