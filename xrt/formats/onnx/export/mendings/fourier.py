"""Complex values, from a Fourier transform to its inverse, as pairs of real tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from xrt.formats.onnx.export.mending import Draft, Mending
from xrt.formats.onnx.export.splice import Site, substitute, trace
from xrt.graphs.graph import names
from xrt.sources.tensorflow.frozen import tensors_read
from xrt.workers.stepping import Step

# The matrices grow with the square of the length, and at this one they take 270 MB.
_LONGEST = 8192
_TRANSFORMS = names("RFFT IRFFT FFT IFFT FFT2D IFFT2D")
# These do the same to each part.
_LINEAR = names("""
    Add AddV2 BroadcastTo ConcatV2 EnsureShape ExpandDims GatherV2 Identity Mean Neg Pack Pad Reshape ReverseV2 SelectV2
    Slice Split SplitV Squeeze StridedSlice Sub Sum Tile Transpose Unpack ZerosLike
""")

Pair = tuple[Any, Any]


def _length(site: Site) -> int | None:
    if not site.shape().rank or not site.shape()[-1]:
        return None
    if site.step.op.endswith("2D") and not 0 < (site.shape()[-2] or 0) <= _LONGEST:
        return None
    length = site.value(1) if "RFFT" in site.step.op else [site.shape()[-1]]
    return None if length is None or length[0] > _LONGEST else int(length[0])


def _waves(x: Any, used: int, columns: int, length: int, scale: Any = 1) -> Pair:
    """The first `used` values of each row against the cosines and the sines."""
    x = x[..., :used] if x.shape[-1] > used else x
    angles = np.outer(np.arange(x.shape[-1]), np.arange(columns)) % length * (2 * np.pi / length)

    def product(waves: Any) -> Any:
        # An exact zero, as at the first and the last frequency, decides the sign of a phase.
        waves = np.where(np.abs(waves) < 1e-12, 0, waves * np.resize(scale, (len(waves), 1)))
        waves = waves.astype(x.dtype.as_numpy_dtype)
        return tf.raw_ops.BatchMatMulV2(x=x, y=waves) if x.shape.rank > 1 else tf.matmul(x[None], waves)[0]

    return product(np.cos(angles)), product(-np.sin(angles))


def _transform(site: Site, z: Any, _: Any = None) -> Any:
    op, length = site.step.op, _length(site) or 0
    bins = length // 2 + 1
    if op == "RFFT":
        return _waves(z, length, bins, length)
    if op == "IRFFT":  # every frequency but the first and the middle one stands for its mirror image too
        scale = np.where(2 * np.arange(bins) % length, 2, 1) / length
        return _waves(z[0], bins, length, length, scale)[0] + _waves(z[1], bins, length, length, scale)[1]
    return _complex_transform(z, length, op == "IFFT")


def _complex_transform(z: Pair, length: int, inverse: bool) -> Pair:
    (a, b), (c, d) = (_waves(part, length, length, length, 1 / length if inverse else 1) for part in z)
    return (a + d, c - b) if inverse else (a - d, c + b)


def _plane(site: Site, z: Pair) -> Pair:
    """Along the rows, and then along the columns."""
    for _ in range(2):
        turned = _complex_transform(z, z[0].shape[-1], site.step.op == "IFFT2D")
        z = tf.linalg.matrix_transpose(turned[0]), tf.linalg.matrix_transpose(turned[1])
    return z


def _linear(site: Site, *operands: Any) -> list[Pair]:
    attrs = {
        key: tf.compat.v1.AttrValue(type=tf.as_dtype(attr.type).real_dtype.as_datatype_enum) if attr.type else attr
        for key, attr in site.step.attrs.items()
    }
    sides = ([each[part] if isinstance(each, tuple) else each for each in operands] for part in (0, 1))
    graph = tf.compat.v1.get_default_graph()
    return list(zip(*(graph.create_op(site.step.op, side, attrs=attrs).outputs for side in sides)))


def _cast(site: Site, z: Any) -> Any:
    to = site.attr("DstT")
    parts = [tf.cast(part, to.real_dtype) for part in (z if isinstance(z, tuple) else (z, tf.zeros_like(z)))]
    return parts if to.is_complex else parts[0]


def _times(a: Pair, b: Pair) -> Pair:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _power(z: Pair) -> Any:
    return tf.square(z[0]) + tf.square(z[1])


def _spread(x: Any, other: Any) -> Any:
    return x if x.shape.rank and x.shape.as_list() == other.shape.as_list() else x + tf.zeros_like(other)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_TRANSFORMS, _transform),
    **dict.fromkeys(("FFT2D", "IFFT2D"), _plane),
    **dict.fromkeys(_LINEAR, _linear),
    "Cast": _cast,
    "Complex": lambda _, x, y: (_spread(x, y), _spread(y, x)),
    "Real": lambda _, z: z[0],
    "Imag": lambda _, z: z[1],
    "Shape": lambda site, z: tf.shape(z[0], site.attr("out_type")),
    "ComplexAbs": lambda _, z: tf.sqrt(_power(z)),
    "Angle": lambda _, z: tf.atan2(z[1], z[0]),
    "Conj": lambda _, z: (z[0], -z[1]),
    "Mul": lambda _, a, b: _times(a, b),
    "Square": lambda _, z: _times(z, z),
    "RealDiv": lambda _, a, b: [part / _power(b) for part in _times(a, (b[0], -b[1]))],
    "Exp": lambda _, z: (tf.exp(z[0]) * tf.cos(z[1]), tf.exp(z[0]) * tf.sin(z[1])),
}


class _Parts:
    """Each complex tensor gets two real ones beside it, and is pruned once nothing reads it."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._specs = draft, dict[str, Any]()
        self._makers = {name: step for _, step in draft.find(*_RULES) for name in step.outputs}
        self.steps: dict[int, list[Step]] = {}

    def _names(self, tensor: str) -> Any:
        """The tensor's own name, or those of its parts."""
        if not (spec := self._draft.spec(tensor)).dtype.is_complex:
            return tensor
        parts = f"{tensor}/real", f"{tensor}/imag"
        self._specs.update(dict.fromkeys(parts, tf.TensorSpec(spec.shape, spec.dtype.real_dtype)))
        return parts

    def _has(self, tensor: str) -> bool:
        parts, constants = self._names(tensor), self._draft.frozen.constants
        if parts != tensor and tensor in constants:
            constants.update(zip(parts, (np.array(constants[tensor].real), np.array(constants[tensor].imag))))
        return parts == tensor or tensor in constants or (tensor in self._makers and self.write(self._makers[tensor]))

    def write(self, step: Step) -> bool:
        site = Site(self._draft, step)
        if (
            id(step) in self.steps
            or (step.op in _TRANSFORMS and not _length(site))
            or not all(map(self._has, step.inputs))
        ):
            return id(step) in self.steps
        inputs, outputs = ([self._names(name) for name in side] for side in (step.inputs, step.outputs))
        stays = outputs != step.outputs

        def formula(*operands: Any) -> Any:
            return _RULES[step.op](site, *tf.nest.pack_sequence_as(inputs, operands))

        named = dataclasses.replace(step, name=f"{step.name}/parts") if stays else step
        written = trace(self._draft, named, formula, tf.nest.flatten(inputs), tf.nest.flatten(outputs), self._specs)
        self.steps[id(step)] = [step] * stays + written
        return True


def _is_left_alone(site: Site) -> bool:
    """tf2onnx manages the magnitude of a real transform while the batch is all that is dynamic."""
    transform = site.source(0, "RFFT") if site.step.op == "ComplexAbs" else None
    if not transform or list(tensors_read(site.draft.frozen.steps)).count(transform.step.outputs[0]) > 1:
        return False
    return bool(transform.shape().rank and transform.shape()[1:].is_fully_defined())


def _rewrite(draft: Draft) -> bool:
    casts = (Site(draft, step).attr("DstT") for _, step in draft.find("Cast"))
    if not any(draft.find(*_TRANSFORMS, "Complex")) and not any(dtype.is_complex for dtype in casts):
        return False
    found, parts = list(draft.find(*_RULES)), _Parts(draft)
    for _, step in found:
        leaves = draft.spec(step.inputs[0]).dtype.is_complex and not draft.spec(step.outputs[0]).dtype.is_complex
        if leaves and not _is_left_alone(Site(draft, step)):
            parts.write(step)
    substitute([steps for steps, _ in found], parts.steps)
    draft.forget_shapes()
    return bool(parts.steps)


MENDING = Mending(
    "fourier",
    "tf2onnx converts a real FFT only if its magnitude is all that is read and only the batch is dynamic. Complex "
    "values are written as pairs of reals, and transforms as matrix products. Their length must be fixed.",
    _rewrite,
)
