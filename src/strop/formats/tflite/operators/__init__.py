"""One module per family of operators. Importing them fills the tables in `call`."""

from strop.formats.tflite.operators import arithmetic, contraction, custom, reduction, shapes, spatial

__all__ = ["arithmetic", "contraction", "custom", "reduction", "shapes", "spatial"]
