"""Arm NN's networks: its layers as core operators, and its `.armnn` files."""

from strop.formats.armnn.file import decode_network
from strop.formats.armnn.reader import to_graph
from strop.formats.source import ReadOptions, Source
from strop.graph import Graph


def read(source: Source, options: ReadOptions) -> Graph:
    return to_graph(decode_network(source.data), options)
