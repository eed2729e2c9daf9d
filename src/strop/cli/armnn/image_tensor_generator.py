"""`ImageTensorGenerator`: write a picture as the text that ExecuteNetwork and ArmnnQuantizer read."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from typer import Option

from strop.cli.armnn.tensor_files import TYPES, write_tensor
from strop.cli.launch import launch
from strop.graph import InputError
from strop.runtime.records import TensorInfo
from strop.tools.images import ImageReader, Layout, Preprocessing, open_picture

Framework = Literal["caffe", "tensorflow", "tflite"]
DataLayout = Literal["NHWC", "NCHW"]


def preprocessing_for(framework: Framework, dtype: np.dtype[np.generic], layout: DataLayout) -> Preprocessing:
    """Arm NN's habit: for TensorFlow and TFLite, floats run from -1 to 1 and int32 from -128 to 127."""
    order: Layout = "nhwc" if layout == "NHWC" else "nchw"
    if dtype.itemsize == 1:  # Pixels are the codes themselves.
        return Preprocessing(layout=order)
    mean, std = (0, 1) if framework == "caffe" else (128, 1) if dtype == np.int32 else (127.5, 127.5)
    return Preprocessing(layout=order, mean=[mean], std=[std])


def command(
    infile: Annotated[Path, Option("--infile", "-i", metavar="FILE", help="The picture.")],
    outfile: Annotated[Path, Option("--outfile", "-o", metavar="FILE", help="The file to write, such as cat.raw.")],
    framework: Annotated[Framework, Option("--model-format", "-f", help="Whose normalization to apply.")],
    output_type: Annotated[
        Literal["float", "int", "qasymm8", "qasymmu8", "qasymms8"], Option("--output-type", "-z")
    ] = "float",
    width: Annotated[int, Option("--new-width", min=0, max=16384, help="0 keeps the picture's width.")] = 0,
    height: Annotated[int, Option("--new-height", min=0, max=16384, help="0 keeps the picture's height.")] = 0,
    layout: Annotated[DataLayout, Option("--layout", "-l")] = "NHWC",
) -> None:
    """Resize and normalize a picture, and write its numbers with spaces between."""
    if outfile.exists():
        raise InputError(f"{outfile} exists already")
    picture, dtype = open_picture(infile), np.dtype(TYPES[output_type])
    size = height or picture.height, width or picture.width
    spec = TensorInfo("image", (1, *size, 3) if layout == "NHWC" else (1, 3, *size), dtype, None)
    write_tensor(str(outfile), spec.name, ImageReader(spec, preprocessing_for(framework, dtype, layout)).read(infile))


def main(arguments: Sequence[str] | None = None) -> None:
    launch(command, sys.argv[1:] if arguments is None else arguments, "ImageTensorGenerator")
