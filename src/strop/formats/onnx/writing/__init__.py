"""The parts of the ONNX writer: `emitter` makes nodes, `scope` tracks tensors, and the rest spell operators."""
