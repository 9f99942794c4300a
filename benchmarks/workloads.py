"""The models and batches that the benchmarks train."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], dict[str, torch.Tensor]]

    def build(self) -> tuple[nn.Module, dict[str, torch.Tensor]]:
        hf.logging.set_verbosity_error()
        torch.manual_seed(0)
        return self.model().train(), self.batch()


def text(samples: int, length: int, vocabulary: int) -> Callable[[], dict[str, torch.Tensor]]:
    def batch() -> dict[str, torch.Tensor]:
        tokens = torch.randint(vocabulary, (samples, length))
        return {"input_ids": tokens, "labels": tokens}

    return batch


def llama(
    width: int, inner: int, heads: int, vocabulary: int, samples: int, length: int
) -> Workload:
    config = hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=4,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        use_cache=False,
    )
    return Workload(lambda: hf.LlamaForCausalLM(config), text(samples, length, vocabulary))


def gpt2(samples: int, length: int) -> Workload:
    config = hf.GPT2Config(
        n_layer=6, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False
    )
    return Workload(lambda: hf.GPT2LMHeadModel(config), text(samples, length, config.vocab_size))


class Perceptron(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(inputs), labels)


def perceptron(width: int, samples: int) -> Workload:
    return Workload(
        lambda: Perceptron(width),
        lambda: {"inputs": torch.randn(samples, width), "labels": torch.randn(samples, width)},
    )


WORKLOADS = {
    "llama-5m": llama(256, 704, 4, 4096, samples=8, length=128),
    "llama-68m": llama(1024, 2816, 16, 8192, samples=2, length=64),
    "gpt2-82m": gpt2(samples=2, length=128),
    "narrow-mlp": perceptron(width=128, samples=16384),
    "wide-mlp": perceptron(width=3072, samples=8),
}
