"""What a rank is waiting in, and the words for each way in which that can go wrong."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch.distributed as dist

from meshwright import internals
from meshwright.errors import CommunicationError, MismatchError
from meshwright.source_lines import blame

_SAME_CALLS = "Every rank must make the same calls, in the same order."
_MOST_LINES = 8
_PAIRWISE = ("send", "recv")


class Foreign(NamedTuple):
    """A collective of `torch.distributed` that the user's own code is in."""

    call: str
    group: str
    number: int


class Fault(NamedTuple):
    """Why nothing more can be exchanged."""

    text: str
    is_mismatch: bool = False

    def error(self) -> CommunicationError:
        return (MismatchError if self.is_mismatch else CommunicationError)(self.text)


def located(call: bytes | str, thread: int) -> str:
    """A call, with the line of the user's code from which a thread made it."""
    text = call if isinstance(call, str) else call.decode(errors="replace")
    frame = sys._current_frames().get(thread)
    stack = traceback.extract_stack(frame) if frame else []
    return blame(text, [entry for entry in stack if entry.filename != "<meshwright program>"])


def foreign_collective(thread: int) -> Foreign | None:
    frame = sys._current_frames().get(thread)
    if frame is None or frame.f_globals is not vars(dist.distributed_c10d):
        return None
    name, variables = frame.f_code.co_name, frame.f_locals
    group = variables.get("group") or dist.group.WORLD
    if "work" not in variables or name in _PAIRWISE or not isinstance(group, dist.ProcessGroup):
        return None
    number = internals.collective_counts().get(group.group_name, 0)
    return Foreign(located(f"torch.distributed.{name}", thread), group.group_name, number)


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = numbers = sorted(ranks)
    if len(numbers) > _MOST_LINES:
        return f"Rank {numbers[0]} and {len(others)} more"
    return f"Ranks {', '.join(map(str, others))} and {last}" if others else f"Rank {last}"


def listing(calls: Mapping[int, str]) -> str:
    groups: dict[str | int, list[int]] = {}
    for rank, call in sorted(calls.items()):
        groups.setdefault(call if len(calls) > _MOST_LINES else rank, []).append(rank)
    lines = [f"  {name_ranks(ranks).lower()}: {calls[ranks[0]]}" for ranks in groups.values()]
    return "\n".join(lines)


def different_calls(calls: Mapping[int, str]) -> str:
    advice = f"If one rank makes a collective call, all ranks must call it. {_SAME_CALLS}"
    return f"The ranks made different calls:\n{listing(calls)}\n{advice}"


def deadlock(calls: Mapping[int, str]) -> Fault:
    text = f"The ranks wait for each other in different calls:\n{listing(calls)}\n{_SAME_CALLS}"
    return Fault(text, is_mismatch=True)


class Loss(NamedTuple):
    """Why some ranks will never answer."""

    what: str
    advice: str
    is_mismatch: bool = False

    def told(self, rank: int, call: str | None) -> Fault:
        waiting = f"\nRank {rank} was waiting in: {call}" if call else ""
        return Fault(f"{self.what}.{waiting}\n{self.advice}", self.is_mismatch)


def exited(who: str) -> Loss:
    return Loss(f"{who} exited", "That call is collective: all ranks must call it.", True)


def died(who: str) -> Loss:
    return Loss(f"{who} died", "It was killed, perhaps for lack of memory, or it crashed.")


def failed(who: str, summary: str) -> Loss:
    return Loss(f"{who} failed with {summary.rstrip('.')}", "Its traceback is in its own output.")


def frozen(who: str, seconds: float) -> Loss:
    return Loss(
        f"{who} froze: a signal stopped the process {seconds:g} seconds ago",
        "To pause a job, stop all of its processes.",
    )


def silent(who: str, seconds: float) -> Loss:
    return Loss(
        f"{who} sent no heartbeat for {seconds:g} seconds",
        "The host is frozen or down, or it is cut off from this one.",
    )


def late(who: str, seconds: float) -> Loss:
    return Loss(
        f"{who} did not answer within the timeout of {seconds:g} seconds",
        "Give mw.init a longer timeout, or none.",
    )


def unreachable(who: str, detail: str) -> Loss:
    return Loss(f"{who} cannot be reached: {detail}", "Check the network between the hosts.")
