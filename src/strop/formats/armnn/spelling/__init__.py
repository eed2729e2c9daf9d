"""Core operators in terms of Arm NN's layers, for the writer: the inverse of `layers`."""

from strop.formats.armnn.spelling import arithmetic, movement, special, windows
from strop.formats.armnn.spelling.speller import ArmLayer, Speller

__all__ = ["ArmLayer", "Speller", "arithmetic", "movement", "special", "windows"]
