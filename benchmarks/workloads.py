"""The models and batches that the benchmarks train."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf
from torch import nn

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """Steps take the batches in turn. `precision` is that of `Strategy`, or of autocast."""

    model: Callable[[], nn.Module]
    batches: Callable[[], list[Batch]]
    precision: str | None = None

    def build(self) -> tuple[nn.Module, list[Batch]]:
        hf.logging.set_verbosity_error()
        torch.manual_seed(0)
        return self.model().train(), self.batches()


def text(samples: int, length: int, vocabulary: int) -> Callable[[], list[Batch]]:
    def batches() -> list[Batch]:
        tokens = torch.randint(vocabulary, (samples, length))
        return [{"input_ids": tokens, "labels": tokens}]

    return batches


def padded(samples: int, lengths: list[int], vocabulary: int) -> Callable[[], list[Batch]]:
    def batch(length: int) -> Batch:
        mask = torch.arange(length) < torch.randint(length // 2, length + 1, (samples, 1))
        tokens = torch.randint(1, vocabulary, (samples, length)) * mask
        labels = torch.randint(2, (samples,))
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}

    return lambda: list(map(batch, lengths))


def images(samples: int, side: int) -> Callable[[], list[Batch]]:
    def batches() -> list[Batch]:
        pixels, labels = torch.randn(samples, 3, side, side), torch.randint(100, (samples,))
        return [{"pixel_values": pixels, "labels": labels}]

    return batches


def llama_model(
    width: int, inner: int, heads: int, vocabulary: int, layers: int = 4, **more
) -> Callable[[], nn.Module]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config = hf.LlamaConfig(
        **sizes, **more, num_attention_heads=heads, vocab_size=vocabulary, use_cache=False
    )
    return lambda: hf.LlamaForCausalLM(config)


def llama(
    width: int,
    inner: int,
    heads: int,
    vocabulary: int,
    samples: int,
    length: int,
    precision: str | None = None,
) -> Workload:
    model = llama_model(width, inner, heads, vocabulary)
    return Workload(model, text(samples, length, vocabulary), precision)


def lora(samples: int, length: int) -> Workload:
    def model() -> nn.Module:
        import peft

        base = llama_model(768, 2048, 12, 16384, layers=6, num_key_value_heads=4)()
        adapters = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
        return peft.inject_adapter_in_model(adapters, base)

    return Workload(model, text(samples, length, 16384))


def gpt2(samples: int, length: int, dropout: float = 0.0, **sizes: int) -> Workload:
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    config = hf.GPT2Config(**{"n_layer": 6} | sizes, **rates, **tokens, use_cache=False)
    return Workload(lambda: hf.GPT2LMHeadModel(config), text(samples, length, config.vocab_size))


def bert(
    width: int, layers: int, samples: int, lengths: list[int], precision: str | None = None
) -> Workload:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    config = hf.BertConfig(**sizes, num_attention_heads=width // 64)
    batches = padded(samples, lengths, config.vocab_size)
    return Workload(lambda: hf.BertForSequenceClassification(config), batches, precision)


def t5(samples: int, source: int, target: int) -> Workload:
    config = hf.T5Config(num_layers=3, decoder_start_token_id=0, use_cache=False)

    def batches() -> list[Batch]:
        tokens = (torch.randint(config.vocab_size, (samples, n)) for n in (source, target))
        return [dict(zip(("input_ids", "labels"), tokens, strict=True))]

    return Workload(lambda: hf.T5ForConditionalGeneration(config), batches)


def vit(samples: int, side: int) -> Workload:
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    config = hf.ViTConfig(**sizes, num_attention_heads=6, image_size=side, num_labels=100)
    return Workload(lambda: hf.ViTForImageClassification(config), images(samples, side))


def resnet18(samples: int, side: int) -> Workload:
    shape = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = hf.ResNetConfig(**shape, num_labels=100)
    return Workload(lambda: hf.ResNetForImageClassification(config), images(samples, side))


def layers(*widths: int) -> nn.Sequential:
    parts = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*parts[:-1])


class Perceptron(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = layers(*[width] * 5)

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.layers(inputs), labels)


def perceptron(width: int, samples: int) -> Workload:
    return Workload(
        lambda: Perceptron(width),
        lambda: [{"inputs": torch.randn(samples, width), "labels": torch.randn(samples, width)}],
    )


class Recommender(nn.Module):
    """A table for each categorical feature, and the products of all pairs of features."""

    def __init__(self, tables: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(tables))
        self.bottom = layers(13, 256, width)
        self.top = layers((tables + 1) ** 2 + width, 512, 256, 1)

    def forward(
        self, dense: torch.Tensor, categories: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        numbers = self.bottom(dense)
        found = [table(categories[:, at]) for at, table in enumerate(self.tables)]
        features = torch.stack([numbers, *found], 1)
        pairs = (features @ features.transpose(1, 2)).flatten(1) / features.shape[-1]
        scores = self.top(torch.cat([numbers, pairs], 1)).squeeze(1)
        return nn.functional.binary_cross_entropy_with_logits(scores, labels)


def recommender(tables: int, rows: int, samples: int) -> Workload:
    def batches() -> list[Batch]:
        categories, labels = torch.randint(rows, (samples, tables)), torch.rand(samples).round()
        return [{"dense": torch.randn(samples, 13), "categories": categories, "labels": labels}]

    return Workload(lambda: Recommender(tables, rows, 32), batches)


# What `step.py` runs.
STEPS = {
    "llama-5m": llama(256, 704, 4, 4096, samples=8, length=128),
    "llama-68m": llama(1024, 2816, 16, 8192, samples=2, length=64),
    "gpt2-82m": gpt2(samples=2, length=128),
    "gpt2-dropout": gpt2(4, 96, 0.1, n_embd=256, n_head=4, n_layer=4, vocab_size=16384),
    "bert-base-4": bert(768, layers=4, samples=4, lengths=[64]),
    "bert-lengths": bert(256, layers=4, samples=16, lengths=[37, 64, 52]),
    "t5": t5(samples=4, source=64, target=24),
    "vit": vit(samples=8, side=128),
    "resnet-18": resnet18(samples=16, side=64),
    "mlp-2048": perceptron(width=2048, samples=64),
    "recommender": recommender(tables=12, rows=100_000, samples=2048),
    "lora": lora(samples=4, length=64),
    "llama-bf16": llama(192, 512, 4, 2048, samples=4, length=32, precision="bf16"),
    "bert-bf16": bert(256, layers=2, samples=4, lengths=[32], precision="bf16"),
}
WORKLOADS = STEPS | {
    "narrow-mlp": perceptron(width=128, samples=16384),
    "wide-mlp": perceptron(width=3072, samples=8),
}
