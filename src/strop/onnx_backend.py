"""Strop behind the `onnx.backend` interface, which ONNX's own test suite and some tools call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper
from onnx.backend import base

from strop.formats import read
from strop.graph import InputError, StropError
from strop.runtime import Model, load


class PreparedModel(base.BackendRep):
    """A compiled `model`."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a dict by name, a list in input order or one array. The results can be indexed by position or name."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [tensor.name for tensor in self.model.inputs]
            if len(arrays) != len(names):
                raise InputError(f"the model takes the {len(names)} inputs {names}, got {len(arrays)}")
            inputs = dict(zip(names, arrays, strict=True))
        feeds = {name: numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for name, x in inputs.items()}
        results = self.model.run(feeds)
        return base.namedtupledict("Outputs", list(results))(*results.values())


class Backend(base.Backend):
    """Keyword arguments that are options of `strop.load` go there. ONNX's test runner passes others, for itself."""

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise InputError(f"the device must be 'CPU', got {device!r}")
        options = {name: option for name, option in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(load(model.SerializeToString(), **{"cache": False, **options}))

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            read(model.SerializeToString())
        except StropError:
            return False
        return cls.supports_device(device)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """One node, in the newest opset unless given an `opset_version`. `inputs` has no entry for an absent one."""
        feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


prepare = Backend.prepare
is_compatible = Backend.is_compatible
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
