"""What a step sends, tensor by tensor."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.comm.ledger import Ledger
from meshwright.errors import ArgumentError
from meshwright.parallel.eager_model import EagerModel
from meshwright.planner.plan import Plan
from meshwright.report.table import bytes_text, table
from meshwright.runtime.dist_model import DistModel

_BAR = 30


class Row(NamedTuple):
    tensor: str
    collective: str
    axis: str
    phase: str
    count: int  # type: ignore[assignment]
    bytes: int  # that this rank receives, in all


@dataclass(frozen=True, repr=False)
class Analysis:
    """`sizes` counts the messages by their bytes, rounded up to a power of four."""

    rows: list[Row]
    sizes: dict[int, int]

    @property
    def total_bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def __repr__(self) -> str:
        if not self.rows:
            return "No tensor travels in this step."
        totals: collections.Counter[tuple[str, ...]] = collections.Counter()
        for row in self.rows:
            totals[row[1:4]] += row.bytes
        columns, most = ["collective", "axis", "phase"], max(self.sizes.values())
        rows = [(*row[:5], bytes_text(row.bytes)) for row in self.rows]
        sums = [(*key, bytes_text(size)) for key, size in totals.items()]
        bars = [(bytes_text(s), n, "#" * -(-_BAR * n // most)) for s, n in self.sizes.items()]
        return "\n\n".join(
            [
                table(["tensor", *columns, "count", "received per rank"], rows),
                table([*columns, "total"], [*sums, ("all", "", "", bytes_text(self.total_bytes))]),
                table(["messages up to", "count", ""], bars),
            ]
        )


def comm_analyse(model_or_plan: EagerModel | DistModel | Plan) -> Analysis:
    """A printable report of what this rank received in a model's last step.

    For a plan, and for a `DistModel` that has not stepped, it is the estimate for the busiest rank.
    It never communicates.

    >>> import torch, meshwright as mw
    >>> comm_analyse(mw.DataParallel(torch.nn.Linear(2, 1))).total_bytes
    0
    """
    if not isinstance(model_or_plan, EagerModel | DistModel | Plan):
        raise ArgumentError(
            f"A {type(model_or_plan).__name__} has no communication to analyse.\n"
            "Pass a DataParallel, a sharded model, a DistModel or a Plan."
        )
    ledger: Ledger = model_or_plan.ledger
    found: dict[tuple[str, ...], list[int]] = collections.defaultdict(list)
    sizes: collections.Counter[int] = collections.Counter()
    for message, count in ledger.items():
        for (tensor, phase), collective, axes, size in message:
            found[tensor, collective, axes, phase] += [size] * count
        total = sum(item.received_bytes for item in message)
        sizes[4 ** ((max(total - 1, 0).bit_length() + 1) // 2)] += count
    rows = [Row._make((*key, len(each), sum(each))) for key, each in found.items()]
    return Analysis(rows, dict(sorted(sizes.items())))
