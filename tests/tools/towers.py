"""Small networks with named layers, for the profiler's tests."""

import numpy as np

import strop

HOSTILE_NAMES = [
    "</script><script>window.hacked = 1</script>",
    '"><img src=x onerror="window.hacked = 1">',
    "<!-- <script> $data ${style} &amp",
    "__proto__",
    "\x1b[2J\u2028 層 🙂",
]


def dense(g, x, name, width=16):
    weights = np.random.default_rng(len(g.nodes)).normal(0, 0.1, (x.shape[-1], width)).astype(np.float32)
    with g.layer(name):
        return g.matmul(x, g.constant(weights))


def tower(names, rows=8):
    """A layer for each name, with a residual connection around every two."""
    g = strop.Builder()
    x = skip = g.input("x", (rows, 16))
    for index, name in enumerate(names):
        with g.layer(name):
            x = g.softmax(dense(g, x, name))
            if index % 2:
                x = skip = g.add(x, skip)
    return g.build(x)
