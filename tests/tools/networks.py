"""Small float networks for the tools' tests."""

import numpy as np

import strop


def weights(rng, *shape):
    return (rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def classifier(batch=1, size=8, *, fault=None):
    """A network with a residual block, two branches and a head. `fault` names a layer whose weights are spoilt."""
    rng, g = np.random.default_rng(0), strop.Builder()

    def conv(name, x, channels, window, groups=1):
        w = weights(rng, channels, window, window, x.shape[-1] // groups)
        if name == fault:
            w[::2] *= -1
        with g.layer(name):
            return g.conv(x, g.constant(w), g.constant(weights(rng, channels) / 4), padding="same", groups=groups)

    x = g.relu(conv("stem", g.input("image", [batch, size, size, 3]), 16, 3))
    y = conv("project", g.clip(conv("depthwise", x, 16, 3, groups=16), 0, 6), 16, 1)
    with g.layer("residual"):
        x = g.pool("max", g.relu(g.add(x, y)), 2, strides=2)
    left, right = g.relu(conv("left", x, 8, 1)), g.elementwise("hard_swish", conv("right", x, 8, 3))
    with g.layer("join"):
        x = g.concat([left, right], -1)
    with g.layer("mean"):
        x = g.reduce("mean", g.relu(conv("mix", x, 16, 1)), (1, 2))
    with g.layer("head"):
        return g.build({"scores": g.matmul(x, g.constant(weights(rng, 10, 16).T.copy()), g.constant(weights(rng, 10)))})


def pictures(count, size=8, seed=1):
    rng = np.random.default_rng(seed)
    tints = rng.uniform(-0.5, 0.5, (count, 1, 1, 3))
    return (rng.uniform(-0.5, 0.5, (count, size, size, 3)) + tints).astype(np.float32)
