"""How long the planner takes, capture included: `python benchmarks/planning.py [CASE ...]`."""

import argparse
import resource
import time

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import meshwright as mw
from meshwright.report.table import bytes_text, seconds_text, table


def tokens(samples, length):
    ids = torch.empty(samples, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def images(samples):
    labels = torch.empty(samples, dtype=torch.long)
    return {"pixel_values": torch.empty(samples, 3, 224, 224), "labels": labels}


def llama(layers, width, inner, heads, samples, length):
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=8,
        vocab_size=128256,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), tokens(samples, length)


def llama_8b(layers=32):
    return llama(layers, 4096, 14336, 32, 128, 4096)


def t5_11b():
    sizes = {"d_model": 1024, "d_ff": 65536, "d_kv": 128, "num_heads": 128, "num_layers": 24}
    config = hf.T5Config(**sizes, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config), tokens(256, 512)


def vit_large():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    config = hf.ViTConfig(**sizes, num_hidden_layers=24, num_labels=1000)
    return hf.ViTForImageClassification(config), images(4096)


class UNet(nn.Module):
    def __init__(self, widths=(128, 256, 512, 1024)):
        super().__init__()

        def block(inputs, outputs):
            layers = [
                nn.Conv2d(inputs, outputs, 3, padding=1),
                nn.GroupNorm(32, outputs),
                nn.SiLU(),
            ]
            return nn.Sequential(*layers, nn.Conv2d(outputs, outputs, 3, padding=1), nn.SiLU())

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        joined = [wide + narrow for wide, narrow in zip(widths[::-1], widths[-2::-1], strict=False)]
        self.up = nn.ModuleList(map(block, joined, widths[-2::-1]))
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, image, target):
        skips = []
        for block in self.down:
            image = block(functional.max_pool2d(image, 2) if skips else image)
            skips.append(image)
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            image = block(torch.cat([functional.interpolate(image, scale_factor=2), skip], 1))
        return functional.mse_loss(self.head(image), target)


class Recommender(nn.Module):
    def __init__(self, tables=26, rows=20_000_000, width=128):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(tables))
        self.dense = nn.Linear(13, width)
        hidden = [nn.Linear((tables + 1) * width, 1024), nn.ReLU(), nn.Linear(1024, 1024)]
        self.top = nn.Sequential(*hidden, nn.ReLU(), nn.Linear(1024, 1))

    def forward(self, numbers, ids, clicks):
        found = [lookup(ids[:, at]) for at, lookup in enumerate(self.tables)]
        scores = self.top(torch.cat([self.dense(numbers), *found], 1))
        return functional.binary_cross_entropy_with_logits(scores[:, 0], clicks)


def recommender(samples=65536):
    ids = torch.empty(samples, 26, dtype=torch.long)
    return Recommender(), (torch.empty(samples, 13), ids, torch.empty(samples))


def resnet_50():
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), images(4096)


PINNED = {"dp": 8, "tp": 8}
CASES = {  # the model, the nodes of 8 H100s, and the pins
    "llama-8b-pinned": (llama_8b, 8, PINNED),
    "llama-8b": (llama_8b, 8, {}),
    "llama-8b-mcmc": (llama_8b, 8, {"search": {"name": "mcmc"}}),
    "8-layers": (lambda: llama_8b(8), 8, {}),
    "80-layers": (lambda: llama_8b(80), 8, {}),
    "llama-405b": (lambda: llama(126, 16384, 53248, 128, 2048, 8192), 2048, {}),
    "t5-11b": (t5_11b, 8, {}),
    "vit-large": (vit_large, 8, {}),
    "resnet-50": (resnet_50, 8, {}),
    "u-net": (lambda: (UNet(), (torch.empty(512, 3, 256, 256),) * 2), 8, {}),
    "recommender": (recommender, 8, {}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(CASES))
    hf.logging.set_verbosity_error()
    rows = []
    for name in parser.parse_args().cases or CASES:
        build, nodes, pins = CASES[name]
        with torch.device("meta"):
            module, batch = build()
        optimizer = torch.optim.AdamW(module.parameters())
        cluster, strategy = (
            mw.Cluster.preset("h100-80gb", nodes),
            mw.Strategy(precision="bf16", **pins),
        )
        start = time.perf_counter(), time.process_time()
        plan = mw.plan(module.train(), batch, None, optimizer, cluster, strategy)
        spent = time.perf_counter() - start[0], time.process_time() - start[1]
        memory = bytes_text(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        times = map(seconds_text, (*spent, plan.step_seconds, plan.lower_bound))
        rows.append([name, cluster.ranks, memory, *times, plan.summary])
        print(*rows[-1], flush=True)
    columns = ["case", "GPUs", "memory so far", "wall", "processor", "step", "bound", "plan"]
    print(table(columns, rows))


if __name__ == "__main__":
    main()
