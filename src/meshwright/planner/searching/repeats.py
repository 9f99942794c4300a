"""Finding repeated blocks, so that the search decides for all of them at once."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Hashable

from meshwright.graph.graph import Graph, Node, Value

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Repeats:
    """Numbered modules that hold several matrices are blocks: `layers.3` becomes `layers.*`.

    A numbered module with one matrix is not, since neighbours there do best with unlike splits.
    """

    def __init__(self, graph: Graph) -> None:
        self._matrices = collections.Counter(
            value.name[: match.end()]
            for value in graph.state
            if len(value.shape) > 1
            for match in _INDEX.finditer(value.name)
        )
        self.pattern = functools.cache(self._pattern)
        self.block = functools.cache(self._block)
        seen: collections.Counter[Hashable] = collections.Counter()
        self._nodes: dict[Node, Hashable] = {}
        for node in graph.nodes:
            place = node.scope, node.backward, node.rule
            seen[place] += 1
            self._nodes[node] = self.pattern(node.scope), node.backward, node.rule, seen[place]

    def _pattern(self, name: str) -> str:
        return _INDEX.sub(lambda at: "*" if self._matrices[name[: at.end()]] > 1 else at[0], name)

    def _block(self, scope: str) -> str | None:
        """The innermost block that a module lies in."""
        prefixes = [scope[: match.end()] for match in _INDEX.finditer(scope)]
        return next((prefix for prefix in prefixes[::-1] if self._matrices[prefix] > 1), None)

    def of_node(self, node: Node) -> Hashable:
        """Equal for nodes that play the same part in their blocks."""
        return self._nodes[node]

    def of_input(self, value: Value) -> Hashable:
        pattern = self.pattern(value.name)
        return (pattern, value.shape, value.dtype) if "*" in pattern else value
