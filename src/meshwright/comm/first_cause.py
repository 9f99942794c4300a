"""When a job fails, one rank prints its traceback, and the others exit in silence."""

from __future__ import annotations

import os
import sys
import time
from types import TracebackType

from meshwright.comm.transport import is_relayed
from meshwright.comm.watch import Watch, until

FOLLOWER_CODE = 75
_CLAIM_SECONDS = 0.2  # for the claims of ranks that failed at the same moment to arrive
_ORIGIN_SECONDS = 2
_LINGER_SECONDS = 5
_SUMMARY_LENGTH = 300


def report_once(watch: Watch, tells_launcher: bool) -> None:
    """If it `tells_launcher`, a rank that kept silent says so by its exit code."""
    earlier, pid = sys.excepthook, os.getpid()

    def report(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if os.getpid() != pid or hasattr(sys, "ps1"):
            earlier(kind, error, trace)
            return
        speaker = _choose_speaker(watch, error)
        if speaker == watch.rank:
            earlier(kind, error, trace)
            return
        host, own = watch.hosts[speaker], watch.hosts[watch.rank]
        if host != own and watch.hosts.index(own) == watch.rank:
            print(f"meshwright: rank {speaker} failed; see the output on {host}", file=sys.stderr)
        # The launcher kills all ranks as soon as one has exited.
        until(lambda: watch.wires.peers[speaker].has_hung_up, _LINGER_SECONDS)
        if tells_launcher:
            raise SystemExit(FOLLOWER_CODE)

    def end(error: BaseException) -> None:
        code = FOLLOWER_CODE
        try:
            sys.stdout.flush()
            report(type(error), error, None)
            code = 1
        finally:
            os._exit(code)

    sys.excepthook, watch.on_stranded = report, end


def _choose_speaker(watch: Watch, error: BaseException) -> int:
    """A rank claims to speak unless another has. Of several claims, the least wins."""
    watch.has_failed = True
    if is_relayed(
        error
    ):  # the rank on which it arose has the better traceback, unless it caught it
        until(lambda: watch.wires.said("failed"), _ORIGIN_SECONDS)
    wires, claims = watch.wires, {}
    summary = f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
    with wires.sending:  # so a peer's answer comes after its own claim, if it makes one
        if not wires.said("failed"):
            claims[watch.rank] = [is_relayed(error), summary[:_SUMMARY_LENGTH]]
            wires.tell("failed", claims[watch.rank])
    if claims:
        until(lambda: wires.have_said("noted", "failed", "exited"), _ORIGIN_SECONDS)
    else:
        time.sleep(_CLAIM_SECONDS)
    claims |= wires.said("failed")
    return min(claims, key=lambda rank: (claims[rank][0], rank))
