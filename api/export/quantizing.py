"""Quantising the weights of an exported graph to int8."""

from copy import copy

import numpy as np
import onnx
from onnx import helper, numpy_helper

BLOCK = 32  # the number of a layer's inputs that share a scale


def quantize_weights(graph: onnx.GraphProto, folder: str) -> None:
    """Replace the encoders' linear weights with int8 tensors and DequantizeLinear nodes. `folder` holds the weights.

    These layers are recognised by their token inputs [1, L, W]. Class features and the calibration's reference features
    are not quantised.
    """
    tokens = {value.name for value in graph.value_info if len(value.type.tensor_type.shape.dim) == 3}
    multiplied = {node.input[1] for node in graph.node if node.op_type == "MatMul" and node.input[0] in tokens}
    for tensor in [tensor for tensor in graph.initializer if tensor.name in multiplied]:
        if len(tensor.dims) != 2 or tensor.dims[0] % BLOCK:
            continue
        # Read a copy, because reading loads the data into the tensor and a graph never frees that memory.
        name, blocks = tensor.name, numpy_helper.to_array(copy(tensor), folder).reshape(-1, BLOCK, tensor.dims[1])
        scales = np.maximum(np.abs(blocks).max(1) / 127, np.finfo(np.float32).tiny)
        integers = (blocks / scales[:, None]).round().astype(np.int8).reshape(tensor.dims)
        inputs = [f"{name}/integers", f"{name}/scales"]
        tensor.CopyFrom(numpy_helper.from_array(integers, inputs[0]))
        graph.initializer.append(numpy_helper.from_array(scales, inputs[1]))
        graph.node.insert(0, helper.make_node("DequantizeLinear", inputs, [name], axis=0, block_size=BLOCK))
