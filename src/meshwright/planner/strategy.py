"""What the user pins. The planner chooses the rest."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from meshwright.errors import PlanError, StrategyError, UnknownOptionError
from meshwright.planner.machine.units import parse_bytes
from meshwright.planner.plan import Plan
from meshwright.schedule.actions import SCHEDULES

_DEGREES = ("dp", "tp", "pp")


class Searching(NamedTuple):
    name: str = "auto"
    max_search_times: int = 20_000
    seed: int = 0


_SEARCHES = {"auto": ("name",), "mcmc": Searching._fields}


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """`None` leaves a choice to the planner.

    dp: the batch is split over this many ranks.
    tp: matrix products with a weight are split over this many ranks.
    pp: the model is cut into a pipeline over this many groups of ranks.
    sharding: along `dp`, 1 splits the optimizer's state, 2 the gradients too, 3 the parameters too.
    fuse_broadcast_MB: how much of the parameters is gathered at a time.
    micro_batches: a rank's share of the batch is run in this many parts, before the one update.
    schedule, interleave: the order of a pipeline's work, and the number of stages on each rank.
    recompute: which activations backward computes again, so that forward need not keep them.
    precision: mixed precision with float32 master weights. It is never the planner's choice.
    clip_grad_norm: scale the gradients so that their global norm is at most this.
    memory_limit: on the tensors of one device, in bytes or as "70GiB".
    capture: "auto" runs a model that cannot be captured eagerly; "required" makes that an error;
        "off" always runs eagerly.
    search: `{"name": "auto"}`, or `{"name": "mcmc", "max_search_times": N, "seed": S}`, which
        stops after N moves in a row without a new best.
    plan: a `Plan`, or the path of a saved one, to follow in place of a search.

    >>> Strategy(dp=2, tp=2).degrees(8)
    [(2, 2, 2)]
    """

    dp: int | None = None
    tp: int | None = None
    pp: int | None = None
    sharding: int | None = None
    fuse_broadcast_MB: float = 32
    micro_batches: int | None = None
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero-bubble"] | None = None
    interleave: int | None = None
    recompute: Literal["none", "selective", "full"] | None = None
    precision: Literal["bf16", "fp16"] | None = None
    clip_grad_norm: float | None = None
    memory_limit: int | float | str | None = None
    capture: Literal["auto", "required", "off"] = "auto"
    search: Mapping[str, Any] | str | None = dataclasses.field(default=None, hash=False)
    plan: Plan | str | os.PathLike[str] | None = dataclasses.field(
        default=None, hash=False, repr=False
    )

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
        for name in *_DEGREES, "micro_batches", "interleave":
            count = getattr(self, name)
            self._require(
                name, _is(count, numbers.Integral) and count >= 1, "a whole number from 1"
            )
        self._require(
            "sharding", _is(self.sharding, int) and self.sharding in range(4), "0, 1, 2, 3"
        )
        for name in "clip_grad_norm", "fuse_broadcast_MB":
            amount = getattr(self, name)
            self._require(name, _is(amount, numbers.Real) and amount > 0, "a positive number")
        self._require_among("schedule", SCHEDULES)
        self._require_among("recompute", ("none", "selective", "full"))
        self._require_among("precision", ("bf16", "fp16"))
        self._require_among("capture", ("auto", "required", "off"))
        self._require("memory_limit", bool(self.limit_bytes), "a number of bytes, such as '70GiB',")

        self._require("plan", isinstance(self.plan, Plan | str | os.PathLike), "a Plan, a path")
        self._require(
            "search", isinstance(self.search, Mapping | str), "{'name': 'mcmc'}, {'name': 'auto'}"
        )
        if isinstance(self.search, Mapping):
            object.__setattr__(self, "search", dict(self.search))
        _ = self.searching

    @property
    def searching(self) -> Searching:
        """`search` with its defaults."""
        given: Mapping[str, Any] = (
            {"name": self.search}
            if isinstance(self.search, str)
            else self.search or {"name": "auto"}
        )
        name = given.get("name")
        if not isinstance(name, str) or name not in _SEARCHES:
            raise StrategyError(
                f"There is no search {name!r}.\nThe searches are {', '.join(_SEARCHES)}."
            )
        for key, value in given.items():
            least = int(key == "max_search_times")
            if key not in _SEARCHES[name]:
                raise StrategyError(
                    f"The search {name!r} has no option {key!r}.\n"
                    f"Its options are {', '.join(_SEARCHES[name])}."
                )
            if key != "name" and not (_is(value, numbers.Integral) and value >= least):
                raise StrategyError(f"{key} is {value!r}.\nUse a whole number from {least}.")
        return Searching(name, **{key: int(value) for key, value in given.items() if key != "name"})

    def settled(self, ranks: int) -> Strategy:
        """With `plan` loaded, and with what that plan has decided as pins."""
        if self.plan is None:
            return self
        plan = self.plan if isinstance(self.plan, Plan) else Plan.load(self.plan)
        if plan.decisions is None:
            raise PlanError(
                "The plan is that of a model that runs eagerly, so it decides nothing.\n"
                "Leave it out."
            )
        if (planned := plan.dp * plan.tp * plan.pp) != ranks:
            raise PlanError(
                f"The plan was made for {planned} ranks (dp={plan.dp}, tp={plan.tp}, "
                f"pp={plan.pp}), but there {'is' if ranks == 1 else 'are'} {ranks}.\n"
                f"Run it on {planned}, or plan again for {ranks}."
            )
        pins: dict[str, Any] = plan.decisions.settings | {"precision": plan.precision}
        for name, value in pins.items():
            is_moot = name in ("schedule", "interleave") and plan.pp == 1
            if getattr(self, name) not in (None, value) and not is_moot:
                raise PlanError(
                    f"{name} is {getattr(self, name)!r}, but the plan was made for {value!r}.\n"
                    "Leave the pin out, or plan again with it."
                )
        if self.capture == "off":
            raise PlanError("A plan is for a captured model, but capture is 'off'.\nLeave one out.")
        return dataclasses.replace(self, **pins, plan=plan)

    def _require(self, name: str, valid: bool, expected: str) -> None:
        value = getattr(self, name)
        may_be_none = getattr(Strategy, name) is None
        if not valid and not (value is None and may_be_none):
            raise StrategyError(f"{name} is {value!r}.\nUse {expected}{' or None' * may_be_none}.")

    def _require_among(self, name: str, values: Collection[str]) -> None:
        *others, last = map(repr, values)
        value, joint = getattr(self, name), ", " if getattr(Strategy, name) is None else " or "
        self._require(name, _is(value, str) and value in values, ", ".join(others) + joint + last)

    @property
    def limit_bytes(self) -> int | None:
        """`memory_limit` as a number."""
        limit: Any = self.memory_limit
        limit = parse_bytes(limit) if isinstance(limit, str) else limit
        return int(limit) if _is(limit, numbers.Real) and 1 <= limit < math.inf else None

    def degrees(self, ranks: int) -> list[tuple[int, int, int]]:
        """The triples (dp, tp, pp) that use all the ranks and agree with the pins."""
        triples = [
            (ranks // (tp * pp), tp, pp) for pp in divisors(ranks) for tp in divisors(ranks // pp)
        ]
        pins = {name: pin for name in _DEGREES if (pin := getattr(self, name))}
        fitting = [
            triple
            for triple in triples
            if all(pins.get(name, at) == at for name, at in zip(_DEGREES, triple, strict=True))
        ]
        if not fitting:
            choices = "; ".join("dp={}, tp={}, pp={}".format(*triple) for triple in triples[:8])
            raise StrategyError(
                f"{', '.join(f'{name}={pin}' for name, pin in pins.items())} does not fit a job of "
                f"{ranks} {'rank' if ranks == 1 else 'ranks'}: dp times tp times pp must equal "
                f"that.\nUse, for one: {choices}. Or start the script with: meshwright run -n "
                f"{math.prod(pins.values())}."
            )
        # Sharding is along dp, so a pin of it asks for such an axis.
        return [triple for triple in fitting if triple[0] > 1 or not self.sharding] or fitting

    def needs_graph(self, ranks: int) -> str | None:
        """A pin that a model cannot honour if it runs eagerly."""
        _, tp, pp = self.degrees(ranks)[0]
        pins = {
            f"pp={pp}": pp > 1,
            f"tp={tp}": tp > 1,
            f"micro_batches={self.micro_batches}": (self.micro_batches or 1) > 1,
            f"recompute={self.recompute!r}": self.recompute not in (None, "none"),
            f"memory_limit={self.memory_limit!r}": self.memory_limit is not None,
            "the plan": self.plan is not None,
        }
        return next((text for text, holds in pins.items() if holds), None)


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
