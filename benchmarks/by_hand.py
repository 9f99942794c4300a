"""Peers for which the user writes the layout: PyTorch's tensor parallelism, and JAX."""

import itertools
import os

import torch
import torch.distributed as dist
from contenders import plain
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.pytorch_utils import Conv1D

# Megatron's layout, by the last words of a linear layer's name.
COLUMNS = (
    *("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "c_attn", "c_fc", "fc1"),
    *("query", "key", "value", "intermediate.dense", "wi", "layers.0", "layers.4"),
)
ROWS = "o_proj", "down_proj", "c_proj", "fc2", "output.dense", "wo", "layers.2", "layers.6"


def as_linear(layer: Conv1D, order=slice(None)):
    linear = nn.Linear(*layer.weight.shape)
    linear.load_state_dict({"weight": layer.weight.t()[order], "bias": layer.bias[order]})
    return linear


def tensor_parallel(model, batches, precision=None):
    """None for a model that PyTorch's styles cannot split: convolutions and adapters."""
    ranks = dist.get_world_size()
    if any("lora" in name or "convolution" in name for name, _ in model.named_modules()):
        return None
    for name, layer in list(model.named_modules()):
        # GPT-2 needs Linear layers, and its fused QKV regrouped so that a rank gets all three.
        if name.endswith("c_attn"):
            order = torch.arange(layer.nf).view(3, ranks, -1).transpose(0, 1).flatten()
            model.set_submodule(name, as_linear(layer, order))
            model.get_submodule(name.rpartition(".")[0]).split_size //= ranks
        elif isinstance(layer, Conv1D):
            model.set_submodule(name, as_linear(layer))
    styles, sharing = {}, {}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and name.endswith(COLUMNS + ROWS):
            styles[name] = ColwiseParallel() if name.endswith(COLUMNS) else RowwiseParallel()
        elif isinstance(layer, nn.Embedding) and layer.num_embeddings > 1024:
            styles[name] = ColwiseParallel(output_layouts=Replicate())
            if hasattr(model, "lm_head"):
                styles[name] = RowwiseParallel(input_layouts=Replicate())
        elif name == "lm_head":
            styles[name] = ColwiseParallel(output_layouts=Replicate())
        if name in styles:
            sharing.setdefault(layer.weight, []).append(layer)
    parallelize_module(model, init_device_mesh("cpu", (ranks,)), styles)
    for first, *others in sharing.values():
        for other in others:
            other.weight = first.weight
    return plain(model, batches, precision)


def jax_llama(model, batches, precision=None):
    """A Llama with its weights, tensor parallel over a device for each core, in one process."""
    devices = len(os.sched_getaffinity(0))
    import jax

    jax.config.update("jax_num_cpu_devices", devices)
    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    config, mesh = model.config, Mesh(jax.devices(), ["tp"])

    def place(name, weight):
        is_rows = name.removesuffix(".weight").endswith(ROWS)
        axes = [None] if weight.ndim == 1 else [None, "tp"] if is_rows else ["tp", None]
        return jax.device_put(weight.detach().numpy(), NamedSharding(mesh, PartitionSpec(*axes)))

    weights = {name.removesuffix(".weight"): place(name, w) for name, w in model.named_parameters()}
    tokens = jnp.asarray(batches[0]["input_ids"].numpy())
    angles = model.model.rotary_emb(torch.zeros(1), torch.arange(tokens.shape[1])[None])
    cos, sin = (jnp.asarray(each.numpy())[:, :, None] for each in angles)

    def norm(x, gain):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + config.rms_norm_eps) * gain

    def rotate(x):
        low, high = jnp.split(x, 2, -1)
        return x * cos + jnp.concatenate([-high, low], -1) * sin

    def loss_of(weights):
        x = weights["model.embed_tokens"][tokens]
        for layer in range(config.num_hidden_layers):
            own = {n.split(".")[-1]: w for n, w in weights.items() if f".{layer}." in n}
            h = norm(x, own["input_layernorm"])
            heads = (*tokens.shape, config.num_attention_heads, -1)
            q, k, v = ((h @ own[f"{kind}_proj"].T).reshape(heads) for kind in "qkv")
            mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
            x = x + mixed.reshape(x.shape) @ own["o_proj"].T
            h = norm(x, own["post_attention_layernorm"])
            x = (
                x
                + (jax.nn.silu(h @ own["gate_proj"].T) * (h @ own["up_proj"].T))
                @ own["down_proj"].T
            )
        scores = jax.nn.log_softmax(norm(x, weights["model.norm"]) @ weights["lm_head"].T)
        return -jnp.take_along_axis(scores[:, :-1], tokens[:, 1:, None], -1).mean()

    def adamw(weights, means, squares, count):
        loss, gradients = jax.value_and_grad(loss_of)(weights)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, gradients)

        def update(w, m, s):
            return w * (1 - 1e-6) - 1e-4 * m / (1 - 0.9**count) / (
                jnp.sqrt(s / (1 - 0.999**count)) + 1e-8
            )

        return loss, (jax.tree.map(update, weights, means, squares), means, squares)

    compiled, counts = jax.jit(adamw, donate_argnums=(0, 1, 2)), itertools.count(1.0)
    state = [weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2))]

    def step():
        loss, state[:] = jax.block_until_ready(compiled(*state, next(counts)))
        return loss

    return step
