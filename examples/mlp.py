"""Fit a small network to a known function: `meshwright run -n 2 examples/mlp.py`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw

torch.manual_seed(0)  # every rank must make the same data
inputs = torch.randn(8192, 16)
targets = inputs[:, :4].sin().sum(dim=1, keepdim=True)
loader = DataLoader(TensorDataset(inputs, targets), batch_size=512, shuffle=True)

module = nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 1))
optimizer = torch.optim.AdamW(module.parameters(), lr=1e-2)

model, loader = mw.to_static(module, loader, nn.MSELoss(), optimizer)
if mw.rank() == 0:
    print(model.plan, end="\n\n")

for epoch in range(10):
    for x, y in loader:
        loss = model(x, y)  # forward, backward and update, on every rank
    if mw.rank() == 0:
        print(f"epoch {epoch}: loss {loss:.4f}")

prediction = model.predict()(inputs[:3])
if mw.rank() == 0:
    print(f"predicted {prediction.flatten()}\nexpected  {targets[:3].flatten()}")
