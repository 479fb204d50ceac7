"""Operands and attributes for the ops that a blind search would not satisfy. Gradient ops need none of their own.

A tuple is the shape of random values, where a negative size is that axis of the first operand. A function makes
the values from a random generator. Anything else is the value itself.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

# Odd, unequal sizes reach both the vectorised body of a kernel and its tail, and show swapped axes.
MATRIX, SQUARES, IMAGE, VOLUME = (5, 67), (3, 6, 6), (2, 9, 8, 7), (2, 5, 6, 7, 3)
# A factorisation fixes these outputs only up to sign.
UP_TO_SIGN = {"Svd": ("u", "v"), "SelfAdjointEigV2": ("v",), "Qr": ("q", "r"), "Eig": ("v",)}
_CHANNEL = (-1,)
_WINDOW, _STRIDE = [1, 3, 3, 1], [1, 2, 2, 1]
_CONV, _CONV_3D = {"strides": _STRIDE, "padding": "SAME"}, {"strides": [1, 1, 2, 2, 1], "padding": "SAME"}
_SEGMENTS = [0, 0, 1, 2, 2]
_CELL = [(2, 4)] * 2
_LSTM_WEIGHTS = [(7, 16), (4,), (4,), (4,), (16,)]


def _positive_definite(rng: Any) -> Any:
    values = rng.normal(size=SQUARES)
    return values @ values.swapaxes(1, 2) + SQUARES[1] * np.eye(SQUARES[1])


def _boxes(rng: Any) -> Any:
    return np.concatenate([rng.uniform(0.05, 0.4, (3, 2)), rng.uniform(0.6, 0.95, (3, 2))], 1)


def _variances(rng: Any) -> Any:
    return rng.uniform(0.5, 2, IMAGE[-1])


def _distributions(rng: Any) -> Any:
    return rng.dirichlet(np.ones(MATRIX[1]), MATRIX[0])


_RECIPES: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "Conv2D|DepthwiseConv2dNative": ([IMAGE, (3, 3, -1, 4)], _CONV),
    "Conv3D": ([VOLUME, (2, 3, 3, -1, 4)], _CONV_3D),
    "Dilation2D": ([IMAGE, (3, 3, -1)], {**_CONV, "rates": [1, 1, 1, 1]}),
    "(Avg|Max)Pool": ([IMAGE], {**_CONV, "ksize": _WINDOW}),
    "MaxPoolWithArgmax": ([IMAGE], {**_CONV, "ksize": _WINDOW, "include_batch_in_index": True}),
    "MaxPoolV2": ([IMAGE, _WINDOW, _STRIDE], {"padding": "SAME"}),
    "(Avg|Max)Pool3D": ([VOLUME], {**_CONV_3D, "ksize": [1, 2, 3, 3, 1]}),
    "Fractional(Avg|Max)Pool": ([IMAGE], {"pooling_ratio": [1, 1.5, 1.5, 1], "deterministic": True, "seed": 1}),
    "ExtractImagePatches": ([IMAGE], {**_CONV, "ksizes": _WINDOW, "rates": [1, 1, 1, 1]}),
    "LRN": ([IMAGE], {}),
    "BiasAdd(V1)?": ([IMAGE, _CHANNEL], {}),
    "FusedBatchNorm(V2|V3)?": ([IMAGE, _CHANNEL, _CHANNEL, _CHANNEL, _variances], {}),
    "Resize(Area|Bicubic|Bilinear|NearestNeighbor)": ([IMAGE, [13, 5]], {}),
    "ScaleAndTranslate": ([IMAGE, [13, 5], [1.5, 0.625], [0.25, -0.5]], {}),
    "CropAndResize": ([IMAGE, _boxes, [0, 1, 0], [4, 5]], {}),
    "(SpaceToDepth|DepthToSpace)": ([(2, 6, 4, 8)], {"block_size": 2}),
    "(RGBToHSV|HSVToRGB)": ([lambda rng: rng.uniform(0.05, 0.95, (2, 9, 8, 3))], {}),
    "MatMul": ([MATRIX, (-1, 9)], {}),
    "BatchMatMul(V2|V3)?": ([(3, 5, 67), (-3, -1, 9)], {}),
    "Einsum": ([MATRIX, (-1, 9)], {"equation": "ij,jk->ik"}),
    "Cross": ([(9, 3), (9, 3)], {}),
    "Cholesky|SelfAdjointEigV2|Matrix(Inverse|Determinant|SquareRoot)|LogMatrixDeterminant": ([_positive_definite], {}),
    "Matrix(Triangular)?Solve": ([_positive_definite, (-3, -1, 2)], {}),
    "Svd|Qr|Lu": ([SQUARES], {}),
    "MatrixBandPart": ([SQUARES, 1, 2], {}),
    "Pad": ([MATRIX, [[1, 2], [3, 0]]], {}),
    "PadV2": ([MATRIX, [[1, 2], [3, 0]], 0.5], {}),
    "MirrorPad": ([MATRIX, [[1, 2], [3, 0]]], {"mode": "REFLECT"}),
    "Slice": ([MATRIX, [1, 2], [3, 40]], {}),
    "StridedSlice": ([MATRIX, [1, 2], [5, 60], [2, 3]], {}),
    "Tile": ([MATRIX, [2, 3]], {}),
    "Transpose|ConjugateTranspose": ([MATRIX, [1, 0]], {}),
    "Reshape": ([MATRIX, [-1, 5]], {}),
    "ReverseV2": ([MATRIX, [1]], {}),
    "Split": ([1, (5, 66)], {"num_split": 3}),
    "Unpack": ([MATRIX], {"num": MATRIX[0]}),
    "TopKV2": ([MATRIX, 4], {}),
    "OneHot": ([lambda rng: rng.integers(0, 7, 9), 7, 1.0, 0.0], {}),
    "Cast": ([MATRIX], {"DstT": "float16"}),
    "ClipByValue": ([MATRIX, -0.5, 0.7], {}),
    "Gather(V2)?": ([MATRIX, [4, 0, 2, 2], 0], {}),
    "Segment(Sum|Mean|Max|Min|Prod)": ([MATRIX, _SEGMENTS], {}),
    "UnsortedSegment(Sum|Max|Min|Prod)": ([MATRIX, [2, 0, 1, 0, 2], 3], {}),
    "SparseSegment(Sum|Mean|SqrtN)(WithNumSegments)?": ([MATRIX, [4, 0, 2, 2, 1], _SEGMENTS, 3], {}),
    "SoftmaxCrossEntropyWithLogits": ([MATRIX, _distributions], {}),
    "SparseSoftmaxCrossEntropyWithLogits": ([MATRIX, [3, 0, 66, 20, 7]], {}),
    "Polygamma": ([2.0, lambda rng: rng.uniform(0.5, 4, MATRIX)], {}),
    "RFFT": ([(5, 64), [64]], {}),
    "FakeQuantWithMinMaxVars|QuantizeAndDequantizeV[24]": ([MATRIX, -1.0, 1.5], {}),
    "FakeQuantWithMinMaxVarsPerChannel": ([(67, 2), [-1.0, -0.5], [1.5, 0.75]], {}),
    "FakeQuantWithMinMaxArgs": ([MATRIX], {"min": -1.0, "max": 1.5}),
    "LSTMBlockCell": ([(2, 3), *_CELL, *_LSTM_WEIGHTS], {"cell_clip": -1.0}),
    "BlockLSTM(V2)?": ([3, (3, 2, 3), *_CELL, *_LSTM_WEIGHTS], {"cell_clip": -1.0}),
    "GRUBlockCell": ([(2, 3), (2, 4), (7, 8), (7, 4), (8,), (4,)], {}),
    "SparseSlice": ([[[0, 1], [1, 0], [2, 2], [3, 1]], (4,), [4, 3], [1, 0], [3, 2]], {}),
    "SparseAdd": ([[[0, 1], [2, 2]], (2,), [4, 3], [[0, 1], [1, 0], [3, 1]], (3,), [4, 3], 0.0], {}),
    "RaggedFillEmptyRows": ([[0, 2, 2], (3,), 4, ()], {}),
    "ScatterNd": ([[[4], [0], [2]], (3, 67), list(MATRIX)], {}),
    "TensorScatter(Add|Sub|Update|Min|Max)": ([MATRIX, [[4], [0], [2]], (3, -1)], {}),
    "GatherNd": ([MATRIX, [[4], [0], [2]]], {}),
    "Fill": ([[3, 5], ()], {}),
    "DiagPart": ([(6, 6)], {}),
    "(BatchToSpace|SpaceToBatch)ND": ([(4, 6, 4, 3), [2, 2], [[0, 0], [0, 0]]], {}),
    "SparseFillEmptyRows": ([[[0, 1], [2, 0], [2, 2]], (3,), [4, 3], ()], {}),
}


def recipe(op: str) -> tuple[list[Any], dict[str, Any]]:
    return next((found for pattern, found in _RECIPES.items() if re.fullmatch(pattern, op)), ([], {}))
