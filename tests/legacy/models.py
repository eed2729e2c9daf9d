"""Small Caffe and TensorFlow models, written for tests, and a way to run a graph as it was read."""

import numpy as np
from google.protobuf import text_format

from strop.formats.caffe.schema import Net
from strop.formats.tensorflow.schema import GraphDef
from strop.graph.evaluate import evaluate_graph

TF_TYPES = {"float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 10, "float16": 19}


def run(graph, **feeds):
    """The outputs by name, after specializing a graph that needs it."""
    while graph.is_deferred:
        shapes = {name: np.shape(array) for name, array in feeds.items()}
        graph = graph.specialize(shapes, {name: feeds[name] for name in graph.specialize_on})
    results = evaluate_graph(graph, [np.asarray(feeds[name]) for name in graph.inputs])
    return dict(zip(graph.outputs, results, strict=True))


def caffe_layer(kind, settings="", bottoms=("x",), tops=("y",), name=None):
    wires = [f'bottom: "{bottom}"' for bottom in bottoms] + [f'top: "{top}"' for top in tops]
    return f'layer {{ name: "{name or tops[0]}" type: "{kind}" {" ".join(wires)} {settings} }}\n'


def caffe_inputs(**shapes):
    dims = {name: " ".join(f"dim: {size}" for size in shape) for name, shape in shapes.items()}
    return "".join(f'input: "{name}" input_shape {{ {text} }}\n' for name, text in dims.items())


def caffe_binary(text, **weights):
    """The `.caffemodel` for a `.prototxt`, with each named layer's blobs."""
    net = text_format.Parse(text, Net(), allow_unknown_field=True)
    for layer in (*net.layer, *net.layers):
        for array in weights.get(layer.name, ()):
            blob = layer.blobs.add(data=np.ravel(array))
            if net.layers:
                blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, 1, *np.shape(array))[-4:]
            else:
                blob.shape.dim.extend(np.shape(array))
    return net.SerializeToString()


def write_caffe(folder, text, **weights):
    (folder / "net.prototxt").write_text(text)
    (folder / "net.caffemodel").write_bytes(caffe_binary(text, **weights))
    return folder / "net.prototxt", folder / "net.caffemodel"


class Frozen:
    """Builds a `GraphDef`. An input that is not a name becomes a constant."""

    def __init__(self):
        self.graph = GraphDef()
        self.graph.versions.producer = 27

    def add(self, op, name, *inputs, **attributes):
        names = [self._tensor(f"{name}/{index}", item) for index, item in enumerate(inputs)]
        node = self.graph.node.add(name=name, op=op, input=names)
        for key, value in attributes.items():
            _set_attribute(node.attr.add(key=key).value, value)
        return name

    def placeholder(self, name, shape, dtype=np.float32):
        return self.add("Placeholder", name, dtype=np.dtype(dtype), shape=tuple(shape))

    def _tensor(self, name, item):
        if isinstance(item, str):
            return item
        array = np.asarray(item)
        if not isinstance(item, np.ndarray):
            array = array.astype({"f": np.float32, "i": np.int32, "b": bool}[array.dtype.kind])
        return self.add("Const", name, value=array, dtype=array.dtype)

    def binary(self):
        return self.graph.SerializeToString()

    def text(self):
        return text_format.MessageToString(self.graph).encode()


def _set_shape(message, shape):
    message.SetInParent()
    for size in shape:
        message.dim.add(size=size)


def _set_attribute(attribute, value):
    match value:
        case np.ndarray():
            attribute.tensor.dtype = TF_TYPES[value.dtype.name]
            attribute.tensor.tensor_content = value.tobytes()
            _set_shape(attribute.tensor.tensor_shape, value.shape)
        case np.dtype():
            attribute.type = TF_TYPES[value.name]
        case tuple():
            _set_shape(attribute.shape, value)
        case list():
            attribute.list.i.extend(value)
        case str():
            attribute.s = value.encode()
        case _:
            setattr(attribute, type(value).__name__[0], value)
