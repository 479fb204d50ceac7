"""Hold each weight against the source's on its own grid, and make the float file that the quantised one came from."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from xrt.core.cases import Case
from xrt.core.errors import Stopped
from xrt.core.findings import of_precision
from xrt.core.report import Finding, Severity
from xrt.core.tensors import Array, is_float
from xrt.formats.onnx.quantised.grids import Grid, Weight
from xrt.formats.onnx.quantised.simulator import Simulator
from xrt.formats.paired import Paired
from xrt.graphs.graph import Graph, Node
from xrt.judge.quantised.simulation import NOTHING, Simulation, simulator
from xrt.judge.weights import layouts
from xrt.sources.subject import OnnxFile

# Half a step, and what float32 adds to it.
HALF = 0.51
# A quantiser that makes up for one weight's rounding in the next moves each by up to about this many steps.
COMPENSATED = 2.0
_SAMPLE, _RELATED, _TELLING = 256, 0.9, 16


@dataclass(frozen=True, eq=False)
class Match:
    """`wanted` is the source's weight, laid out as the file's, which is `steps` from it at worst."""

    weight: Weight
    origin: str
    wanted: Array
    steps: float


def _constants(file: OnnxFile) -> dict[str, Array]:
    """Its float weights, and what it computes from them alone."""
    graph = file.graph
    known = set(graph.constants) | {""}
    for node in graph.nodes:
        known.update(node.outputs if known.issuperset(node.inputs) else ())
    read = {name for node in graph.nodes if not known.issuperset(node.inputs) for name in node.inputs}
    found = file.weights([name for name, constant in graph.constants.items() if is_float(constant.dtype)])
    if computed := sorted(read & known - graph.constants.keys() - {""}):
        with file.steps() as steps, contextlib.suppress(Stopped):
            found |= steps.once({}, computed)
    return {name: array for name, array in found.items() if isinstance(array, np.ndarray) and array.dtype.kind == "f"}


def _affine(node: Node, tensor: str, constants: Mapping[str, Array], width: int) -> tuple[Array, Array] | None:
    """The factor and the offset that a node applies to each channel of `tensor`."""
    others = [constants.get(name) for name in node.inputs if name != tensor]
    values = [each.ravel().astype(np.float64) for each in others if each is not None and each.size in (1, width)]
    if len(values) != len(others) or not values or (node.op in ("Sub", "Div") and node.inputs[0] != tensor):
        return None
    if node.op == "BatchNormalization":
        factor = values[0] / np.sqrt(values[3] + node.attrs.get("epsilon", 1e-5))
        return factor, values[1] - factor * values[2]
    one, zero, value = np.ones(1), np.zeros(1), values[0]
    with np.errstate(all="ignore"):
        return {"Mul": (value, zero), "Div": (1 / value, zero), "Add": (one, value), "Sub": (one, -value)}.get(node.op)


def _folded(graph: Graph, constants: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    """Each product's weight and bias, with one more of the scales and shifts after it folded in."""
    for node in graph.nodes:
        if node.op not in ("Conv", "MatMul", "Gemm") or (weight := constants.get(node.inputs[1])) is None:
            continue
        axis = 0 if node.op == "Conv" or node.attrs.get("transB") else weight.ndim - 1
        width, tensor = weight.shape[axis], node.outputs[0]
        factor, bias = np.ones(width), np.zeros(width) + np.ravel(constants.get([*node.inputs, ""][2], 0))[:width]
        while len(readers := graph.consumers.get(tensor, [])) == 1 and (
            step := _affine(readers[0], tensor, constants, width)
        ):
            factor, bias, tensor = factor * step[0], bias * step[0] + step[1], readers[0].outputs[0]
            shaped = factor.reshape(-1, *[1] * (weight.ndim - 1 - axis)).astype(np.float32)
            yield from [(f"{node.inputs[1]} folded with {readers[0].name}", weight * shaped)] * bool(
                (factor != 1).any()
            )
            yield f"the bias of {readers[0].name}", bias.astype(np.float32)


def _sampled(grid: Grid, shape: tuple[int, ...], picks: Array) -> Grid:
    scale, zero = (np.broadcast_to(values, shape).flat[picks] for values in (grid.scale, grid.zero))
    return dataclasses.replace(grid, scale=scale, zero=zero)


def _match(weight: Weight, candidates: Mapping[str, Array], used: set[str]) -> Match | None:
    """One that fits, by name or in order if several do; or else one that is clearly related."""
    held, shape = weight.values, weight.levels.shape
    picks = np.random.default_rng(0).permutation(held.size)[:_SAMPLE] if held.size < 2**16 else None
    picks = np.random.default_rng(0).integers(held.size, size=_SAMPLE) if picks is None else picks
    grid, sample, ranked = _sampled(weight.grid, shape, picks), held.flat[picks], []
    for origin, candidate in candidates.items():
        for layout in layouts(candidate) if candidate.size == held.size else ():
            theirs = layout.flat[picks].astype(np.float32)
            named, fits = weight.name.startswith(origin), np.abs(grid.misfit(sample, theirs)).max(initial=0) <= HALF
            with np.errstate(all="ignore"):
                likeness = np.nan_to_num(np.corrcoef(sample, theirs)[0, 1]) if held.size >= _TELLING else float(named)
            if fits or likeness > _RELATED:
                gap = float(np.abs(np.nan_to_num(sample - theirs)).sum())
                ranked.append(((not fits, fits and not named, origin in used and held.size > 1, gap), origin, layout))
    if not ranked:
        return None
    _, origin, layout = min(ranked, key=lambda item: item[0])
    wanted = layout.reshape(shape).astype(np.float32)
    return Match(weight, origin, wanted, float(np.abs(weight.grid.misfit(held, wanted)).max(initial=0)))


def _rescaled(match: Match) -> tuple[Array, Array] | None:
    """The source's weight under factors, one for the tensor or for each channel, with which it does fit."""
    held, wanted = match.weight.values, match.wanted
    for kept in (None, *range(wanted.ndim)):
        axes = tuple(axis for axis in range(wanted.ndim) if axis != kept)
        with np.errstate(all="ignore"):
            factor = np.nan_to_num(
                (held * wanted).sum(axes, keepdims=True) / (wanted**2).sum(axes, keepdims=True), nan=1
            )
        if factor.size * 4 <= wanted.size and np.abs(match.weight.grid.misfit(held, wanted * factor)).max() <= 1:
            return wanted * factor, factor
    return None


def _how(match: Match) -> tuple[str, bool]:
    """What is wrong with a weight, and whether no way of rounding could have done it."""
    weight, misfit = match.weight, match.weight.grid.misfit(match.weight.values, match.wanted)
    wrong = np.abs(misfit) > HALF
    shift = float(np.median(misfit[wrong]))
    if not is_float(weight.grid.dtype) and wrong.sum() >= 4 and np.ptp(misfit[wrong]) <= 2 * HALF < 2 * abs(shift):
        return f"is shifted by {round(shift)} steps, as with a wrong zero point", True
    if scaled := _rescaled(match):
        factor = scaled[1].flat[np.abs(scaled[1] - 1).argmax()]
        where = " in a channel" * (scaled[1].size > 1)
        return f"is {factor:.3g} times the source's{where}, as with a wrong scale", abs(factor - 1) > 0.02
    count = f"{int(wrong.sum()):,} of {wrong.size:,} elements"
    return f"is up to {match.steps:.3g} steps from the source's, in {count}", match.steps > COMPENSATED


def _finding(simulation: Simulation, match: Match) -> Finding:
    how, certain = _how(match)
    name, reader = match.weight.name, match.weight.reader
    finding = of_precision.weight_off_grid(name.removesuffix("/real"), match.weight.grid.dtype, how)
    nodes = dict.fromkeys([reader, *simulation.stripped.users[name][:1]])
    return finding.but(nodes=tuple(nodes), severity=Severity.ERROR if certain else Severity.WARNING)


def _clamp_of(graph: Graph, node: Node) -> tuple[float, float]:
    if node.op == "Relu":
        return 0, np.inf
    given = [graph.scalar(name) if name else None for name in (*node.inputs, "", "")[1:3]]
    low, high = (node.attrs.get(key, value) for key, value in zip(("min", "max"), given))
    return -np.inf if low is None else low, np.inf if high is None else high


def _with_clamps(simulation: Simulation, counterpart: Paired, case: Case) -> Simulation:
    graph, twin = counterpart.file.graph, simulation.twin
    nodes = [node for node in graph.nodes if node.op in ("Relu", "Clip")]
    if simulation.is_half or not nodes or not simulation.stripped.points:
        return simulation
    with simulator(counterpart.file) as runner:
        prints = runner.ask(Simulator.prints, counterpart.feeds(case.feeds), counterpart.fetches)
    clamped = [(prints[node.inputs[0]], *_clamp_of(graph, node)) for node in nodes if node.inputs[0] in prints]
    with simulation.runner(NOTHING) as runner:
        clamps = runner.ask(Simulator.clamps, twin.feeds(case.feeds), twin.fetches, [*prints.values()], clamped)
    return Simulation(simulation.paired, simulation.stripped.with_clamps(clamps))


@dataclass(frozen=True, eq=False)
class Restored:
    """`simulation` has the source's own weights where they were found. `findings` hold if it then is the source."""

    simulation: Simulation
    findings: list[Finding]
    fitting: int
    # Weights that stand as the file has them, or under a fitted scale, and so keep some of their rounding.
    inexact: list[str]


def _matches(simulation: Simulation, counterpart: Paired) -> dict[str, Match]:
    candidates = _constants(counterpart.file)
    candidates |= dict(_folded(counterpart.file.graph, candidates))
    matches: dict[str, Match] = {}
    for name, weight in simulation.stripped.weights.items():
        if weight.levels.size and (match := _match(weight, candidates, {each.origin for each in matches.values()})):
            matches[name] = match
    return matches


def restore(simulation: Simulation, counterpart: Paired, case: Case) -> Iterator[Restored]:
    """First with the source's weights as they are, and then with any scales that may have been folded into them."""
    stripped, scratch = simulation.stripped, counterpart.file.session.scratch
    matches = _matches(simulation, counterpart)
    off = [match for match in matches.values() if match.steps > HALF]
    scaled = {match.weight.name: found[0] for match in off if (found := _rescaled(match))}
    lone = [name for name, weight in stripped.weights.items() if name not in matches and weight.levels.size]
    for folded in ({}, scaled) if scaled else ({},):
        values = {name: match.wanted for name, match in matches.items()} | folded
        exact = _with_clamps(Simulation(simulation.paired, stripped.with_values(values, scratch)), counterpart, case)
        findings = [_finding(exact, match) for match in off if match.weight.name not in folded]
        yield Restored(exact, findings, len(matches) - len(findings), [*lone, *folded])
