"""Messages between GPUs. Nothing here waits for the device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from meshwright.comm.link import NEVER, Wait

Messages = Sequence[tuple[int, Tensor]]  # each with its peer


class Nccl:
    """One group serves every mesh: batches of several could overtake each other, and deadlock.

    All ranks make it, at the same point, and after they have chosen their device.
    """

    def __init__(self, device: torch.device, backend: str = "nccl") -> None:
        self.device = device
        self._group = dist.new_group(backend=backend, timeout=NEVER)
        self._last: dict[int, Any] = {}
        # A subset of the ranks may exchange only once the whole group has made a call.
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)

    def start(self, sends: Messages, receives: Messages) -> Wait:
        """One batch, so that no send waits for a receive that is queued behind it.

        It runs on the group's own stream, after what the current stream holds now. The result makes
        the current stream wait for it, and keeps the buffers from the allocator until then.
        """
        batch = [
            dist.P2POp(call, buffer, peer, self._group)
            for call, messages in ((dist.irecv, receives), (dist.isend, sends))
            for peer, buffer in messages
        ]
        works = dist.batch_isend_irecv(batch)
        self._last |= {operation.peer: works[-1] for operation in batch}

        def wait() -> None:
            for work in works:
                work.wait()
            batch.clear()

        return wait

    def is_held_by(self, peer: int) -> bool:
        return peer in self._last and not self._last[peer].is_completed()
