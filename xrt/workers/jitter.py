"""Move values by about as much as rounding could, to measure how far that moves a model's outputs.

Op names of both TensorFlow and ONNX appear in the tables. docs/verdict.md gives the rule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xrt.core.tensors import Array, aligned, dtype_name, float_format, is_float
from xrt.graphs.graph import names

# These copy or choose values and round nothing. Moving their results would break `x == max(x)`.
EXACT = names("""
    Abs BatchToSpaceND BroadcastTo Ceil Clip ClipByValue Compress Concat ConcatV2 Const Constant ConstantOfShape
    DepthToSpace Dropout EnsureShape Expand ExpandDims Fill Flatten Floor Gather GatherElements GatherND GatherNd
    GatherV2 GlobalMaxPool Identity IdentityN Max MaxPool MaxPool3D MaxPoolV2 Maximum Merge Min Minimum MirrorPad
    Neg OneHot Pack Pad PadV2 PlaceholderWithDefault ReduceMax ReduceMin Relu Relu6 Reshape ResizeNearestNeighbor
    ReverseSequence ReverseV2 Roll Round Select SelectV2 Sign Slice Snapshot SpaceToBatchND SpaceToDepth Split SplitV
    Squeeze StopGradient StridedSlice Switch TensorListGetItem TensorListStack Tile TopK TopKV2 Transpose Trilu
    Unpack Unsqueeze Where ZerosLike While StatelessWhile StatelessIf Case StatelessCase CheckNumerics
""")
# Runtimes approximate these to an absolute, not a relative, accuracy.
APPROXIMATED = names("Sigmoid Tanh Erf Erfc Softplus Elu Selu Celu LogSoftmax Log1p Expm1 Sin Cos Gelu Mish")
# One op that stands for many roundings of values as large as its largest result.
COMPOSITE = names("LSTM GRU RNN Loop Scan If Graph BlockLSTM BlockLSTMV2 LSTMBlockCell GRUBlockCell DFT STFT")
COMPOSITE |= names("Betainc Igamma Igammac Cholesky MatrixInverse MatrixSolve MatrixDeterminant Svd Qr Det")
COMPOSITE |= names("LayerNormalization InstanceNormalization GroupNormalization Mfcc")
COMPOSITE_STEPS = 4
SUMS = names("""
    Sum Mean Prod AvgPool AvgPool3D EuclideanNorm ReduceSum ReduceMean ReduceSumSquare ReduceL1 ReduceL2 ReduceProd
    GlobalAveragePool AveragePool SegmentSum SegmentMean UnsortedSegmentSum
""")
RUNNING_SUMS = names("Cumsum CumSum Cumprod")
PRODUCTS = names("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Gemm Einsum")
CONVOLUTIONS = names("Conv2D Conv3D DepthwiseConv2dNative Conv ConvTranspose Conv2DBackpropInput Conv3DBackpropInputV2")
INTERPOLATIONS = names("ResizeBilinear ResizeBicubic ResizeArea ScaleAndTranslate CropAndResize Resize")
# Their integer results may honestly differ where the operand ties.
RANKINGS = names("ArgMax ArgMin TopK TopKV2")
# Below this, a whole tensor of floats is not whole by accident, even in bfloat16.
_MOST_VOTES = 64

# A running sum of n equal terms is off by up to n / 4 steps, and the rule allows 64 times what is moved.
_DRIFT = 256

# Drawing fresh numbers for every activation would cost more than running the model, so a pool is reused.
# Its size is prime, so that it never lines up with a tensor's rows.
_POOL_SIZE = 262_139
# A move takes eight passes, which are faster over a block that stays in the CPU's cache.
_BLOCK = 2**15


def product_depth(op: str, operands: Sequence[Array], result: Array) -> float:
    """How many terms are summed into each element of a matrix product or convolution."""
    if len(operands) < 2 or not result.size:
        return 1.0
    if op in CONVOLUTIONS:
        kernel = operands[1]
        outputs = kernel.shape[0] if op.startswith("Conv") and not op[4:5].isdigit() else result.shape[-1]
        if op in ("Conv2D", "Conv3D"):  # the result may have its channels first
            outputs = kernel.shape[-1]
        return max(1.0, kernel.size / max(outputs, 1))
    left, right = operands[0], operands[1]
    if op == "Einsum" or left.ndim < 2 or right.ndim < 2:
        return max(1.0, math.sqrt(left.size * right.size / result.size))
    return max(1.0, left.shape[-1] * left.shape[-2] / result.shape[-2])


class Jitter:
    """One probe's moves. Probes 2k and 2k + 1 move in opposite directions, so a near tie always flips in one.

    `unit` measures in a coarser type than the model's own: float16, which is also TF32's step, or bfloat16.
    """

    def __init__(self, seed: int, units: float, every_op: bool, unit: str | None = None) -> None:
        self.every_op, self.unit = every_op, unit
        self._epsilon = float_format(unit)[0] if unit else 0.0
        # Below its smallest normal number, a coarser type's step shrinks no further.
        self._least = math.prod(float_format(unit)) if unit == "float16" else 0.0
        self._rng = np.random.default_rng(seed // 2 if every_op else seed)
        signs = self._rng.integers(0, 2, _POOL_SIZE, dtype=np.int8) * 2 - 1
        sizes = self._rng.uniform(0.5, 1.5, _POOL_SIZE) if every_op else 1.0
        pool = (signs * sizes * units * (-1 if seed % 2 else 1)).astype(np.float32)
        self._pool = np.concatenate([pool, pool[:_BLOCK]])  # so that no block has to wrap round
        self._first = self._rng.bit_generator.state

    def rewind(self) -> None:
        self._rng.bit_generator.state = self._first

    def skip(self, array: Array) -> None:
        """Draw what `value` would, for a weight that is moved already."""
        if is_float(dtype_name(array)):
            self._rng.integers(_POOL_SIZE)

    def value(self, array: Array) -> Array:
        """A weight or an input, moved by its own float step. Whole numbers stay put."""
        return self._move(array) if is_float(dtype_name(array)) else array

    def tie(self, op: str, array: Array) -> Array:
        """The operand of a ranking, moved so that equal elements come apart."""
        if not is_float(dtype_name(array)):
            return array
        counts = op.startswith("Arg") and not self.unit and 0 < _largest(array) < _MOST_VOTES
        if counts and (array == np.rint(array)).all():
            return array  # nothing has rounded these, and the first of equals must win
        smallest = float_format(dtype_name(array))[1] * 1024
        return self._move(array, absolute=smallest, keep_whole=False)

    def result(self, op: str, operands: Sequence[Array], array: Array) -> Array:
        dtype = dtype_name(array)
        if op in EXACT or not array.size:
            return array
        if dtype.startswith("complex"):
            unit = float_format(dtype)[0] * _largest(array)
            return (array + unit * (self._draw(array.shape) + 1j * self._draw(array.shape))).astype(array.dtype)
        if not is_float(dtype):
            return array
        epsilon = max(float_format(dtype)[0], self._epsilon)
        if op in APPROXIMATED:
            return self._move(array, absolute=epsilon, keep_whole=False)
        # Without stored statistics, a fused batch norm computes its own, as Keras 2's layer norm has it do.
        if op in COMPOSITE or (op.startswith("FusedBatchNorm") and len(operands) > 3 and not operands[3].size):
            return self._move(array, absolute=COMPOSITE_STEPS * epsilon * _largest(array), keep_whole=False)
        if op in INTERPOLATIONS:
            # The sampling position is a float, so its error grows with the side.
            side = max((*array.shape[1:], *operands[0].shape[1:], 16))
            return self._move(array, absolute=epsilon * _largest(array) * side / 16, keep_whole=False)
        array = _by_reciprocal(op, operands, array, epsilon)
        # Narrower types accumulate in float32.
        return self._move(array) if dtype != "float32" or self._epsilon else self._accumulated(op, operands, array)

    def _accumulated(self, op: str, operands: Sequence[Array], array: Array) -> Array:
        if op in SUMS:
            exact = _is_whole(operands[0], float_format("float32")[0]).all()
            terms = max(operands[0].size / array.size, 1)
            # Equal terms, such as padding, all round the same way, so their errors grow with the count itself.
            drift = _repeated(operands[0]) * terms / _DRIFT if terms > _DRIFT**2 else 0
            return self._move(array, steps=max(math.sqrt(terms), drift), keep_whole=bool(exact) and not drift)
        if op in RUNNING_SUMS:
            return self._move(array, steps=math.sqrt(max(array.shape)))
        if op in PRODUCTS or op in CONVOLUTIONS:
            return self._move(array, steps=max(1.0, math.sqrt(product_depth(op, operands, array)) / 8))
        return self._move(array)

    def _draw(self, shape: tuple[int, ...]) -> Array:
        return np.resize(np.roll(self._pool[:_POOL_SIZE], int(self._rng.integers(_POOL_SIZE))), shape)

    def _move(self, array: Array, steps: float = 1.0, absolute: float = 0.0, keep_whole: bool = True) -> Array:
        dtype = dtype_name(array)
        epsilon = max(float_format(dtype)[0], self._epsilon)
        # Not for a lone constant: that an epsilon vanishes is a fault, and moving it past zero would hide that.
        absolute = max(absolute, self._least * (array.size > 1))
        given, moved = array.reshape(-1), aligned(array.size, array.dtype)
        start = int(self._rng.integers(_POOL_SIZE))
        with np.errstate(all="ignore"):
            for at in range(0, array.size, _BLOCK):
                block, out = given[at : at + _BLOCK], moved[at : at + _BLOCK]
                values = block if dtype in ("float32", "float64") else block.astype(np.float32)
                moves = _binade(values)
                moves *= epsilon * steps
                if absolute:
                    np.maximum(moves, absolute, out=moves)
                if keep_whole and (whole := _is_whole(values, epsilon)).any():
                    moves *= ~whole
                moves *= self._pool[(start + at) % _POOL_SIZE :][: block.size]
                if out.dtype == moves.dtype:
                    np.add(moves, values, out=out)
                else:
                    out[:] = moves + values
                if not (finite := np.isfinite(out)).all():
                    np.copyto(out, block, where=~finite)
        return moved.reshape(array.shape)


def _by_reciprocal(op: str, operands: Sequence[Array], array: Array, epsilon: float) -> Array:
    """A runtime may multiply instead of dividing, so even a whole quotient can be rounded."""
    if op not in ("Div", "RealDiv") or array.ndim < 2:  # with fewer axes it may be a size, which must not change
        return array
    if not (whole := _is_whole(array, epsilon)).any():
        return array
    with np.errstate(all="ignore"):
        other = operands[0] * (1 / operands[1])
    return np.where(np.isfinite(other) & whole, other, array).astype(array.dtype)


def _repeated(array: Array) -> float:
    """The share of values, in a sample, that repeat another one and are not zero. A probe has moved their last bits."""
    picks = np.random.default_rng(0).integers(array.size, size=_DRIFT)
    sample = array.flat[picks].astype(np.float32).view(np.uint32) >> 13
    return (np.count_nonzero(sample) - np.unique(sample[sample != 0]).size) / _DRIFT


def _binade(values: Array) -> Array:
    """The power of two at or below each magnitude, by masking all but the exponent bits."""
    if values.dtype == np.float64:
        return (values.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
    return (values.view(np.uint32) & np.uint32(0xFF << 23)).view(np.float32)


def _is_whole(values: Array, epsilon: float) -> Array:
    whole = np.asarray(values == np.rint(values))
    # Every large float is whole, but only by accident.
    return whole & (np.abs(values) <= 2 / epsilon) if whole.any() else whole


def _largest(array: Array) -> float:
    sizes = np.abs(array)
    return float(sizes[np.isfinite(sizes)].max(initial=0))
