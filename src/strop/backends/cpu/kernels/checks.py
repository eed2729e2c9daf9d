"""The step that begins a branch or a loop's body: it checks what the steps after it assume about sizes."""

from collections.abc import Sequence

from strop.backends.cpu.kernels.kernel import Kernel, Machine
from strop.graph.conditions import Condition


def check_sizes(conditions: Sequence[Condition], machine: Machine) -> Kernel:
    k = Kernel(machine, "check sizes")
    for condition in conditions:
        excess = k.index(k.size(condition.left - condition.right))
        relation = "is not" if condition.exact else "is less than"
        message = f"{condition.what} must fit: {condition.left} {relation} {condition.right}"
        k.fail_if(excess != 0 if condition.exact else excess < 0, message)
    return k
