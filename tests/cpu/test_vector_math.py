"""Elementwise primitives: stated error bounds, special values, and agreement with NumPy in every dtype."""

import itertools

import numpy as np
import pytest

from strop.backends.cpu import lower
from strop.backends.cpu.emit.doubles import DOUBLES
from strop.backends.cpu.emit.transcendental import APPROXIMATIONS
from strop.backends.cpu.targets import choose_target
from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder
from strop.ops.functions import FUNCTIONS
from strop.ops.numpy_math import NUMPY
from tests.cpu.harness import compute, every_target

TARGETS = list(every_target(("avx2", "neon", "generic")))
FLOATS = np.finfo(np.float32)
SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    1.5,
    2,
    -2,
    2.5,
    3,
    -3,
    88.7,
    89.4,
    1e10,
    -1e30,
    FLOATS.max,
    np.inf,
    -np.inf,
    np.nan,
]
PARAMETERS = {"clip": (1, 5), "leaky_relu": (0.1,), "elu": (1.5,), "hard_sigmoid": (0.2, 0.5)}


def _samples(rng, count):
    """Normal numbers of every size, and more near 0, near 1, and where the exponential is finite."""
    anywhere = rng.integers(1 << 23, 255 << 23, count).astype(np.uint32).view(np.float32)
    near_one = 1 + rng.standard_normal(count) * 10 ** rng.uniform(-7, -1, count)
    parts = [anywhere, rng.uniform(0, 1, count), rng.uniform(0, 12, count), rng.uniform(0, 90, count), near_one]
    return rng.permutation(np.concatenate(parts) * rng.choice([-1, 1], 5 * count)).astype(np.float32)


def _graph(functions, arrays):
    g = Builder()
    inputs = [g.input(f"x{at}", array.shape, array.dtype) for at, array in enumerate(arrays)]
    calls = ((name, inputs[: FUNCTIONS[name].arity], PARAMETERS.get(name, ())) for name in functions)
    return g.build({name: g.elementwise(name, *operands, parameters=rest) for name, operands, rest in calls})


@pytest.mark.parametrize("target", TARGETS)
def test_approximations_keep_their_stated_bounds(target):
    rng, names = np.random.default_rng(0), {name.replace("fmod", "remainder"): name for name in APPROXIMATIONS}
    pairs = np.array(list(itertools.product(SPECIAL, repeat=2)), np.float32).T
    arrays = [np.concatenate([special, _samples(rng, 20_000)]) for special in pairs]
    for function, actual in zip(names, compute(_graph(names, arrays), arrays, target), strict=True):
        with np.errstate(all="ignore"):
            exact = FUNCTIONS[function].formula(
                NUMPY, *(x.astype(np.float64) for x in arrays[: FUNCTIONS[function].arity])
            )
            rounded = exact.astype(np.float32)
            errors = np.abs(actual - exact) / 2.0 ** (np.frexp(exact)[1] - 24)
            is_right = (actual == rounded) | (np.isnan(actual) & np.isnan(exact)) | (np.abs(actual - exact) < 2e-38)
        worst = np.argmax(errors := np.where(is_right, 0, np.nan_to_num(errors, nan=np.inf)))
        assert errors[worst] <= APPROXIMATIONS[names[function]].ulps, (function, [x[worst] for x in arrays])


@pytest.mark.parametrize("target", TARGETS)
def test_float64_functions_keep_their_stated_bound(target):
    rng = np.random.default_rng(0)
    wide = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-307, 308, 20_000)
    x = np.concatenate([SPECIAL, [709.7, 709.8, -707], _samples(rng, 4000) / 3.0, rng.uniform(-750, 750, 9000), wide])
    for name, actual in zip(DOUBLES, compute(_graph(DOUBLES, [x]), [x], target), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual, getattr(np, name)(x), rtol=4 * 2.0**-52, atol=4e-308, err_msg=name)


@pytest.mark.parametrize("target", TARGETS)
def test_saturating_functions_reach_their_limits_exactly(target):
    arrays = [np.array([-np.inf, -1e30, -20, 0, 20, 1e30, np.inf], np.float32)]
    for result in compute(_graph(("tanh", "erf"), arrays), arrays, target):
        assert result.tolist() == [-1, -1, -1, 0, 1, 1, 1]


@pytest.mark.parametrize("target", TARGETS)
def test_gelu_keeps_its_stated_bound(target):
    x = np.concatenate([np.float32(SPECIAL[:-3]), _samples(np.random.default_rng(0), 20_000)])
    (actual,) = compute(_graph(["gelu"], [x]), [x], target)
    exact = NUMPY.gelu(x.astype(np.float64))
    assert np.all(np.abs(actual - exact) <= np.maximum(1.5e-6 * np.abs(x), 2e-38))
    np.testing.assert_allclose(actual, exact, rtol=1e-4, atol=1e-8)


def _edges(dtype):
    if dtype.kind == "f":
        # Dividing by the largest float gives subnormal numbers, which kernels flush and NumPy does not.
        return np.array([number for number in SPECIAL if number != FLOATS.max], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([n for n in (0, 1, -1, 2, -2, 7, -7, 8, 33, 64, limits.min, limits.max) if n >= limits.min], dtype)


@pytest.mark.parametrize(
    "target", TARGETS[:1] + [pytest.param(*t.values, id=t.id, marks=[*t.marks, pytest.mark.slow]) for t in TARGETS[1:]]
)
@pytest.mark.parametrize(
    "dtype", list(map(np.dtype, ["float32", "float64", "int8", "uint8", "int32", "int64", "uint64", "bool"])), ids=str
)
def test_every_function_agrees_at_the_edges_of_its_dtype(dtype, target):
    arrays = [np.array(side, dtype) for side in zip(*itertools.product(_edges(dtype), repeat=2), strict=True)]
    domains = {"f": ("real", "number", "any"), "b": ("bits", "any")}.get(dtype.kind, ("number", "bits", "any"))
    names = [name for name, function in FUNCTIONS.items() if function.domain in domains and function.arity < 3]
    names = [name for name in names if not lower.declines(_graph([name], arrays).nodes[0], target)]
    assert (
        dtype.kind == "b"
        or dtype == np.float64
        or len(names) == sum(f.domain in domains and f.arity < 3 for f in FUNCTIONS.values())
    )
    graph = _graph(names, arrays)
    for name, actual, expected in zip(
        names, compute(graph, arrays, target), evaluate_graph(graph, arrays), strict=True
    ):
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=name)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", list(map(np.dtype, ["float32", "float64", "int64", "uint8", "bool"])), ids=str)
def test_casts_saturate(source, target):
    g, x = Builder(), _edges(source)
    value = g.input("x", x.shape, source)
    kinds = ("int8", "uint8", "int16", "int32", "uint32", "int64", "uint64", "bool", "float32", "float64")
    graph = g.build([g.cast(value, kind) for kind in kinds if kind != source])
    for actual, expected in zip(compute(graph, [x], target), evaluate_graph(graph, [x]), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_rarer_float64_functions_are_left_to_another_backend():
    (node,) = _graph(["erf"], [np.zeros(3)]).nodes
    assert lower.declines(node, choose_target(None)) == "there is no kernel for erf of float64"
