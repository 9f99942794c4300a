"""The job that soak.py runs: dropout, a shuffled loader with a worker, and background saves."""

import itertools
import json
import os
import sys

import psutil
import torch
import xxhash
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw

SAVE_EVERY, MEASURE_EVERY = 10, 500

folder, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
rows = TensorDataset(torch.randn(1001, 64), torch.randint(7, (1001,)))
loader = DataLoader(rows, batch_size=25, shuffle=True, num_workers=1)
layers = nn.Linear(64, 257), nn.GELU(), nn.Dropout(0.1), nn.Linear(257, 257), nn.Linear(257, 7)
module = nn.Sequential(*layers)
optimizer = torch.optim.AdamW(module.parameters())
model, loader = mw.to_static(module, loader, nn.CrossEntropyLoss(), optimizer)


def tell(**news):
    if mw.rank() == 0:
        os.write(1, f"{json.dumps(news)}\n".encode())


state = {"model": model, "optimizer": optimizer, "loader": loader}
done = mw.load(folder, state)["step"] if mw.has_checkpoint(folder) else 0
tell(resumed=done)
batches = itertools.chain.from_iterable(itertools.repeat(loader))
for step in range(done + 1, steps + 1):
    model(next(batches))
    tell(step=step)
    measures = step % MEASURE_EVERY == 0
    if step % SAVE_EVERY == 0:
        mw.save(folder, state | {"step": step}, wait=measures)
    if measures:
        own = psutil.Process()
        usage = torch.tensor([own.memory_info().rss, own.num_fds(), own.num_threads()])
        tell(after=step, usage=mw.all_reduce(usage, "max").tolist())

weights = [mw.unshard_dtensor(parameter).detach().flatten() for parameter in module.parameters()]
tell(weights=xxhash.xxh3_64_hexdigest(torch.cat(weights).numpy()))
