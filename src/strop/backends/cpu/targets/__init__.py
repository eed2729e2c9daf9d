"""One record per instruction set. Kernels ask these what the processor can do, never what it is called."""

from strop.backends.cpu.targets.catalog import TARGETS, choose_target
from strop.backends.cpu.targets.target import Dot, Target

__all__ = ["TARGETS", "Dot", "Target", "choose_target"]
