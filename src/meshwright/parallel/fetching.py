"""Gathering sharded parameters: a few at a time, ahead of their use, and not for long."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright import internals
from meshwright.comm.ledger import labels
from meshwright.comm.transfer import Batched, Change
from meshwright.errors import ModelError
from meshwright.parallel.gradients import Entry
from meshwright.parallel.team import Team
from meshwright.tensor.piece import Piece


class Want(NamedTuple):
    unit: int
    low_precision: torch.dtype | None = None
    stale: tuple[int, ...] = ()  # of whole copies, those to gather again


class Needs(NamedTuple):
    """What a rank's fetcher says in a round."""

    wanted: list[Want]
    writes: int
    reads: bool  # now, or since its last round


def require_same_writes(needs: Sequence[Needs]) -> None:
    if any(each.reads for each in needs) and len({each.writes for each in needs}) > 1:
        raise ModelError(
            "The ranks have made different numbers of writes to the sharded parameters.\n"
            "Write on all ranks alike. Inside join(), leave it to the optimizer."
        )


class Fetcher:
    """Neighbouring parameters form a unit of at most `unit_bytes`, which is gathered as one.

    With `wholes`, each rank keeps every parameter, and gathers it again after it was written to.
    Without, it holds the unit in use and the next one. Within a pass, a parameter that has one of
    the `windows` is read there, and not gathered.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        team: Team,
        unit_bytes: float,
        wholes: Sequence[Tensor],
        windows: Sequence[Tensor | None],
    ) -> None:
        self._entries, self._team, self._wholes = entries, team, wholes
        self._pieces: list[Piece] = [vars(entry.parameter)["piece"] for entry in entries]
        # Norms are often declared after the layers that they come before. Being tiny, they form
        # units of their own, which stay for a whole pass.
        tiny = [e.leaf.ndim < 2 and e.leaf.nbytes * 100 < unit_bytes for e in entries]
        self._units = _group(
            entries, [i for i, is_tiny in enumerate(tiny) if not is_tiny], unit_bytes
        )
        self._passing = range(len(self._units))
        self._units += _group(entries, [i for i, is_tiny in enumerate(tiny) if is_tiny], unit_bytes)
        self._places = {
            index: (unit, position)
            for unit, members in enumerate(self._units)
            for position, index in enumerate(members)
        }
        self.wanted: list[Want] = []
        self._held: dict[Want, Callable[[], list[Tensor]]] = {}
        self._seen = list(map(self._mark, range(len(entries))))
        self._gather = Batched()
        self._windows, self._has_read = windows, False
        self._met_at: list[tuple[int, int]] | None = None
        self._copies: list[tuple[int, Tensor]] = []

    def _mark(self, index: int) -> tuple[int, int]:
        """It changes with a write to the parameter, or to its `to_local()`."""
        piece = self._pieces[index]
        return piece.writes[0], internals.version(piece.local)

    def _is_stale(self, index: int) -> bool:
        return self._seen[index] != self._mark(index)

    def lend(
        self, index: int, low_precision: torch.dtype | None, direction: int, only_reads: bool
    ) -> Tensor:
        """A parameter, whole. `direction` is 1 in forward, -1 in backward and else 0.

        With `only_reads`, the borrower neither writes to it nor keeps it beyond the pass.
        """
        # A pass ends with a meeting. Outside one, a rank that is ahead might write meanwhile.
        if direction and (window := self._windows[index]) is not None:
            return self._read(index, window, _travelling(window, low_precision), only_reads)
        if self._wholes:
            if self._is_stale(index):
                self.refresh()
            return self._wholes[index]
        if self._is_stale(index):
            self.release()
        unit, position = self._places[index]
        needed = [Want(unit, low_precision)]
        if unit in self._passing:
            members = self._units[unit][:: direction or 1]
            # A layer may straddle two units, so the one before stays until this one is well begun.
            kept = unit, unit + direction, unit - direction * (index == members[0])
            self.release([w for w in self._held if w.unit in self._passing and w.unit not in kept])
            if direction and unit + direction in self._passing:
                needed.append(Want(unit + direction, low_precision))
        self._ask([want for want in needed if want not in self._held])
        return self._held[needed[0]]()[position]

    def _read(self, index: int, window: Tensor, dtype: torch.dtype, only_reads: bool) -> Tensor:
        self._has_read = True
        if self._met_at is None or self._met_at[index] != self._mark(index):
            self._team.round()  # after it, the others have made their writes too
            self._has_read, self._met_at = True, list(map(self._mark, range(len(self._pieces))))
        if only_reads:
            return window.to(dtype)
        copy = window.to(dtype, copy=True).data
        # It shares the copy's count of writes, and not its memory.
        self._copies.append((index, counter := copy.detach()))
        counter.data = copy.new_empty(0)
        return copy

    def news(self) -> Needs:
        reads, self._has_read = self._has_read or bool(self.wanted), False
        return Needs(self.wanted, sum(piece.writes[0] for piece in self._pieces), reads)

    def begin_forward(self) -> None:
        self._met_at = None  # not every write to a shard can be seen
        self.refresh()

    def refresh(self) -> None:
        """Bring the whole copies up to date, if there are any."""
        self._ask(self._stale_units(self._is_stale))

    def refresh_together(self) -> None:
        """The same, where all ranks are known to call it, and to have made the same writes."""
        written = self._stale_units(lambda index: self._seen[index][0] != self._mark(index)[0])
        self.serve(written, "update")

    def _stale_units(self, is_stale: Callable[[int], bool]) -> list[Want]:
        stale = (tuple(filter(is_stale, members)) for members in self._units if self._wholes)
        return [Want(unit, None, indices) for unit, indices in enumerate(stale) if indices]

    def release(self, wants: Iterable[Want] | None = None) -> None:
        lent: list[tuple[int, Tensor]] = []
        if wants is None:
            wants, lent, self._copies = list(self._held), self._copies, []
        for want in wants:  # a gather that is under way must end first
            lent += zip(self._units[want.unit], self._held.pop(want)(), strict=True)
        for index, value in lent:
            if internals.version(value):
                raise ModelError(
                    f"A write to a view of {self._entries[index].name} reached a gathered copy "
                    "alone.\nWrite to the parameter itself, as in weight[0] = 0, on all ranks."
                )

    def _ask(self, wants: list[Want]) -> None:
        if wants:
            self.wanted = wants
            try:
                self._team.round()
            finally:
                self.wanted = []

    def serve(self, wanted: Iterable[Want], phase: str) -> None:
        """Take part in the gathers that any rank asked for."""
        for want in dict.fromkeys(wanted):
            members = self._units[want.unit]
            indices = want.stale or members
            changes = [_change(self._pieces[index], want.low_precision) for index in indices]
            names = labels([self._entries[index].name for index in indices], phase)
            finish = self._gather.start(changes, names)
            if any(map(self._is_stale, members)):
                self.release([held for held in self._held if held.unit == want.unit])
            if self._wholes:
                for index, value in zip(indices, finish(), strict=True):
                    self._wholes[index].data.copy_(value)
            elif want in self.wanted:
                self._held[want] = functools.cache(functools.partial(_unwritten, finish))
            else:
                finish()
            for index in indices:
                self._seen[index] = self._mark(index)


def _unwritten(finish: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`.data` counts versions from zero, so any later write shows."""
    return [value.data for value in finish()]


def _group(entries: Sequence[Entry], indices: Sequence[int], limit: float) -> list[list[int]]:
    units: list[list[int]] = []
    filled = 0
    for index in indices:
        size = entries[index].leaf.nbytes
        if not units or filled + size > limit:
            units.append([])
            filled = 0
        units[-1].append(index)
        filled += size
    return units


def _change(piece: Piece, low_precision: torch.dtype | None) -> Change:
    local, layout = piece.local, piece.spec.layout
    return local.to(_travelling(local, low_precision)), layout, layout.replicated()


def _travelling(tensor: Tensor, low_precision: torch.dtype | None) -> torch.dtype:
    """Autocast would lower a matrix anyway. Vectors, such as a norm's gains, stay precise."""
    is_lowered = tensor.ndim > 1 and tensor.dtype == torch.float32
    return low_precision if low_precision and is_lowered else tensor.dtype
