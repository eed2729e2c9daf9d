"""All targets, and the choice among them."""

import numpy as np

from strop.backends.cpu.targets import arm, x86
from strop.backends.cpu.targets.host import host_architecture, host_features
from strop.backends.cpu.targets.target import Dot, Instructions, Target
from strop.graph.errors import InputError

GENERIC = Target(
    name="generic",
    architecture="",
    cpu="",
    features=(),
    vector_bytes=16,
    registers=16,
    integer_dots=(Dot.of(np.int16, np.int16, np.int32, 2, is_fused=False, cycles=0.625),),
    instructions=Instructions(),
    converts_float16=False,
    rounds_floats=False,
)

_BEST_FIRST = (x86.AVX512_VNNI, x86.AVX512, x86.AVX2_VNNI, x86.AVX2, arm.NEON_I8MM, arm.NEON_DOT, arm.NEON, GENERIC)
TARGETS = {target.name: target for target in _BEST_FIRST}


def runs_here(target: Target) -> bool:
    return target.architecture in ("", host_architecture()) and host_features().issuperset(target.features)


def choose_target(name: str | None, precision: str = "float32", *, for_host: bool = True) -> Target:
    """The named target, or the best that this machine can run."""
    usable = [target.name for target in _BEST_FIRST if runs_here(target) or not for_host]
    if name is not None and name not in usable:
        problem = "needs instructions that this processor lacks" if name in TARGETS else "is unknown"
        raise InputError(f"the target {name!r} {problem}; choose from {', '.join(usable)}")
    target = TARGETS[name or usable[0]]
    if for_host and target is x86.AVX512_VNNI and runs_here(x86.AVX512_VBMI):
        target = x86.AVX512_VBMI
    # Every Arm processor with dot products has half precision too.
    return target.for_precision(precision, host_features() if for_host else {"fullfp16"})
