"""How eager ranks that take different branches still make the same collective calls.

A rank never calls a collective just because its own code needs one. It says what it needs in a
round, in which every rank speaks, and all then do what follows from the whole round. A rank that
waits at a meeting point keeps taking part in rounds, and so serves those that are not there yet.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from meshwright import internals
from meshwright.comm import faults, job
from meshwright.errors import MismatchError
from meshwright.layout.mesh import ProcessMesh

END_OF_BACKWARD = "ending a backward pass"
DONE = "done"

ADVICE = (
    "If ranks may run different numbers of steps or forwards, put the loop inside "
    "`with model.join():`. To skip a step, skip it on all ranks."
)


class Word(NamedTuple):
    """What one rank says in a round."""

    point: str | None  # where it waits; None if it is still working
    offer: Any  # for the others at that point
    news: dict[int, Any]  # from each member


class Member(Protocol):
    """A model that takes part in rounds."""

    def abandon(self) -> None: ...
    def news(self, point: str | None) -> Any: ...
    def serve(self, words: Sequence[Word], news: Sequence[Any], point: str | None) -> None:
        """Act on a round. `point` is where all ranks that are not done are, if they all wait."""


class Team:
    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = list(ranks)
        self.is_joining = False
        self.in_backward = False
        self._backward_number: int | None = None
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def add(self, member: Member) -> None:
        self._members[next(self._numbers)] = member

    def round(self, point: str | None = None, offer: Any = None) -> list[Word]:
        members = dict(self._members.items())  # by its keys, one might be collected meanwhile
        word = Word(
            point, offer, {number: member.news(point) for number, member in members.items()}
        )
        try:
            words = job.current().transport.gather_objects(word, "a step of a model", self.ranks)
        except MismatchError as error:
            raise MismatchError(f"{error}\n{ADVICE}") from None
        points = {word.point for word in words}
        reached = None
        if None not in points:
            reached, *others = sorted(points - {DONE} or points, key=str)
            if others:
                own = faults.located(str(point), threading.get_ident())
                places = job.current().transport.gather_objects(own, "say where", self.ranks)
                where = faults.listing(dict(zip(self.ranks, places, strict=True)))
                raise MismatchError(f"The ranks are out of step:\n{where}\n{ADVICE}")
        for number, member in members.items():
            # A model that some rank has already dropped takes no part.
            if all(number in word.news for word in words):
                member.serve(words, [word.news[number] for word in words], reached)
        return words

    def meet(self, point: str, offer: Any = None) -> list[Word]:
        """Serve the others until they are all here, or done."""
        expected = {point} if point == DONE else {point, DONE}
        while True:
            words = self.round(point, offer)
            if all(word.point in expected for word in words):
                return words

    def enter_backward(self) -> None:
        """Meet the others when the backward pass that is running ends."""
        self.in_backward, number = True, internals.backward_number()
        if number != self._backward_number:
            self._backward_number = number
            internals.after_backward(self._leave_backward)

    def _leave_backward(self) -> None:
        try:
            if self.in_backward:
                self.meet(END_OF_BACKWARD)
        finally:
            self.in_backward = False

    def enter_forward(self) -> None:
        """A backward pass that raised never ended. What it had averaged must not reach the next."""
        if self.in_backward and internals.backward_number() is None:
            self.in_backward = False
            for member in self._members.values():
                member.abandon()

    @contextlib.contextmanager
    def join(self) -> Iterator[None]:
        if self.is_joining:
            yield
            return
        self.is_joining = True
        try:
            yield
            self.meet(DONE)
        finally:
            self.is_joining = False


_teams: dict[tuple[int, ...], Team] = {}


def team_of(mesh: ProcessMesh) -> Team:
    if mesh.ranks not in _teams:
        _teams[mesh.ranks] = Team(mesh.ranks)
    return _teams[mesh.ranks]
