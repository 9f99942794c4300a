"""One training loop for every launcher. It resumes by itself, and has a plain twin."""

import itertools
import os
import signal
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw

STEPS = 12
IMPORT = (
    f"sys.path.insert(0, {str(Path(__file__).parents[2])!r})\nfrom tests.support import resuming\n"
)


def build():
    torch.manual_seed(0)
    rows = TensorDataset(torch.randn(31, 9).double(), torch.randn(31, 3).double())
    module = nn.Sequential(nn.Linear(9, 301), nn.Tanh(), nn.Linear(301, 301), nn.Linear(301, 3))
    optimizer = torch.optim.SGD(module.double().parameters(), lr=0.02, momentum=0.9)
    return module, DataLoader(rows, batch_size=7, shuffle=True), optimizer


def train(folder, before_step=lambda step: None, **pins):
    module, loader, optimizer = build()
    model, loader = mw.to_static(module, loader, nn.MSELoss(), optimizer, mw.Strategy(**pins))
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    done = mw.load(folder, state)["step"] if mw.has_checkpoint(folder) else 0
    if mw.rank() == 0:
        os.write(1, f"{mw.world_size()} ranks start after step {done}\n".encode())
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    with mw.catch_signals() as caught:
        for step in range(done + 1, STEPS + 1):
            before_step(step)
            model(next(batches))
            request = caught()
            if request or step % 4 == 0:
                mw.save(folder, state | {"step": step})
            if request == signal.SIGTERM:
                return


def is_first(path):
    """True for one caller, in all attempts of a job."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def assert_trained(folder, steps=STEPS):
    """The checkpoint holds what plain PyTorch gets in one process."""
    reference, loader, optimizer = build()
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for rows, labels in itertools.islice(batches, steps):
        nn.functional.mse_loss(reference(rows), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    found = build()[0]
    with warnings.catch_warnings(action="error"):
        assert mw.load(folder, {"model": found})["step"] == steps
    torch.testing.assert_close(found.state_dict(), reference.state_dict())
