"""The preprocessing resize as ONNX operators, for input sizes that are known only at run time."""

import onnx
from yacs.config import CfgNode

from coopkit.datasets.transforms import MAX_ASPECT

PILLOW = "antialias = 1, exclude_outside = 1"
FILTERS = {
    "bilinear": f'mode = "linear", {PILLOW}',
    "bicubic": f'mode = "cubic", cubic_coeff_a = -0.5, {PILLOW}',
    "nearest": 'mode = "nearest", nearest_mode = "round_prefer_ceil"',
}


def resizing_nodes(preprocessing: CfgNode) -> list[onnx.NodeProto]:
    """Return nodes that resize uint8 `images` [B, H, W, 3] to `resized` [B, size, size, 3], like the test transform."""
    size, resize = preprocessing.SIZE[0], f"Resize <{FILTERS[preprocessing.INTERPOLATION]}>"
    squash = f"""
        shape = Concat <axis = 0> (batch, sides, channels)
        resized = {resize} (images, , , shape)
    """
    # The ends of a very long image, which the crop would drop anyway, are cut off first to keep the resized image
    # small.
    crop = f"""
        axes = Constant <value_ints = [1, 2]> ()
        two = Constant <value_int = 2> ()
        aspect = Constant <value_int = {MAX_ASPECT}> ()
        given = Shape <start = 1, end = 3> (images)
        short = ReduceMin (given)
        longest = Mul (short, aspect)
        allowed = Min (given, longest)
        excess = Sub (given, allowed)
        first = Div (excess, two)
        last = Sub (given, first)
        middle = Slice (images, first, last, axes)
        kept = Sub (last, first)
        stretched = Mul (kept, sides)
        full = Div (stretched, short)
        shape = Concat <axis = 0> (batch, full, channels)
        whole = {resize} (middle, , , shape)
        margins = Sub (full, sides)
        real_margins = Cast <to = {onnx.TensorProto.FLOAT}> (margins)
        half = Constant <value_float = 0.5> ()
        halves = Mul (real_margins, half)
        rounded = Round (halves)
        start = Cast <to = {onnx.TensorProto.INT64}> (rounded)
        stop = Add (start, sides)
        resized = Slice (whole, start, stop, axes)
    """
    graph = f"""resizing (images) => (resized) {{
        batch = Shape <end = 1> (images)
        sides = Constant <value_ints = [{size}, {size}]> ()
        channels = Constant <value_ints = [3]> ()
        {squash if preprocessing.RESIZE == "squash" else crop}
    }}"""
    return list(onnx.parser.parse_graph(graph).node)
