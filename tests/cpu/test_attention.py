"""The attention kernel's shortcuts, which drawn cases seldom reach."""

import numpy as np
import pytest

from strop.backends.cpu.targets import TARGETS
from strop.backends.cpu.targets.catalog import choose_target, runs_here
from strop.ops import Builder
from strop.ops.attention import attention
from tests.cpu.harness import check

_LOWEST = np.finfo(np.float32).min
_QUERY, _KEY = np.ogrid[:41, :300]


def _check(mask, target, depth=24, **options):
    rng, g = np.random.default_rng(0), Builder()
    shapes = (1, 41, 2, depth), (1, mask.shape[1], 2, depth), (1, mask.shape[1], 2, 72)
    arrays = [*(rng.standard_normal(shape, np.float32) for shape in shapes), mask.astype(np.float32)]
    inputs = [g.input(f"x{at}", array.shape) for at, array in enumerate(arrays)]
    check(g.build(attention(g, *inputs)), arrays, target, **options)


@pytest.mark.parametrize("fill", [-np.inf, _LOWEST, -3.0])
@pytest.mark.parametrize(
    "seen",
    [_KEY <= 7 * _QUERY, _KEY < 17, (_KEY < 40) | (_KEY == 299), (_KEY < 30) & (_QUERY != 8), (_KEY > 3) & (_KEY < 50)],
    ids=["causal", "padded", "hole", "blind query", "padded on both sides"],
)
def test_skips_only_keys_that_have_no_share(seen, fill):
    _check(np.where(seen, 0, fill), choose_target(None))


@pytest.mark.parametrize(("keys", "depth"), [(300, 32), (77, 7)])
def test_multiplies_in_bfloat16_when_asked(keys, depth):
    target = TARGETS["avx512"].for_precision("bfloat16", {"avx512bf16"})
    mask = np.where(_KEY <= 7 * _QUERY, 0, -np.inf)[:, :keys]
    _check(mask, target if runs_here(target) else target.emulated(), depth, tolerance=1e-2)
