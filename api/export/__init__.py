"""Exporting a model as one ONNX file that runs without PyTorch. See docs/users/export.md."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from coopkit.engine import Model, Step
from coopkit.utils.errors import ConfigError
from coopkit.utils.files import atomic_write

LIBRARIES = ("onnx", "onnxruntime", "onnxscript")
EXACT = {"PRECISION": "fp32", "USE_CUDA": False, "TEST.INT8": False, "TEST.CACHE_MB": 0}


def check_libraries() -> None:
    if missing := [name for name in LIBRARIES if not find_spec(name)]:
        raise ConfigError(
            f"Exporting needs coopkit's extra `export`, and {missing[0]} is not installed. "
            f"Run: pip install {' '.join(LIBRARIES)}"
        )


def export_model(model: Model, steps: Sequence[Step], names: Sequence[str], path: Path, int8: bool = False) -> None:
    """Write the model to `path`. `steps` post-process its scores, and `names` are the labels of its classes."""
    check_libraries()
    from coopkit.export.checking import check_file
    from coopkit.export.graph import write_graph
    from coopkit.export.tracing import Pipeline

    if model.precision != "fp32" or model.backbone.device.type != "cpu":
        features, model = model.class_features, model.with_classes(model.classes, EXACT)
        model.class_features = None if features is None else features.float().cpu()
    pipeline = Pipeline(model, steps)
    with atomic_write(path) as file:
        write_graph(pipeline, names, int8, file)
        file.flush()
        check_file(file.name, pipeline, int8)
