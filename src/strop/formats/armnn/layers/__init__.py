"""Arm NN's layers in terms of core operators: one function per kind, in one module per family."""

from strop.formats.armnn.layers import arithmetic, lstm, movement, special, windows
from strop.formats.armnn.layers.call import MAPPERS, Call

__all__ = ["MAPPERS", "Call", "arithmetic", "lstm", "movement", "special", "windows"]
