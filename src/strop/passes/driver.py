"""The rewrite driver. It owns use counts, names and rewiring, and removes dead and repeated nodes."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from strop.graph import Graph, Node, StropError, Value
from strop.ops.builder import Builder
from strop.ops.elementwise import Reinterpret
from strop.ops.movement import Reshape, Transpose
from strop.passes.patterns import Kind, Match, Replacement, Rule, is_kind, kind_of

# A sweep rewrites its own replacements at once, so another finds only what falling use counts allow.
_MOST_SWEEPS = 8
# Far more than any graph needs. Should two rules ever undo each other, the sweep still ends, with a valid graph.
_MOST_REWRITES_PER_NODE = 1000
_LARGEST_COMPARED_CONSTANT = 64
_MOST_CREDITED_LAYERS = 128  # Keeps the merging of a very long chain linear.


class Rewriter(Builder):
    """Edits a graph in place. Rules get it as their `Builder`, and may ask it who reads a value."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._readers: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        self._results = set(graph.results)
        self._replaced_results: dict[Value, Value] = {}
        self._live: set[Node] = set()
        self._positions: dict[Node, int] = {}
        for node in graph.nodes:
            self._link(node)

    def readers(self, value: Value) -> list[Node]:
        return list(self._readers.get(value, ()))

    def is_result(self, value: Value) -> bool:
        return value in self._results

    def is_sole(self, value: Value) -> bool:
        """Whether just one node needs this value."""
        return len(self._readers.get(value, ())) == 1 and value not in self._results

    def position(self, node: Node | None) -> int:
        """Where a node that the sweep has passed stands in the running order; -1 for any other."""
        return -1 if node is None else self._positions.get(node, -1)

    def repeat(self, node: Node, *inputs: Value) -> Value:
        """The node's operator on other inputs, stored like its own result."""
        return self.apply(node.op, *inputs, out=None if node.op.moves_data else node.output.encoding)

    def run(self, *rules: Rule, sweeps: int = _MOST_SWEEPS) -> None:
        """Apply rules until none fits. Earlier ones are tried first."""
        index = _Index(rules)
        for _ in range(sweeps):
            if not self._sweep(index):
                break

    def _sweep(self, index: "_Index") -> bool:
        pending = self.graph.nodes[::-1]
        rewrites, most_rewrites = 0, _MOST_REWRITES_PER_NODE * len(pending)
        seen: dict[Hashable, Node] = {}
        self._positions = {}
        while pending:
            node = pending.pop()
            if node not in self._live:
                continue
            key = _identity(node)
            twin = seen.get(key)
            self.nodes, self.layers = [], node.layers
            found: Replacement = twin.outputs if twin is not None and twin in self._live else None
            if found is None and rewrites < most_rewrites:
                found = self._first_fit(node, index)
            if found is None:
                self._positions[node] = len(self._positions)
                seen[key] = node
            else:
                self._replace(node, found)
                pending += self.nodes[::-1]
                rewrites += 1
        self._store()
        return rewrites > 0

    def _first_fit(self, node: Node, index: "_Index") -> Replacement:
        for pattern, rule in index[kind_of(node)]:
            for captures in pattern.matches(node, {}, self.is_sole):
                try:
                    found = rule.replace(self, node, **captures)
                except StropError:  # It needs a size that only a call can tell, or a type that its operators refuse.
                    found = None
                if found is not None:
                    return found
                self.nodes = []
        return None

    def _replace(self, node: Node, found: Value | Sequence[Value]) -> None:
        # A one-element operand that the rule dropped may have added leading axes.
        pairs = [
            (old, new if new.rank == old.rank else self.reshape(new, old.shape))
            for old, new in zip(node.outputs, [found] if isinstance(found, Value) else found, strict=True)
        ]
        for added in self.nodes:
            self._link(added)
        for old, new in pairs:
            assert new.encoding == old.encoding, f"{node!r} gives {old.type}, but its replacement {new.type}"
            self._rewire(old, new)
        removed = self._release([node])
        # Readers wrap a layer in moves of its name, which must not spread that name to its neighbours.
        credited = [gone for gone in removed[::-1] if not isinstance(gone.op, Transpose | Reshape | Reinterpret)]
        layers = tuple(dict.fromkeys(name for gone in (*credited, node) for name in gone.layers))
        layers = layers[:_MOST_CREDITED_LAYERS]
        for added in self.nodes:
            if added.layers == node.layers:
                added.layers = layers
        self._release(list(self.nodes))

    def _link(self, node: Node) -> None:
        self._live.add(node)
        for value in node.inputs:
            self._readers[value][node] = None

    def _rewire(self, old: Value, new: Value) -> None:
        new.name = new.name or old.name
        for reader in self._readers.pop(old, ()):
            for _ in range(reader.inputs.count(old)):
                reader.inputs[reader.inputs.index(old)] = new
            self._readers[new][reader] = None
        if old in self._results:
            self._results.remove(old)
            self._results.add(new)
            self._replaced_results[old] = new

    def _release(self, suspects: list[Node | None]) -> list[Node]:
        """Remove these nodes if nothing needs them, and then their producers."""
        removed = []
        while suspects:
            node = suspects.pop()
            if node is None or node not in self._live or node.op.defines:
                continue
            if any(value in self._readers or value in self._results for value in node.outputs):
                continue
            self._live.remove(node)
            removed.append(node)
            for value in dict.fromkeys(node.inputs):
                del self._readers[value][node]
                if not self._readers[value]:
                    del self._readers[value]
                    suspects.append(value.producer)
            node.inputs = []  # Frees weights that were rewritten.
        return removed

    def _store(self) -> None:
        def current(value: Value) -> Value:
            while value in self._replaced_results:
                value = self._replaced_results[value]
            return value

        self.graph.nodes = [node for node in self._positions if node in self._live]
        self.graph.outputs = {name: current(value) for name, value in self.graph.outputs.items()}
        for state in self.graph.states:
            state.next = current(state.next)


class _Index(dict[Kind, list[tuple[Match, Rule]]]):
    """The rules that could fit a node, by its kind."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules

    def __missing__(self, kind: Kind) -> list[tuple[Match, Rule]]:
        self[kind] = [(one, rule) for rule in self.rules for one in rule.patterns if is_kind(kind, one.kinds)]
        return self[kind]


def _identity(node: Node) -> Hashable:
    """Something that is equal for nodes that must give equal results."""
    if not node.op.is_pure or node.op.defines:
        return node
    inputs = tuple(
        (value.type, value.constant.tobytes())
        if value.constant is not None and value.constant.size <= _LARGEST_COMPARED_CONSTANT
        else value
        for value in node.inputs
    )
    return node.op, inputs, tuple(value.encoding for value in node.outputs)
