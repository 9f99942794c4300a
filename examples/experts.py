"""A mixture of experts in which each rank's samples pick their own experts.

Run it with `meshwright run -n 3 examples/experts.py`. An expert may be used by one rank, by all or
by none, and the loop needs no flag for that.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw


class Mixture(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, 1)) for _ in range(count)
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weights, picks = self.router(inputs).softmax(-1).max(-1)
        outputs = inputs.new_zeros(len(inputs), 1)
        for pick in picks.unique().tolist():
            outputs[picks == pick] = self.experts[pick](inputs[picks == pick])
        return outputs * weights[:, None]


torch.manual_seed(0)  # every rank must make the same data
inputs = torch.randn(1009, 8)
targets = inputs[:, :1].sign() * inputs[:, 1:2]
loader = mw.shard_dataloader(DataLoader(TensorDataset(inputs, targets), 24, shuffle=True))

model = mw.DataParallel(Mixture(width=8, count=8))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for epoch in range(5):
    total = count = 0
    with model.join():  # the last batch has one sample, for one rank
        for x, y in loader:
            optimizer.zero_grad()
            errors = (model(x.to(mw.device())) - y.to(mw.device())).square().sum()
            mw.global_mean(errors, len(x)).backward()
            optimizer.step()
            total, count = total + errors.item(), count + len(x)
    loss = mw.global_mean(total, count)
    if mw.rank() == 0:
        print(f"epoch {epoch}: loss {loss:.4f}")
