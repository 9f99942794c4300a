"""Embeddings, and reading or writing by index."""

from __future__ import annotations

import torch

from meshwright.rules import bodies
from meshwright.rules.call import Call, Local
from meshwright.rules.rule import Block, Dimension, Dimensions, Rule, numbered, rule, wrap


@rule("embedding")
def embedding(call: Call) -> Rule:
    table, indices = call["weight"], call["indices"]
    labels = numbered(indices.ndim)

    def local(block: Block) -> Local:
        if not block.is_split("v"):
            return call.local(padding_idx=-1)  # only the gradient depends on it
        return Local(bodies.embedding_shard, (table, indices, block.start("v"), table.shape[0]), {})

    inputs = {"weight": ["v", "e"], "indices": labels}
    return Rule(call, inputs, [[*labels, "e"]], reduced="v", ranges="v", local=local)


@rule("embedding_dense_backward")
def embedding_gradient(call: Call) -> Rule:
    gradient, indices = call["grad_output"], call["indices"]
    if call["scale_grad_by_freq"] or not indices.ndim:
        return Rule(call, {"grad_output": "e"}, ["e"])
    labels = numbered(indices.ndim)

    def local(block: Block) -> Local:
        where = block.start("v"), call["num_weights"], call["padding_idx"]
        return Local(bodies.embedding_gradient, (block.size("v"), gradient, indices, *where), {})

    inputs = {"grad_output": [*labels, "e"], "indices": labels}
    return Rule(call, inputs, ["v e"], reduced=labels, ranges="v", local=local)


@rule("index _unsafe_index index_put _unsafe_index_put _index_put_impl")
def advanced_index(call: Call) -> Rule | None:
    source, indices = call["self"], call.operands("indices")
    if not indices or any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return None
    indexed = [dim for dim, index in enumerate(call["indices"]) if index is not None]
    table = [None if dim in indexed else label for dim, label in enumerate(numbered(source.ndim))]
    writes, adds = call.get("values") is not None, call.get("accumulate")
    # Writes to one place must happen in order, unless they add up.
    picks = numbered(max(index.ndim for index in indices), "i")
    chosen: list[Dimension] = [None if writes and not adds else label for label in picks]
    rest: list[Dimension] = [label for label in table if label]
    at = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    picked = rest[:at] + chosen + rest[at:]
    inputs: dict[str, Dimensions] = {"self": table, "indices": chosen, "values": picked}
    if not writes:
        return Rule(call, inputs, [picked], linear=["self"])
    summed = picks if adds and source.dtype != torch.bool else []
    return Rule(call, inputs, [table], reduced=summed, addends="self", linear=["self values"])


@rule("index_select index_add index_copy index_fill")
def along_an_index(call: Call) -> Rule | None:
    if not call["self"].ndim or not call["index"].ndim:
        return None
    (dim,) = wrap(call["dim"], call["self"].ndim)
    labels = numbered(call["self"].ndim)
    pick = "i" if call.name in ("index_select", "index_add") else None
    table, picked = ([*labels[:dim], entry, *labels[dim + 1 :]] for entry in (None, pick))
    inputs = {"self": table, "index": [pick], "source": picked}
    if call.name == "index_select":
        return Rule(call, inputs, [picked], linear=["self"])
    return Rule(call, inputs, [table], reduced="i", addends="self")


@rule("gather scatter scatter_add scatter_reduce")
def by_element(call: Call) -> Rule | None:
    """Only dimensions of one size in all the tensors line up.

    Along `dim`, a rank reads or adds at the indices that it holds. Other writes need it whole.
    """
    ndim = call["self"].ndim
    tensors = [operand for operand in call.inputs if operand.ndim == ndim]
    if len(tensors) < len(call.inputs):
        return None
    dims = [
        label
        if at not in wrap(call["dim"], ndim) and len({t.shape[at] for t in tensors}) == 1
        else None
        for at, label in enumerate(numbered(ndim))
    ]
    table = call["self"]
    if call.name not in ("gather", "scatter_add") or not ndim or not table.dtype.is_floating_point:
        return Rule(call, [dims] * len(tensors), [dims])
    (dim,), reads = wrap(call["dim"], ndim), call.name == "gather"
    along = [*dims[:dim], "v", *dims[dim + 1 :]]

    def local(block: Block) -> Local:
        if not block.is_split("v"):
            return call.local()
        body = bodies.gather_shard if reads else bodies.scatter_add_shard
        return Local(body, (*call.inputs, dim, block.start("v"), table.shape[dim]), {})

    inputs = [along, *[dims] * (len(tensors) - 1)]
    return Rule(
        call, inputs, [dims if reads else along], reduced="v" * reads, ranges="v", local=local
    )
