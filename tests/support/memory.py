"""A rank's peak tensor memory, as PyTorch's allocator reports it."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

import meshwright as mw


def own_bytes(tensors):
    pieces = (t.to_local() if isinstance(t, mw.DistTensor) else t for t in tensors)
    return sum(piece.nbytes for piece in pieces)


def peak_of_a_step(model, step):
    """Of the fullest rank: the model's state before the step, and all that the step allocates."""
    states = [value for state in model.optimizer.state.values() for value in state.values()]
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    with torch.no_grad():
        held = own_bytes([*model.parameters(), *model.module.buffers(), *states, *gradients])
    del gradients
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(mw.all_reduce(torch.tensor(held + max(itertools.accumulate(changes))), "max"))
