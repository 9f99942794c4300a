"""Matrix products, attention and convolution."""

from __future__ import annotations

import math

from meshwright.internals import GROUPED_PRODUCT
from meshwright.rules import bodies
from meshwright.rules.call import Call
from meshwright.rules.rule import Dimension, Dimensions, Rule, rule


@rule("mm bmm addmm baddbmm")
def matrix_product(call: Call) -> Rule:
    left, right = {"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}.get(
        call.name, ("self", "mat2")
    )
    bias = "" if left == "self" else "self"
    return Rule(
        call,
        {bias: "b m n", left: "b m k", right: "b k n"},
        ["b m n"],
        reduced="k",
        addends=bias,
        linear=[f"{bias} {left}", f"{bias} {right}"],
        flops=2 * call.output.numel * call[left].shape[-1],
    )


@rule(GROUPED_PRODUCT)
def grouped_product(call: Call) -> Rule | None:
    """The product of a mixture of experts. What `offs` cuts into groups stays whole."""
    notation = {
        (2, 3): ("_ k", "_ k n", "_ n"),
        (2, 2): ("m _", "_ n", "_ m n"),
        (3, 2): ("_ m k", "k _", "m _"),
        (3, 3): ("b m k", "b k n", "b m n"),
    }
    left, right = call["self"], call["mat2"]
    *inputs, output = notation[left.ndim, right.ndim]
    if call["bias"] is not None:
        return None
    groups = max(call.output.shape[0], 1)
    return Rule(
        call,
        dict(zip(("self", "mat2"), inputs, strict=True)),
        [output],
        reduced="k",
        local=lambda _: call.local().through(bodies.aligned_rows),
        flops=2 * call.output.numel * left.shape[-1] // (groups if "k" not in inputs[0] else 1),
    )


@rule("mv dot vdot")
def vector_product(call: Call) -> Rule:
    return Rule(call, ["m k", "k"], ["m"], reduced="k", flops=2 * call["self"].numel)


@rule("addmv")
def added_vector_product(call: Call) -> Rule:
    flops = 2 * call["mat"].numel
    return Rule(call, ["m", "m k", "k"], ["m"], reduced="k", addends="self", flops=flops)


@rule("_scaled_dot_product_flash_attention_for_cpu")
@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention(call: Call) -> Rule:
    """Heads are split in whole groups, so that each query head stays with its key-value head."""
    query, key = call["query"], call["key"]
    backward = call.get("grad_out") is not None
    # A causal kernel counts its rows from zero, so it needs them all.
    rows: list[Dimension] = ["b", ("h", query.shape[1] // key.shape[1])]
    rows.append(None if call["is_causal"] else "s")
    queries, keys = [*rows, None], ["b", "h", None, None]
    inputs = dict.fromkeys(["query", "attn_mask", "out", "grad_out"], queries)
    gradients: list[Dimensions] = [queries, keys, keys, queries]  # the last is a trained mask's
    return Rule(
        call,
        {**inputs, "key": keys, "value": keys, "logsumexp": rows},
        gradients[: len(call.outputs)] if backward else [queries, rows],
        reduced="s" if backward else "",
        local=lambda _: call.local().through(bodies.dense_rows),
        flops=(10 if backward else 4) * query.numel * key.shape[2],
    )


@rule("convolution convolution_backward")
def convolution(call: Call) -> Rule:
    weight, groups, transposed = call["weight"], call["groups"], call["transposed"]
    space = [None] * (weight.ndim - 2)
    # With groups, a rank takes whole groups; without, any input or output channels.
    channels: list[Dimension] = ["i", "o"]
    kernel: list[Dimension] = ["i", "o"] if transposed else ["o", "i"]
    if groups > 1:
        per_group = [weight.shape[1], weight.shape[0] // groups]
        channels = [("g", size) for size in (per_group[::-1] if transposed else per_group)]
        kernel = [("g", weight.shape[0] // groups), None]
    image, result = (["n", channel, *space] for channel in channels)
    inputs = {"input": image, "weight": kernel + space, "bias": channels[1:], "grad_output": result}
    forward = call.name == "convolution"
    larger = call["input"] if transposed else call.get("grad_output") or call.output
    products = 1 if forward else sum(call["output_mask"][:2])
    return Rule(
        call,
        inputs,
        [result] if forward else [image, kernel + space],
        reduced="i" if forward else "noi",
        addends="bias",
        sizes={"g": groups},
        local=lambda block: call.local(groups=block.size("g")),
        flops=2 * products * larger.numel * math.prod(weight.shape[1:]),
    )
