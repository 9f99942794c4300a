"""What the user pins. The planner chooses the rest."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal

from meshwright.errors import StrategyError, UnknownOptionError


@dataclass(frozen=True)
class Strategy:
    """`None` leaves a choice to the planner.

    dp: the batch is split over this many ranks.
    tp: matrix products with a weight are split over this many ranks.
    sharding: 0 keeps parameters, gradients and optimizer state whole along `dp`; 1 to 3 split them.
    clip_grad_norm: scale the gradients so that their global norm is at most this.
    capture: "auto" runs a model that cannot be captured eagerly; "required" makes that an error;
        "off" always runs eagerly.

    >>> Strategy(dp=2, tp=2).degrees(4)
    [(2, 2)]
    """

    dp: int | None = None
    tp: int | None = None
    sharding: int | None = None
    clip_grad_norm: float | None = None
    capture: Literal["auto", "required", "off"] = "auto"

    def __new__(cls, *_: Any, **options: Any) -> Strategy:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"Did you mean {close[0]!r}? " if close else ""
                raise UnknownOptionError(
                    f"Strategy has no option {name!r}.\n{hint}The options are {', '.join(known)}."
                )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for name in "dp", "tp":
            degree = getattr(self, name)
            self._require(name, _is(degree, numbers.Integral) and degree >= 1, "a number of ranks")
        self._require(
            "sharding", _is(self.sharding, int) and self.sharding in range(4), "0, 1, 2, 3"
        )
        limit: Any = self.clip_grad_norm
        self._require("clip_grad_norm", _is(limit, numbers.Real) and limit > 0, "a positive number")
        if self.capture not in ("auto", "required", "off"):
            raise StrategyError(f"capture is {self.capture!r}.\nUse 'auto', 'required' or 'off'.")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if getattr(self, name) is not None and not valid:
            raise StrategyError(f"{name} is {getattr(self, name)!r}.\nUse {expected} or None.")

    def degrees(self, ranks: int) -> list[tuple[int, int]]:
        """The pairs (dp, tp) that use all the ranks and agree with the pins."""
        pairs = [(dp, ranks // dp) for dp in range(ranks, 0, -1) if ranks % dp == 0]
        fitting = [(dp, tp) for dp, tp in pairs if self.dp in (None, dp) and self.tp in (None, tp)]
        if not fitting:
            pins = {name: pin for name in ("dp", "tp") if (pin := getattr(self, name))}
            choices = "; ".join(f"dp={dp}, tp={tp}" for dp, tp in pairs)
            raise StrategyError(
                f"{', '.join(f'{name}={pin}' for name, pin in pins.items())} does not fit a job of "
                f"{ranks} {'rank' if ranks == 1 else 'ranks'}: dp times tp must equal that.\n"
                f"Use one of: {choices}. Or start the script with: meshwright run -n "
                f"{math.prod(pins.values())}."
            )
        # Sharding is along dp, so a pin of it asks for such an axis.
        return [pair for pair in fitting if pair[0] > 1 or not self.sharding] or fitting


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
