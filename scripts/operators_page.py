"""Write docs/operators.md from the code's own tables: python -m scripts.operators_page"""

import importlib
import inspect
import pkgutil
import textwrap
from collections.abc import Iterable
from pathlib import Path

import onnx.defs

import strop.ops
from strop.backends.cpu.lower import families as cpu
from strop.backends.gpu import families as gpu
from strop.formats import caffe, tensorflow
from strop.formats.armnn.layers import MAPPERS
from strop.formats.onnx.registry import CONVERTERS
from strop.formats.tflite.call import BUILT_IN, CUSTOM
from strop.graph import Op
from strop.ops.bitcast import Bitcast
from strop.ops.composite import Composite
from strop.ops.control import If, While
from strop.ops.functions import FUNCTIONS
from strop.ops.loops import StackingLoop
from strop.ops.movement import Reshape

PAGE = Path(__file__).parents[1] / "docs/operators.md"
# Fixed, so that the page does not change with the installed onnx package.
LAST_OPSET = 25

TEMPLATE = """\
# Operators

<!-- Written by `python -m scripts.operators_page`. Edit that script, not this page. -->

Every reader maps its format's operators onto a small core. A model with an operator that is not listed here is refused
with one error that names them all; [`register_op`](formats.md#custom-operators) adds one. Each format's page says which
types and attributes are refused.

## The core

`reference` runs every operator. Where `cpu` or `gpu` has a kernel, it may still decline a rare form, such as float64
attention or any layer whose size depends on data; `Model.explain()` then says why. "parts" means that the backend is
offered the operator's decomposition.

{core}

The functions of `Elementwise`, by their number of operands:

{functions}

## TFLite

See [tflite.md](tflite.md).

{tflite}

## ONNX

See [onnx.md](onnx.md).

{onnx}

## Arm NN

See [from-armnn.md](from-armnn.md#layers).

{armnn}

## TensorFlow

See [formats.md](formats.md#tensorflow).

{tensorflow}

## Caffe

See [formats.md](formats.md#caffe).

{caffe}
"""


def listing(title: str, names: Iterable[str]) -> str:
    ordered = sorted(set(names), key=lambda name: (name.lower(), name))
    return textwrap.fill(f"**{title} ({len(ordered)}):** " + ", ".join(f"`{name}`" for name in ordered), 120)


def core_operators() -> list[type[Op]]:
    """The operator classes of `strop.ops` from which no other derives."""
    modules = [importlib.import_module(f"strop.ops.{info.name}") for info in pkgutil.iter_modules(strop.ops.__path__)]
    classes = {kind for module in modules for _, kind in inspect.getmembers(module, inspect.isclass)}
    operators = {kind for kind in classes if issubclass(kind, Op)}
    bases = {base for kind in operators for base in kind.__mro__[1:]}
    return sorted(operators - bases, key=lambda kind: (kind.__module__, kind.__name__))


def support(operator: type[Op], kernels: tuple[type, ...]) -> str:
    return "yes" if issubclass(operator, kernels) else "parts" if issubclass(operator, Composite) else "no"


def core_table() -> str:
    on_cpu = (
        Reshape,
        Bitcast,
        If,
        While,
        StackingLoop,
        *(kind for family in cpu.FAMILIES for kind in family.operators),
    )
    on_gpu = (*gpu.VIEWS, *(kind for family in gpu._FAMILIES for kind in family.operators))
    rows = [
        f"| `{kind.__name__}` | `{kind.__module__}` | {support(kind, on_cpu)} | {support(kind, on_gpu)} |"
        for kind in core_operators()
    ]
    return "\n".join(["| Operator | Module | `cpu` | `gpu` |", "|---|---|---|---|", *rows])


def onnx_listings() -> list[str]:
    schemas = onnx.defs.get_all_schemas_with_history()
    standard = [schema for schema in schemas if not schema.domain and schema.since_version <= LAST_OPSET]
    functions = {schema.name for schema in standard if schema.has_function or schema.has_context_dependent_function}
    domains = sorted({kind.rpartition(".")[0] for kind in CONVERTERS})
    converted = [
        listing(
            f"Domain `{domain or 'ai.onnx'}`",
            (name for home, _, name in (kind.rpartition(".") for kind in CONVERTERS) if home == domain),
        )
        for domain in domains
    ]
    return [
        *converted,
        listing("Read through the functions by which ONNX defines them", functions - CONVERTERS.keys()),
        listing(f"Not read, up to opset {LAST_OPSET}", {x.name for x in standard} - functions - CONVERTERS.keys()),
    ]


def page() -> str:
    arities = {1: "One", 2: "Two", 3: "Three"}
    sections = {
        "core": [core_table()],
        "functions": [
            listing(word, (name for name, function in FUNCTIONS.items() if function.arity == arity))
            for arity, word in arities.items()
        ],
        "tflite": [listing("Built in", BUILT_IN), listing("Custom", CUSTOM)],
        "onnx": onnx_listings(),
        # The names spelled out here are wiring, which each reader resolves without a converter.
        "armnn": [listing("Layers", [*MAPPERS, "Input", "Output", "Merge", "Switch"])],
        "tensorflow": [listing("Operators", [*tensorflow._CONVERTERS, *tensorflow._NOT_OUTPUTS, "Merge"])],
        "caffe": [listing("Layers", [*caffe._CONVERTERS, "Input"])],
    }
    return TEMPLATE.format(**{name: "\n\n".join(parts) for name, parts in sections.items()})


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
