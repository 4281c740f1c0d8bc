"""Building the ONNX graph: resizing, then a loop that runs the traced model on each image of the batch."""

import json
import math
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

import onnx
import onnxruntime
from onnx import TensorProto, helper
from onnx_ir.passes.common import DeduplicateHashedInitializersPass

from coopkit.export.quantizing import quantize_weights
from coopkit.export.resizing import resizing_nodes
from coopkit.export.tracing import OPSET, OUTPUTS, Pipeline
from coopkit.utils.errors import ModelError

IR_VERSION = 10  # the IR version released with OPSET
MOST_BYTES = onnx.checker.MAXIMUM_PROTOBUF - (16 << 20)  # the limit for the weights, leaving room for the graph
ONLY_ERRORS = 3


def write_graph(pipeline: Pipeline, names: Sequence[str], int8: bool, file: BinaryIO) -> None:
    model = _without_body(pipeline, names)
    body = model.graph.node[-1].attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
    with tempfile.TemporaryDirectory() as folder:
        body.CopyFrom(_simplified(pipeline, Path(folder)))  # copy before loading the weights, to avoid copying them too
        if int8:
            quantize_weights(body, folder)
        size = sum(math.prod(t.dims) * helper.tensor_dtype_to_np_dtype(t.data_type).itemsize for t in body.initializer)
        if size > MOST_BYTES:
            fix = "Choose a smaller backbone" if int8 else "Pass --int8 (int8=True), or choose a smaller backbone"
            raise ModelError(f"The model's weights take {size / 1e9:.1f} GB, and one ONNX file holds 2.1 GB. {fix}.")
        onnx.load_external_data_for_model(model, folder)
    file.write(model.SerializeToString())


def _without_body(pipeline: Pipeline, names: Sequence[str]) -> onnx.ModelProto:
    graph = helper.make_graph(
        [*resizing_nodes(pipeline.preprocessing), helper.make_node("Scan", ["resized"], OUTPUTS, num_scan_inputs=1)],
        pipeline.name,
        [helper.make_tensor_value_info("images", TensorProto.UINT8, ["batch", "height", "width", 3])],
        [
            helper.make_tensor_value_info(OUTPUTS[0], TensorProto.FLOAT, ["batch", len(names)]),
            helper.make_tensor_value_info(OUTPUTS[1], TensorProto.BOOL, ["batch"]),
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    model.producer_name, model.producer_version = "coopkit", version("coopkit")
    helper.set_model_props(model, {"classes": json.dumps(list(names))})
    return model


def _simplified(pipeline: Pipeline, folder: Path) -> onnx.GraphProto:
    """Optimise the graph at ONNX Runtime's basic level, which folds constants and emits only standard operators."""
    program = pipeline.in_onnx()
    DeduplicateHashedInitializersPass()(program.model)  # tuned and frozen passes share their lower blocks
    program.save(folder / "traced.onnx", external_data=True)
    del program
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_ERRORS
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "simplified.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    options.add_session_config_entry("session.disable_prepacking", "1")
    providers, matmuls_stay = ["CPUExecutionProvider"], {"MatMulAddFusion"}
    onnxruntime.InferenceSession(folder / "traced.onnx", options, providers, disabled_optimizers=matmuls_stay)
    graph = onnx.load(folder / "simplified.onnx", load_external_data=False).graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer, *graph.value_info):
        part.ClearField("metadata_props")  # they hold stack traces, with the paths of this machine
    return onnx.compose.add_prefix_graph(graph, "model/", inplace=True)
