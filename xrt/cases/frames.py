"""Read an input's natural centre and spread off the normalisation that the model applies to it."""

from __future__ import annotations

import contextlib

import numpy as np

from xrt.core.errors import Stopped
from xrt.core.tensors import Array, Tensors
from xrt.graphs.graph import RESHAPES, Graph, names
from xrt.sources.subject import Subject

_AFFINE = names("Add AddV2 BiasAdd Sub Mul RealDiv Div")
_PASSING = RESHAPES | names("Cast Concat ConcatV2")
# Large, so that a slope of 1e-6 beside an offset of 10 still shows in float32.
_PROBE = 2.0**16
# A normalisation that changes less than this is covered by the usual scales.
_NOTABLE = 4


def _normalised(graph: Graph, tensor: str) -> str | None:
    """The end of the longest chain of constant shifts and scales that starts at `tensor`."""
    end = None
    while True:
        for node in graph.consumers.get(tensor, ()):
            others = [name for name in node.inputs if name != tensor]
            divides = "Div" in node.op and node.inputs[0] != tensor
            if node.op in _AFFINE and others and graph.varying.isdisjoint(others) and not divides:
                tensor = end = node.outputs[0]
                break
            if node.op in _PASSING and (node.inputs[0] == tensor or "Concat" in node.op):
                tensor = node.outputs[0]
                break
        else:
            return end


def find_frame(source: Subject, name: str, feeds: Tensors) -> tuple[Array, Array] | None:
    """The centre and spread that the model maps to 0 and 1, element by element, found by running that chain twice."""
    if (end := _normalised(source.graph, name)) is None:
        return None
    with source.steps() as steps, contextlib.suppress(Stopped), np.errstate(all="ignore"):
        probes = [{**feeds, name: np.full_like(feeds[name], value)} for value in (0, _PROBE)]
        offset, moved = (steps.once(probe, [end])[end].astype(np.float64).ravel() for probe in probes)
        own = moved != offset  # after a concatenation, this input's elements among the others'
        if own.sum() == feeds[name].size:
            slope = ((moved - offset)[own] / _PROBE).reshape(feeds[name].shape)
            centre, spread = -offset[own].reshape(slope.shape) / slope, np.abs(1 / slope)
            notable = (np.abs(centre) > _NOTABLE) | (spread > _NOTABLE) | (spread < 1 / _NOTABLE)
            if np.isfinite([centre, spread]).all() and notable.any():
                return centre, spread
    return None
