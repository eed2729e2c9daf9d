"""The shared rearrangements against NumPy, at ranks and layouts that TFLite's operators do not reach."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

from strop.graph.evaluate import evaluate_graph
from strop.ops import Builder, rearrange


def run(build, x):
    g = Builder()
    return evaluate_graph(g.build(build(g, g.input("x", x.shape, x.dtype))), [x])[0]


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@given(basic_indices((3, 4, 5), allow_newaxis=True, allow_ellipsis=True))
def test_strided_slice_is_numpy_indexing(index):
    x, entries = numbered((3, 4, 5)), index if isinstance(index, tuple) else (index,)
    cuts = [
        entry if isinstance(entry, slice) else slice(entry if isinstance(entry, int) else 0, 0) for entry in entries
    ]

    def mask(flags):
        return sum(flag << bit for bit, flag in enumerate(flags))

    masks = {
        "begin_mask": mask(cut.start is None for cut in cuts),
        "end_mask": mask(cut.stop is None for cut in cuts),
        "ellipsis_mask": mask(entry is ... for entry in entries),
        "new_axis_mask": mask(entry is None for entry in entries),
        "shrink_axis_mask": mask(isinstance(entry, int) for entry in entries),
    }
    ends = [cut.start or 0 for cut in cuts], [cut.stop or 0 for cut in cuts], [cut.step or 1 for cut in cuts]
    np.testing.assert_array_equal(
        run(lambda g, v: rearrange.strided_slice(g, v, *ends, **masks), x), x[index], strict=True
    )


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3))
def test_blocks_go_to_batch_or_depth_and_back(counts, size):
    x, block, none = numbered((2, *(count * size for count in counts), 3)), [size] * len(counts), [(0, 0)] * len(counts)
    batched = run(lambda g, v: rearrange.space_to_batch(g, v, block, none), x)
    deep = run(lambda g, v: rearrange.space_to_depth(g, v, size), x)
    corners = x[:, *[slice(None, None, size)] * len(counts)]
    np.testing.assert_array_equal(batched[:2], corners)
    np.testing.assert_array_equal(deep[..., :3], corners)
    np.testing.assert_array_equal(run(lambda g, v: rearrange.batch_to_space(g, v, block, none), batched), x)
    np.testing.assert_array_equal(run(lambda g, v: rearrange.depth_to_space(g, v, size), deep), x)
    by_channel = deep.reshape(*deep.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(deep.shape)
    np.testing.assert_array_equal(
        run(lambda g, v: rearrange.depth_to_space(g, v, size, channel_major=True), by_channel), x
    )
