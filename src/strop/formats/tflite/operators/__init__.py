"""One module per family of operators. Importing them fills the tables in `call`."""

from strop.formats.tflite.operators import (  # noqa: F401
    arithmetic,
    contraction,
    control,
    detection,
    indexing,
    mediapipe,
    recurrent,
    reduction,
    shapes,
    signal,
    spatial,
    stablehlo,
)
