"""Random calls of single ops, for holding interval rules to the real kernels.

Operands and attributes are looked up by their names in the op's own definition, so a new one is a KeyError here.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from xrt.judge.intervals import Interval

SHAPE = (2, 4, 4, 4)
# Stands for an operand whose values are drawn from a random range.
DATA = object()
SCALAR = object()
MASK = np.random.default_rng(0).random(SHAPE) < 0.5
BOTH = [0, 1]

ONNX_ATTRIBUTES = {
    "allowzero": BOTH, "alpha": [-1.5, 0.0, 0.3, 2.0], "antialias": BOTH, "axes": [[2], [2, 3], [-1]],
    "auto_pad": ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"], "axis": [0, 1, 3, -1], "batch_axis": [1],
    "batch_dims": [0], "beta": [-2.0, 0.7], "blocksize": [2], "ceil_mode": BOTH, "count_include_pad": BOTH,
    "coordinate_transformation_mode": [
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
        "tf_half_pixel_for_nn", "tf_crop_and_resize", "tf_crop_and_resize", "tf_crop_and_resize",
    ],
    "cubic_coeff_a": [-0.5], "detect_negative": BOTH, "detect_positive": BOTH, "dilations": [[1, 1], [2, 2], [5, 5]],
    "end": [3], "ends": [[3], [0]], "exclude_outside": BOTH, "exclusive": BOTH, "extrapolation_value": [-5e3, 5e3],
    "gamma": [-1.0, 3.0], "k": [2], "keep_aspect_ratio_policy": ["stretch", "not_larger", "not_smaller"],
    "keepdims": BOTH, "kernel_shape": [[2, 2], [3, 3]], "largest": BOTH, "max": [-1.0, 2.0], "min": [-2.0, 1.0],
    "mode": {
        "Pad": ["constant", "reflect", "edge", "wrap"], "DepthToSpace": ["DCR", "CRD"], "SpaceToDepth": ["DCR", "CRD"],
        "Resize": ["nearest", "linear", "linear", "cubic"],
    },
    "nearest_mode": ["floor", "ceil", "round_prefer_ceil"], "noop_with_empty_axes": BOTH, "num_outputs": [2],
    "p": [1, 2], "perm": [[0, 2, 3, 1]], "reverse": BOTH, "round_mode": ["up", "nearest"], "saturate": BOTH,
    "pads": {"Pad": [[0, 0, 1, 1] * 2], "": [[0] * 4, [1] * 4, [0, 0, 1, 1], [2] * 4]},
    "select_last_index": BOTH, "sorted": BOTH, "split": [[1, 3]], "start": [1], "starts": [[1]], "storage_order": BOTH,
    "strides": [[1, 1], [2, 2], [3, 3], [4, 4]], "time_axis": [0], "value": [-5e3, 5e3],
    "to": [getattr(TensorProto, name) for name in "FLOAT FLOAT16 DOUBLE INT8 UINT8 INT32 INT64 BOOL".split()],
}  # fmt: skip
ONNX_OPERANDS = {
    **dict.fromkeys("X A B data x data_0 input inputs".split(), (DATA,)),
    **dict.fromkeys(["constant_value", "min", "max"], (SCALAR,)),
    "Y": {"Pow": [np.float32(2), np.float32(3), DATA], "": [DATA]},
    "axes": [[2], [2, 3], [-1], []], "axis": [3], "ends": [[3], [0]], "starts": [[1]], "steps": [[1], [2]], "K": [[2]],
    "condition": {"Compress": [MASK[0, 0, 0, :2], np.zeros(2, bool)], "": [MASK]},
    "indices": {"GatherElements": [MASK.astype(np.int64)], "": [[[0, 1], [1, -1]]]},
    "pads": [[0, 0, 1, 1] * 2], "repeats": [[1, 2, 1, 2]], "sequence_lens": [[2, 1, 2, 1]], "split": [[1, 3]],
    "shape": {"Reshape": [[8, -1]], "": [[3, *SHAPE]]}, "sizes": [[2, 4, 3, 9], [5, 2]],
    "roi": [np.float32([0, 0, -0.5, 0.2, 1, 1, 1.5, 0.9]), np.float32([-0.5, 0.2, 1.5, 0.9])],
    "scales": [np.float32([1, 1, 1.7, 2]), np.float32([1, 1, 0.6, 0.5]), np.float32([1.5, 0.6]), np.float32([])],
}  # fmt: skip

WINDOW = {"": [[1, 2, 2, 1], [1, 3, 3, 1]], **dict.fromkeys(["AvgPool3D", "MaxPool3D"], ((1, 1, 3, 3, 1),))}
TF_ATTRIBUTES = {
    **dict.fromkeys(
        "align_corners exclusive half_pixel_centers incompatible_shape_error keep_dims reverse sorted Truncate".split(),
        (False, True),
    ),
    **dict.fromkeys("begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask".split(), BOTH),
    "alpha": [-1.5, 0.3, 2.0], "axis": [1, -1], "bad_indices_policy": ["ERROR", "IGNORE"], "batch_dim": [0],
    "batch_dims": BOTH, "block_size": [2], "data_format": ["NHWC", "NCHW", "NDHWC"], "k": [2], "ksize": WINDOW,
    "explicit_paddings": [[], [0, 0, 1, 1, 2, 2, 0, 0]], "message": ["x"], "mode": ["REFLECT", "SYMMETRIC"], "num": [4],
    "num_split": [2], "padding": ["SAME", "VALID", "EXPLICIT"], "seq_dim": [1], "shape": [SHAPE], "squeeze_dims": [[]],
    "strides": WINDOW, "validate_indices": [False, True],
    "DstT": ["float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64", "bool"],
}  # fmt: skip
TF_OPERANDS = {
    **dict.fromkeys("x input value t e tensor features params logits images inputs values".split(), (DATA,)),
    **dict.fromkeys(["clip_value_min", "clip_value_max"], (SCALAR,)),
    "y": {"Pow": [np.float32(2), np.float32(3), DATA], "": [DATA]},
    "axis": {"ReverseV2": [[1]], "": [1, -1]}, "begin": [[0, 1, 0, 0]], "bias": [np.float32([-3, 0, 1, 7])],
    "block_shape": [[2]], "concat_dim": [1], "condition": [MASK], "crops": [[[0, 1]]], "dim": [0], "dimension": [1, -1],
    "dims": [[False, True, False, True]], "end": [[2, 3, 4, 4]], "indices": [[[0, 1], [1, 0]], [[0, 1], [9, 9]]],
    "k": [2], "ksize": WINDOW, "multiples": [[1, 2, 1, 2]], "paddings": [[[0, 0], [1, 1], [2, 0], [0, 0]]],
    "perm": [[0, 2, 3, 1]], "reduction_indices": [[1], [1, 2], np.int32([])], "seq_lengths": [np.int64([2, 3])],
    "shape": {"Reshape": [[8, -1]], "": [[3, *SHAPE]]}, "shift": [1], "size_splits": [[1, 3]], "split_dim": [1],
    "size": {"Slice": [[1, 2, 2, 2]], "": [[3, 9], [7, 2]]}, "strides": WINDOW,
}  # fmt: skip


def choose(rng, table, name, op):
    options = table[name]
    options = options.get(op, options.get("")) if isinstance(options, dict) else options
    return options[rng.integers(len(options))]


def draw(rng, dtype, shape=SHAPE):
    """A range, and values in it that include its ends. Some ranges are open, or reach overflow and underflow."""
    if dtype == "bool":
        return Interval(0, 1), rng.random(shape) < 0.5
    if "int" in dtype:
        limits = np.iinfo(dtype)
        ends = np.sort(rng.choice([limits.min, limits.max, 1, 2, 7, 100], 2))
        ends = ends if ends[0] != ends[1] else np.array([1, 7])
        values = rng.integers(*ends, shape, endpoint=True)
    else:
        marks = [0, 0, 0.5, 1, 2, 6, 20, 100, 300, 1e4, 1e-4] + [1e-30, 1e30] * (dtype != "float16")
        ends = np.where(rng.random(2) < 0.5, rng.choice(marks, 2), rng.exponential(3, 2)) * rng.choice([-1, 1], 2)
        ends = np.sort(ends.astype(np.finfo(dtype).dtype)).astype(np.float64) + 0.0
        values = np.clip(ends[0] + rng.random(shape) * (ends[1] - ends[0]), *ends)
    values = np.where(
        rng.random(shape) < rng.choice([0.3, 1]), rng.choice(ends, shape if rng.random() < 0.7 else ()), values
    )
    opened = np.where(rng.random(2) < 0.15, [-np.inf, np.inf], ends)
    values = values + 1j * values.T.reshape(shape) if "complex" in dtype else values
    return Interval(*map(float, opened)), np.asarray(values).astype(dtype)


def onnx_call(rng, schema, opset, dtype):
    """A model of one node, and the shape of each of its inputs."""
    op, shapes, stored, inputs = schema.name, {}, [], []
    for index, formal in enumerate(schema.inputs):
        kind = onnx.defs.OpSchema.FormalParameterOption
        for copy in range(rng.integers(1, 4) if formal.option == kind.Variadic else 1):
            name, value = f"in{index}_{copy}", choose(rng, ONNX_OPERANDS, formal.name, op)
            if formal.option == kind.Optional and rng.random() < 0.4:
                name = ""
            elif value is DATA or value is SCALAR:
                shapes[name] = () if value is SCALAR else (2, 4, 1, 1) if op == "Squeeze" else SHAPE
            else:
                array = np.asarray(value, getattr(value, "dtype", np.int64))
                stored.append(numpy_helper.from_array(array, name))
            inputs.append(name)
    if op in ("Mul", "Sub") and rng.random() < 0.3:
        inputs[1] = inputs[0]
    attributes = {
        name: choose(rng, ONNX_ATTRIBUTES, name, op)
        for name, formal in schema.attributes.items()
        if formal.required or rng.random() < 0.6
    }
    outputs = ["y", "z"][: 2 if op in ("Split", "TopK") else 1]
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [helper.make_node(op, inputs, outputs, **attributes)],
        "g",
        [helper.make_tensor_value_info(name, code, shape) for name, shape in shapes.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        stored,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), shapes
