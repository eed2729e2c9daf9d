"""Races each kernel family alone against ONNX Runtime, on small, large and odd shapes.

Run as `python -m benchmarks.kernels [PATTERN...]`. Times are the best of many calls, taken in turns.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from benchmarks.engines import ENGINES, Call, Options, outputs_of
from benchmarks.zoo import matches

Shape = tuple[int, ...]
_RNG = np.random.default_rng(0)
_TURNS = 5


@dataclass(frozen=True)
class Case:
    """`body` is ONNX text that computes `y` from the inputs and constants. A shape stands for normal float32 values."""

    family: str
    body: str
    inputs: Mapping[str, Shape | np.ndarray]
    constants: Mapping[str, Shape | np.ndarray] = field(default_factory=dict)
    opset: int = 23

    @property
    def name(self) -> str:
        first = next(iter(self.inputs.values()))
        return f"{self.family} {'x'.join(map(str, getattr(first, 'shape', first)))}"

    def save(self, path: Path) -> dict[str, np.ndarray]:
        """Write the model, and give inputs for it."""
        head = f'<ir_version: 10, opset_import: ["": {self.opset}]>'
        model = onnx.parser.parse_model(f"{head} kernel () => (y) {{ {self.body} }}")
        feeds = _arrays(self.inputs)
        for name, array in feeds.items():
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in _arrays(self.constants).items()
        )
        onnx.save(model, path)
        return feeds


def _arrays(given: Mapping[str, Shape | np.ndarray]) -> dict[str, np.ndarray]:
    return {name: _RNG.standard_normal(x, np.float32) if isinstance(x, tuple) else x for name, x in given.items()}


def _floats(*numbers: float) -> np.ndarray:
    return np.array(numbers, np.float32)


def _pointwise() -> Iterator[Case]:
    for shape in ((8, 128), (1024, 1024), (3001, 3), (257, 131)):
        yield Case("add", "y = Add(x, z)", {"x": shape, "z": shape})
        yield Case("scale by column", "y = Mul(x, z)", {"x": shape, "z": shape[1:]})
        yield Case("scale by row", "y = Mul(x, z)", {"x": shape, "z": (shape[0], 1)})
        for function in ("Exp", "Tanh", "Sigmoid", "Gelu", "Sin"):
            yield Case(function.lower(), f"y = {function}(x)", {"x": shape})
        scale = {"scale": np.array(0.02, np.float32), "zero": np.array(3, np.int8)}
        yield Case("quantize", "y = QuantizeLinear(x, scale, zero)", {"x": shape}, scale)


def _moves() -> Iterator[Case]:
    for shape in ((1, 16, 8, 8), (1, 64, 128, 128), (1, 3, 225, 223), (2, 37, 29, 31)):
        yield Case("transpose to last", "y = Transpose<perm=[0,2,3,1]>(x)", {"x": shape})
        yield Case("transpose from last", "y = Transpose<perm=[0,3,1,2]>(x)", {"x": (shape[0], *shape[2:], shape[1])})
        yield Case("transpose bytes", "y = Transpose<perm=[0,2,3,1]>(x)", {"x": _RNG.integers(0, 255, shape, np.uint8)})
        yield Case("concat", "y = Concat<axis=3>(x, z)", {"x": shape, "z": shape})
        yield Case("pad", "y = Pad(x, pads)", {"x": shape}, {"pads": np.array([0, 0, 1, 1] * 2)})
        cuts = {name: np.array([n, n]) for name, n in (("starts", 1), ("ends", 9999), ("steps", 2))}
        yield Case("slice", "y = Slice(x, starts, ends, axes, steps)", {"x": shape}, {**cuts, "axes": np.array([2, 3])})
        for mode in ("nearest", "linear"):
            body = f'y = Resize<mode="{mode}">(x, "", scales)'
            yield Case(f"resize {mode}", body, {"x": shape}, {"scales": _floats(1, 1, 2, 2)})
    for shape, count in (((100, 16), 8), ((30000, 384), 512), ((1001, 3), 5000)):
        yield Case("gather", "y = Gather(x, at)", {"x": shape, "at": _RNG.integers(0, shape[0], count)})


def _rows() -> Iterator[Case]:
    for shape in ((1, 1000), (1024, 1024), (4420, 2), (1917, 21), (257, 131)):
        x = {"x": shape}
        for axis, along in ((1, "rows"), (0, "columns"))[: 1 + (shape[0] > 1)]:
            yield Case(f"softmax {along}", f"y = Softmax<axis={axis}>(x)", x)
            yield Case(f"argmax {along}", f"y = ArgMax<axis={axis}>(x)", x)
            for function in ("Mean", "Max"):
                yield Case(
                    f"{function.lower()} {along}", f"y = Reduce{function}(x, axes)", x, {"axes": np.array([axis])}
                )
        yield Case("layer norm", "y = LayerNormalization(x, w, b)", x, {"w": shape[1:], "b": shape[1:]})
        yield Case("cumsum", "y = CumSum(x, axis)", x, {"axis": np.array(1)})
        yield Case("top k", "y, at = TopK(x, k)", x, {"k": np.array([min(shape[1], 10)])})


def _between_convolutions() -> Iterator[Case]:
    """Layers as they lie in a network: here between cheap ones, so that each engine keeps its own layout."""
    for shape in ((1, 32, 8, 8), (1, 128, 64, 64), (2, 96, 29, 31)):
        channels = shape[1]
        shuffle = "a = Reshape(x, split) b = Transpose<perm=[0,2,1,3,4]>(a) z = Reshape(b, whole)"
        groups = "a = Reshape(x, groups) b = InstanceNormalization(a, ones, zeros) c = Reshape(b, whole)"
        layers = {
            "instance norm": "z = InstanceNormalization(x, w, w)",
            "group norm": "z = GroupNormalization<num_groups=32>(x, w, w)",
            "exported group norm": f"{groups} d = Mul(c, gains) z = Add(d, gains)",
            "l2 norm": "z = LpNormalization<axis=1>(x)",
            "response norm": "z = LRN<size=5>(x)",
            "channel softmax": "z = Softmax<axis=1>(x)",
            "channel shuffle": shuffle,
            "pixel shuffle": 'z = DepthToSpace<blocksize=2, mode="CRD">(x)',
            "gated unit": "a, b = Split<axis=1, num_outputs=2>(x) c = Sigmoid(b) z = Mul(a, c)",
            "upsample": 'z = Resize<mode="linear">(x, "", scales)',
        }
        constants = {
            "w": (channels,),
            "gains": (channels, 1, 1),
            "scales": _floats(1, 1, 2, 2),
            "whole": np.array(shape),
        }
        constants |= {"split": np.array([shape[0], 2, -1, *shape[2:]]), "groups": np.array([shape[0], 32, -1])}
        constants |= {"ones": np.ones(32, np.float32), "zeros": np.zeros(32, np.float32)}
        pool = "MaxPool<kernel_shape=[2,2], strides=[2,2]>"
        for family, body in layers.items():
            source = {"image": (shape[0], 1, *shape[2:])}
            yield Case(
                f"{family} {channels} of",
                f"x = Conv(image, first) {body} y = {pool}(z)",
                source,
                {**constants, "first": (channels, 1, 1, 1)},
            )


def _sequences() -> Iterator[Case]:
    for shape in ((1, 4, 16, 32), (1, 12, 512, 64), (2, 3, 77, 40)):
        yield Case("attention", "y = Attention(q, k, v)", dict.fromkeys("qkv", shape))
    yield Case("attention", "y = Attention(q, k, v)", {"q": (1, 8, 1, 64), **dict.fromkeys("kv", (1, 8, 500, 64))})
    for duration, batch, units in ((1, 1, 128), (100, 1, 256), (50, 16, 128), (28, 3, 21)):
        for cell, gates in (("LSTM", 4), ("GRU", 3)):
            weights = {name: _RNG.standard_normal((1, gates * units, units), np.float32) / units for name in "wr"}
            body = f"y = {cell}<hidden_size={units}>(x, w, r)"
            yield Case(cell.lower(), body, {"x": (duration, batch, units)}, weights)
    for duration, units in ((4, 16), (500, 256), (77, 41)):
        step = "step (h, row) => (next, kept) { a = MatMul(h, w) b = Add(a, row) next = Tanh(b) kept = Identity(next) }"
        body = f"last, y = Scan<num_scan_inputs=1, body={step}>(first, x)"
        weights = {"w": _RNG.standard_normal((units, units), np.float32) / units}
        yield Case("scan", body, {"x": (duration, 1, units), "first": (1, units)}, weights)
    for shape in ((1, 256, 1), (96, 512, 1), (11, 400, 1)):
        yield Case("fft", "y = DFT<onesided=1>(x)", {"x": shape})
    for count in (100, 5000):
        limits = {"most": np.array([100]), "overlap": _floats(0.5), "least": _floats(0)}
        inputs = {"boxes": (1, count, 4), "scores": (1, 3, count)}
        yield Case("suppression", "y = NonMaxSuppression(boxes, scores, most, overlap, least)", inputs, limits)


def _products() -> Iterator[Case]:
    for rows, depth, columns in ((1, 256, 256), (512, 512, 512), (37, 131, 67)):
        yield Case("matmul", "y = MatMul(x, w)", {"x": (rows, depth)}, {"w": (depth, columns)})
    for shape in ((1, 16, 8, 8), (1, 64, 56, 56), (2, 37, 29, 31)):
        x, channels = {"x": shape}, shape[1]
        yield Case("conv", "y = Conv<pads=[1,1,1,1]>(x, w)", x, {"w": (channels, channels, 3, 3)})
        yield Case("depthwise", f"y = Conv<pads=[1,1,1,1], group={channels}>(x, w)", x, {"w": (channels, 1, 3, 3)})
        yield Case("max pool", "y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(x)", x)


def _selections() -> Iterator[Case]:
    """Results whose size depends on data, and sorting."""
    for shape in ((8, 128), (1024, 1024), (3001, 3)):
        for share, kind in ((0.01, "sparse"), (0.5, "dense")):
            mask = _RNG.random(shape) < share
            yield Case(f"nonzero {kind}", "y = NonZero(x)", {"x": mask})
            yield Case(f"compress {kind}", "y = Compress(x, keep)", {"x": shape, "keep": mask.ravel()})
    for count in (100, 100_000, 3001):
        numbers = _RNG.integers(0, count // 3, count)
        yield Case("unique", "y, firsts, numbers, counts = Unique(x)", {"x": numbers})
        yield Case("sort", "y, at = TopK(x, k)", {"x": (count,)}, {"k": np.array([count])})
        yield Case("sort int64", "y, at = TopK(x, k)", {"x": numbers}, {"k": np.array([count])})
        yield Case("top tenth", "y, at = TopK(x, k)", {"x": (count,)}, {"k": np.array([count // 10])})
    for shape in ((64, 8), (1024, 1024), (131, 257)):
        yield Case("top k columns", "y, at = TopK<axis=0>(x, k)", {"x": shape}, {"k": np.array([5])})
        yield Case("top 1", "y, at = TopK(x, k)", {"x": shape}, {"k": np.array([1])})
    limits = {"most": np.array([100]), "overlap": _floats(0.5), "least": _floats(0.25)}
    for classes, count in ((1, 100), (80, 8400), (3, 1917)):
        corners = _RNG.random((1, count, 2), np.float32) * 600
        boxes = np.concatenate([corners, corners + 20 + _RNG.random((1, count, 2), np.float32) * 100], 2)
        inputs = {"scores": _RNG.random((1, classes, count), np.float32) ** (4 * classes) / 2, "boxes": boxes}
        body = """found = NonMaxSuppression(boxes, scores, most, overlap, least)
            at = Gather<axis=1>(found, last) y = Gather<axis=1>(boxes, at)"""
        yield Case("detections", body, inputs, {**limits, "last": np.array(2)})


def _indexed() -> Iterator[Case]:
    for shape in ((8, 128), (1024, 1024), (3001, 3)):
        x, (rows, columns) = {"x": shape}, shape
        yield Case("gather columns", "y = Gather<axis=1>(x, at)", {**x, "at": _RNG.integers(0, columns, columns)})
        for axis, along in ((1, "rows"), (0, "columns")):
            at = _RNG.permuted(np.indices(shape)[axis], axis=axis)
            yield Case(f"gather in {along}", f"y = GatherElements<axis={axis}>(x, at)", {**x, "at": at})
            for reduction in ("none", "add"):
                body = f'y = ScatterElements<axis={axis}, reduction="{reduction}">(x, at, z)'
                yield Case(f"scatter {reduction} in {along}", body, {**x, "at": at, "z": shape})
        points = np.stack(np.unravel_index(_RNG.permutation(rows * columns)[: rows * columns // 4], shape), 1)
        for at, kind, part in ((points, "points", ()), (_RNG.permutation(rows)[: rows // 2, None], "rows", (columns,))):
            yield Case(f"gather {kind} by ND", "y = GatherND(x, at)", {**x, "at": at})
            yield Case(f"scatter {kind} by ND", "y = ScatterND(x, at, z)", {**x, "at": at, "z": (len(at), *part)})
        yield Case("cumsum columns", "y = CumSum(x, axis)", x, {"axis": np.array(0)})
        yield Case("cumsum int64", "y = CumSum(x, axis)", {"x": _RNG.integers(0, 2, shape)}, {"axis": np.array(1)})
        hot = {"depth": np.array(columns), "values": _floats(0, 1)}
        yield Case(f"one hot {columns} of", "y = OneHot(x, depth, values)", {"x": _RNG.integers(0, columns, rows)}, hot)
        lengths = {"lengths": _RNG.integers(1, rows, columns)}
        yield Case("reverse sequence", "y = ReverseSequence(x, lengths)", {"x": (*shape, 4), **lengths})
        yield Case("triangle", "y = Trilu(x)", x)


def _other_maps() -> Iterator[Case]:
    for shape in ((8, 128), (1024, 1024), (3001, 3)):
        x, whole = {"x": shape}, _RNG.integers(1, 1000, shape)
        yield Case("where", "y = Where(mask, x, z)", {"mask": _RNG.random(shape) < 0.5, **x, "z": shape})
        for name, code in (("float16", 10), ("int64", 7), ("bool", 9), ("float64", 11)):
            yield Case(f"cast to {name}", f"y = Cast<to={code}>(x)", x)
        yield Case("cast from int64", "y = Cast<to=1>(x)", {"x": whole})
        yield Case("cast from uint8", "y = Cast<to=1>(x)", {"x": whole.astype(np.uint8)})
        for function in ("Div", "Mod", "Mul", "Equal"):
            yield Case(f"{function.lower()} int64", f"y = {function}(x, z)", {"x": whole * 77, "z": whole[::-1].copy()})
        positive = {"x": whole.astype(np.float32) / 100}
        yield Case("pow", "y = Pow(x, z)", {**positive, "z": shape})
        for function in ("Log", "Sqrt", "Erf", "Softplus", "Mish", "Round", "Elu", "Atan"):
            yield Case(function.lower(), f"y = {function}(x)", positive)
        yield Case("exp float64", "y = Exp(x)", {"x": whole / 100})
        yield Case("tile", "y = Tile(x, times)", x, {"times": np.array([2, 3])})
        yield Case("expand", "y = Expand(x, shape)", {"x": (shape[0], 1, shape[1])}, {"shape": np.array([1, 4, 1])})
        yield Case("expand last", "y = Expand(x, shape)", {"x": (*shape, 1)}, {"shape": np.array([2])})
        yield Case("pad reflect", 'y = Pad<mode="reflect">(x, pads)', x, {"pads": np.array([2] * 4)})
        cuts = {name: np.array([n]) for name, n in (("starts", -1), ("ends", -9999), ("axes", 1), ("steps", -1))}
        yield Case("flip", "y = Slice(x, starts, ends, axes, steps)", x, cuts)
        for function in ("Sum", "Prod", "L2", "LogSumExp"):
            yield Case(f"{function.lower()} of all", f"y = Reduce{function}(x)", x)
        yield Case("log softmax", "y = LogSoftmax(x)", x)
        yield Case("hardmax", "y = Hardmax(x)", x)
        yield Case("dynamic quantize", "y, scale, zero = DynamicQuantizeLinear(x)", x)


def _sampled() -> Iterator[Case]:
    for shape, regions in (((1, 16, 8, 8), 2), ((1, 256, 50, 68), 100), ((2, 3, 225, 223), 11)):
        x, (batch, _, height, width) = {"x": shape}, shape
        grid = _RNG.uniform(-1, 1, (batch, height, width, 2)).astype(np.float32)
        for mode in ("nearest", "linear", "cubic"):
            yield Case(f"grid sample {mode}", f'y = GridSample<mode="{mode}">(x, grid)', {**x, "grid": grid})
        corners = np.sort(_RNG.random((regions, 2, 2), np.float32) * _floats(width, height), 1).reshape(-1, 4)
        images = _RNG.integers(0, batch, regions)
        for samples in (0, 2):
            body = f"y = RoiAlign<output_height=7, output_width=7, sampling_ratio={samples}>(x, regions, images)"
            yield Case(f"roi align {samples}", body, {**x, "regions": corners, "images": images}, opset=21)
        labelled = np.hstack([images[:, None].astype(np.float32), corners])
        yield Case("roi pool", "y = MaxRoiPool<pooled_shape=[7,7]>(x, regions)", {**x, "regions": labelled}, opset=21)
        yield Case("resize cubic", 'y = Resize<mode="cubic">(x, "", scales)', x, {"scales": _floats(1, 1, 2, 2)})
        yield Case("pool with indices", "z, y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", x)
        yield Case("average pool", "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", x)
        yield Case("global pool", "y = GlobalAveragePool(x)", x)
        yield Case("transposed conv", "y = ConvTranspose<strides=[2,2]>(x, w)", x, {"w": (shape[1], 16, 4, 4)})


def _signals() -> Iterator[Case]:
    for samples, frame in ((1024, 256), (160_000, 512), (16_001, 400)):
        constants = {"step": np.array(frame // 4), "window": np.hanning(frame).astype(np.float32)}
        yield Case("stft", "y = STFT(x, step, window)", {"x": (1, samples, 1)}, constants)
    for shape in ((1, 64, 2), (1, 65536, 2), (64, 1024, 2), (3, 1031, 2)):
        yield Case("fft complex", "y = DFT(x)", {"x": shape})
    for batch, rows, depth in ((2, 8, 16), (12, 256, 64), (3, 77, 41)):
        pair = dict.fromkeys("xz", (batch, rows, depth))
        for name, equation in (("scores", "bik,bjk->bij"), ("dots", "bik,bik->bi"), ("sum", "bik,bjk->ij")):
            yield Case(f"einsum {name}", f'y = Einsum<equation="{equation}">(x, z)', pair)
        yield Case("einsum outer", 'y = Einsum<equation="bi,bj->bij">(x, z)', {"x": (batch, rows), "z": (batch, depth)})
        yield Case("determinant", "y = Det(x)", {"x": (batch * rows, 3, 3)})


_GROUPS = (
    *(_pointwise, _other_maps, _moves, _indexed, _selections, _rows),
    *(_between_convolutions, _sampled, _sequences, _signals, _products),
)


def _best_seconds(call: Call, budget: float) -> float:
    best, deadline = math.inf, time.perf_counter() + budget
    while (start := time.perf_counter()) < deadline:
        call()
        best = min(best, time.perf_counter() - start)
    return best


def race(case: Case, options: Options, budget: float) -> Sequence[float]:
    """Strop's and ONNX Runtime's seconds per call, once they are seen to agree."""
    with tempfile.TemporaryDirectory() as folder:
        feeds = case.save(path := Path(folder, "kernel.onnx"))
        calls = [ENGINES[engine].load(path, options)(feeds) for engine in ("strop", "onnxruntime")]
    ours, theirs = (outputs_of(call)[0] for call in calls)
    np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max(initial=0), err_msg=case.name)
    turns = [[_best_seconds(call, budget / _TURNS) for call in calls] for _ in range(_TURNS)]
    return np.min(turns, 0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="parts of case names; all cases by default")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to time each engine on each case")
    arguments = parser.parse_args()
    cases = [case for group in _GROUPS for case in group()]
    ratios = []
    print(f"{'case':38}{'Strop us':>10}{'ORT us':>10}{'ratio':>7}")
    for case in sorted(cases, key=lambda case: case.family):
        if matches(case.name, arguments.patterns):
            ours, theirs = race(case, Options(arguments.threads), arguments.seconds)
            ratios.append(theirs / ours)
            print(f"{case.name:38}{ours * 1e6:10.1f}{theirs * 1e6:10.1f}{ratios[-1]:7.2f}", flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
