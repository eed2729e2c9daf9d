"""Arguments and options that several commands share.

A command takes a whole group by annotating a parameter with its class:
`def command(source: ModelOptions, engine: EngineOptions, picture: PictureOptions, as_json: JsonOption = False)`.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import strop
from strop.cli.launch import OptionGroup
from strop.examples import EXAMPLES, Example
from strop.graph import Graph, InputError
from strop.tools.images import Fit, Layout, Normalization, Preprocessing
from strop.tools.inputs import InputReader
from strop.tools.labels import read_labels

if TYPE_CHECKING:
    import numpy as np

    from strop.runtime import Model

JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
LabelsOption = Annotated[
    Path | None, Option("--labels", metavar="FILE", help="Class names, one a line; by default the model's own.")
]
InputsArgument = Annotated[
    list[str] | None,
    Argument(
        metavar="INPUT",
        help="A picture, .npy, .txt, .csv or .raw file for each input, in order or as NAME=FILE; or one .npz.",
    ),
]


def _numbers(text: str, kind: type, option: str) -> list[Any]:
    try:
        return [kind(word) for word in re.split(r"[,x\s]+", text.strip("[]() "))]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a list of numbers with commas between", param_hint=option) from None


@dataclass(frozen=True)
class EngineOptions(OptionGroup):
    """How to compile the model."""

    backends: Annotated[
        str, Option("--backends", metavar="LIST", help="Among cpu, gpu and reference, in order of preference.")
    ] = "cpu,reference"
    threads: Annotated[
        int | None, Option("--threads", min=1, metavar="N", help="By default, the cores this process may use.")
    ] = None
    target: Annotated[
        str | None, Option("--target", metavar="NAME", help="Instruction set, such as avx2; by default the best here.")
    ] = None
    precision: Annotated[str, Option("--precision", metavar="NAME", help="float32, float16 or bfloat16.")] = "float32"
    device: Annotated[str | None, Option("--device", metavar="NAME", help="Which GPU, by number or name.")] = None
    no_cache: Annotated[bool, Option("--no-cache", help="Neither read nor write the disk cache.")] = False

    def keywords(self) -> dict[str, Any]:
        """The options of `strop.compile`."""
        return {
            "backends": tuple(name.strip() for name in self.backends.split(",")),
            "threads": self.threads,
            "target": self.target,
            "precision": self.precision,
            "device": int(self.device) if self.device and self.device.isdecimal() else self.device,
        }


@dataclass(frozen=True)
class ModelOptions(OptionGroup):
    """Which model, and which part of it."""

    model: Annotated[str, Argument(metavar="MODEL", help="A model file, hf://OWNER/REPO/FILE, or example:digits.")]
    shape: Annotated[
        list[str] | None, Option("--shape", metavar="NAME=1,3,64,64", help="Fix an input's shape; repeatable.")
    ] = None
    input_tensors: Annotated[
        list[str] | None, Option("--input-tensor", metavar="NAME", help="Start at this tensor; repeatable.")
    ] = None
    output_tensors: Annotated[
        list[str] | None, Option("--output-tensor", metavar="NAME", help="End at this tensor; repeatable.")
    ] = None
    signature: Annotated[str | None, Option("--signature", metavar="NAME", help="Of a TFLite model.")] = None

    @property
    def example(self) -> Example | None:
        """The shipped model that MODEL names, if it does."""
        name = self.model.removeprefix("example:")
        if name != self.model and name not in EXAMPLES:
            raise InputError(f"there is no example {name!r}; there is {', '.join(EXAMPLES)}")
        return EXAMPLES[name] if name != self.model else None

    @property
    def path(self) -> str:
        """The model's file or address, as `strop.load` takes it."""
        return str(self.example.model) if self.example else self.model

    def keywords(self) -> dict[str, Any]:
        """The options of `strop.read`."""
        shapes = {}
        for text in self.shape or []:
            name, _, extents = text.rpartition("=")
            if not name:
                raise typer.BadParameter(f"{text!r} lacks the input's name: write NAME={text}", param_hint="--shape")
            shapes[name] = tuple(_numbers(extents, int, "--shape"))
        return {
            "shapes": shapes or None,
            "inputs": self.input_tensors or None,
            "outputs": self.output_tensors or None,
            "signature": self.signature,
        }

    def read(self) -> Graph:
        """The model's graph."""
        return strop.read(self.path, **self.keywords())

    def load(self, engine: EngineOptions) -> "Model":
        """The model, compiled."""
        return strop.load(self.path, cache=not engine.no_cache, **self.keywords(), **engine.keywords())

    def metadata(self, model: "Model | Graph") -> dict[str, Any]:
        """What is known of the model besides its layers, such as "labels", "mean" and "std"."""
        return {**model.metadata, **(self.example.metadata if self.example else {})}

    def labels(self, model: "Model | Graph", file: Path | None) -> list[str] | None:
        """Class names from a file, or else the model's own."""
        return read_labels(file) if file else self.metadata(model).get("labels")

    def reader(self, model: "Model", picture: "PictureOptions") -> InputReader:
        """A reader of files for the model's inputs."""
        return InputReader(model.inputs, picture.preprocessing(), self.metadata(model))

    def sources(self, files: list[str] | None) -> list[str]:
        """The input files given, or else an example's sample."""
        return files or ([str(self.example.sample)] if self.example else [])

    def feeds(self, reader: InputReader, files: list[str] | None) -> dict[str, "np.ndarray"]:
        """One call's inputs: from files if there are any, else stand-in values."""
        sources = self.sources(files)
        return reader.read(*sources) if sources else reader.stand_ins()


@dataclass(frozen=True)
class PictureOptions(OptionGroup):
    """How pictures become inputs."""

    fit: Annotated[Fit, Option("--fit", help="Stretch a picture, cut out its centre, or add borders.")] = "resize"
    size: Annotated[
        str | None, Option("--size", metavar="HEIGHT,WIDTH", help="Picture size, where the model leaves it free.")
    ] = None
    layout: Annotated[Layout | None, Option("--layout", help="By default, told from the input's shape.")] = None
    normalize: Annotated[
        Normalization | None,
        Option("--normalize", help="Pixels from 0 to 255, from 0 to 1, from -1 to 1, or by ImageNet's mean and std."),
    ] = None
    mean: Annotated[
        str | None, Option("--mean", metavar="LIST", help="Subtract from pixels of 0 to 255: one value, or three.")
    ] = None
    std: Annotated[str | None, Option("--std", metavar="LIST", help="Then divide by: one value, or three.")] = None
    bgr: Annotated[bool, Option("--bgr", help="Blue first, as Caffe and OpenCV models expect.")] = False

    def preprocessing(self) -> Preprocessing:
        """These options as the tools take them."""
        return Preprocessing(
            fit=self.fit,
            layout=self.layout,
            size=tuple(_numbers(self.size, int, "--size")) if self.size else None,
            normalize=self.normalize,
            mean=_numbers(self.mean, float, "--mean") if self.mean else None,
            std=_numbers(self.std, float, "--std") if self.std else None,
            bgr=self.bgr,
        )
