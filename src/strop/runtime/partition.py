"""Cutting a graph into runs of nodes that share a backend, with few borders between them."""

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence

from strop.graph import Node
from strop.graph.dims import symbols_of


def _prerequisites(nodes: Sequence[Node]) -> list[set[int]]:
    """For each node, the positions of those that compute its inputs or define its symbols."""
    position = {node: index for index, node in enumerate(nodes)}
    definers: dict[str, int] = {}
    needs = []
    for index, node in enumerate(nodes):
        needed = {position[value.producer] for value in node.inputs if value.producer in position}
        if definers:
            needed |= {definers[name] for name in node.symbols() if name in definers}
        needs.append(needed)
        for name in symbols_of(node.op.defines):
            definers.setdefault(name, index)
    return needs


def _greedy_runs(owners: Sequence[int], needs: Sequence[set[int]], first: int) -> list[list[int]]:
    """Stay with one owner while it has a node that is ready, then change to the owner of the earliest one."""
    followers = defaultdict(list)
    ready: defaultdict[int, list[int]] = defaultdict(list)
    for index, needed in enumerate(needs):
        for earlier in needed:
            followers[earlier].append(index)
        if not needed:
            ready[owners[index]].append(index)
    waiting = [len(needed) for needed in needs]
    runs, owner = [], first
    while True:
        run = []
        while ready[owner]:
            run.append(heapq.heappop(ready[owner]))
            for follower in followers[run[-1]]:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready[owners[follower]], follower)
        runs.append(run)
        if not (heads := [queue[0] for queue in ready.values() if queue]):
            return runs
        owner = owners[min(heads)]


def partition(owner_of: Mapping[Node, int]) -> list[list[Node]]:
    """The nodes as runs with one owner each, in an order in which they can run."""
    nodes, owners = list(owner_of), list(owner_of.values())
    needs = _prerequisites(nodes)
    starters = dict.fromkeys(owner for owner, needed in zip(owners, needs, strict=True) if not needed)
    fewest = min((_greedy_runs(owners, needs, first) for first in starters), key=len, default=[])
    runs: list[list[Node]] = []
    for run in fewest:
        for at, index in enumerate(run):
            if at == 0 or runs[-1][-1].op.defines:  # A new symbol ends a run, so that conditions on it are checked.
                runs.append([])
            runs[-1].append(nodes[index])
    return runs
