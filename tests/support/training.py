"""Training a model twice: by `to_static`, and by plain PyTorch in one process."""

import copy
import itertools
from collections.abc import Mapping

import torch
from torch import nn

import meshwright as mw


def momentum(module):
    return torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)


def mlp(*widths):
    torch.manual_seed(0)
    widths = widths or (5, 7, 3)
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def pairs(sizes=(7, 7, 7), inputs=5, outputs=3):
    generator = torch.Generator().manual_seed(1)
    return [
        tuple(torch.randn(n, width, generator=generator) for width in (inputs, outputs))
        for n in sizes
    ]


def plain_loss(module, batch, loss=None):
    if loss is not None:
        return loss(module(*batch[:-1]), batch[-1])
    output = module(**batch) if isinstance(batch, Mapping) else module(*batch)
    return getattr(output, "loss", output)


def assert_close(actual, expected, name=""):
    """Relative to the tensor's largest value, since single elements may be near zero."""
    actual = mw.unshard_dtensor(actual.detach())
    scale = float(expected.detach().abs().max()) if expected.is_floating_point() else 0
    message = lambda text: f"{name}: {text}"  # noqa: E731
    torch.testing.assert_close(
        actual, expected.detach(), rtol=1e-4, atol=1e-5 * scale + 1e-8, msg=message
    )


def assert_same_state(module, reference):
    state, expected = module.state_dict(), reference.state_dict()
    assert state.keys() == expected.keys()
    for name, value in state.items():
        assert_close(value, expected[name], name)


class Twins:
    """A `DistModel` and its reference. Every step checks the loss."""

    def __init__(self, module, loss=None, optimizer=momentum, loader=None, reference=None, **pins):
        self.module, self.reference = module, reference or copy.deepcopy(module)
        self.loss, self.clip = loss, pins.get("clip_grad_norm")
        weights = pins.pop("weights", None)
        self.optimizer, self.reference_optimizer = optimizer(module), optimizer(self.reference)
        self.model, self.loader = mw.to_static(
            module, loader, loss, self.optimizer, mw.Strategy(**pins), weights=weights
        )

    def both(self, change):
        change(self.module)
        change(self.reference)

    def step(self, batch, plain_batch=None):
        loss = self.model(batch)
        expected = plain_loss(self.reference, plain_batch or batch, self.loss)
        expected.backward()
        if self.clip:
            norm = nn.utils.clip_grad_norm_(self.reference.parameters(), self.clip)
            assert_close(self.model.grad_norm, norm, "gradient norm")
        self.reference_optimizer.step()
        self.reference_optimizer.zero_grad()
        assert type(loss) is torch.Tensor
        assert_close(loss, expected, "loss")

    def train(self, batches):
        for batch in batches:
            self.step(batch)
        assert_same_state(self.module, self.reference)
        assert all(parameter.grad is None for parameter in self.module.parameters())
        return self.model
