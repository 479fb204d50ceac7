"""What a hand-over holds: the ports, the state's wiring, and recorded cases with their allowances."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xrt.commands.replay.recording import Recording
from xrt.core.cases import Case, Port, output_of
from xrt.core.errors import UsageError
from xrt.core.tensors import STRING, Array, Tensors, dtype_name, is_float, real
from xrt.formats.paired import Paired
from xrt.judge import noise
from xrt.judge.margins import margins
from xrt.judge.standard import Standard
from xrt.judge.trials import Trial

FORMAT = 1
# Few and small enough to keep in the serving side's repository.
MAX_CASES, MAX_ELEMENTS, MAX_CALLS = 8, 2_000_000, 48


def chosen_cases(recording: Recording, paired: Paired, with_inputs: bool) -> list[Case]:
    """Generated text is drawn from the user's own, so with such an input every case is theirs."""
    private = any(case.given for case in recording.reference) and not with_inputs
    texts = any(domain.is_given and domain.values is not None for domain in recording.domains.values())
    cases = [case for case in recording.reference if not case.extreme and paired.accepts(case)]
    cases = [case for case in cases if not private or not (case.given or case.derived or texts)]
    if not cases:
        hint = "Pass --with-inputs if they may be shared, or check the model again without them."
        raise UsageError("Every recorded case holds your own inputs, which may be private.", hint)
    return _few(recording, cases)


def _few(recording: Recording, cases: list[Case]) -> list[Case]:
    chosen, left = list[Case](), MAX_ELEMENTS
    for case in {id(case.calls): case for case in cases}.values():  # a repeat shares its calls
        size = len(case.calls) * case.size + sum(array.size for array in recording.reference[case].values())
        if not chosen or (size <= left and len(chosen) < MAX_CASES and len(case.calls) <= MAX_CALLS):
            chosen, left = [*chosen, case], left - size
    return chosen


def bounds(standard: Standard, paired: Paired, case: Case, trials: Sequence[Trial]) -> tuple[Tensors, Tensors]:
    """The check passed what its targets gave, if need be op by op, so the allowances hold that too."""
    expected, allowed = margins(standard, paired, case)
    wide = {}
    for key, array in expected.items():
        results = [t.outputs[case][key] for t in trials if key in t.outputs.get(case, {})]
        results = [result for result in results if np.shape(result) == array.shape]
        if is_float(dtype_name(array)):
            gaps = [np.nan_to_num(np.abs(real(result) - real(array)), posinf=0) for result in results]
            floor = noise.by_steps(array, noise.FULL_PRECISION.steps).amount
            beyond = max((float(gap[gap > allowed[key]].max(initial=0)) for gap in gaps), default=0)
            wide[key] = np.maximum(np.maximum(allowed[key], floor), 2 * beyond)
        else:
            wide[key] = np.where(np.any([array != array, *(r != array for r in results)], 0), np.inf, allowed[key])
    return {key: array for key, array in expected.items() if output_of(key) not in standard.oracle.random}, wide


class Shelf:
    """Writes arrays as raw little-endian files, which any language reads."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        (folder / "cases").mkdir()

    def put(self, array: Array, name: str | None = None) -> dict[str, Any]:
        entry = {"dtype": dtype_name(array), "shape": list(array.shape)}
        if entry["dtype"] == STRING:
            return entry | {"text": [item.decode(errors="replace") for item in array.ravel()]}
        self._count += 1
        name = name or f"cases/{self._count}.bin"
        (self._folder / name).parent.mkdir(exist_ok=True)
        (self._folder / name).write_bytes(array.astype(array.dtype.newbyteorder("<")).tobytes())
        return entry | {"file": name}


def _port(port: Port, source: str | None) -> dict[str, Any]:
    symbols = [*port.symbols, *[None] * len(port.shape or ())]
    shape = None if port.shape is None else [size or symbol for size, symbol in zip(port.shape, symbols)]
    return {"name": port.name, "dtype": port.dtype, "shape": shape, "source": source}


def interface(paired: Paired, recording: Recording, first: Case, shelf: Shelf) -> dict[str, Any]:
    """A state that the user carries with --state starts as in the first case."""
    theirs, ours = (
        {getattr(k, a).name: getattr(k, b).name for k in paired.links}
        for a, b in (("source", "onnx"), ("onnx", "source"))
    )
    wiring = {state.output: state.input for state in paired.state}
    wiring |= {theirs[o]: theirs[i] for o, i in paired.source.carry.items() if o in theirs and i in theirs}
    feeds = paired.feeds(first.feeds)
    state = [
        {
            "output": output,
            "input": input_,
            "first": shelf.put(feeds[input_], f"state/{index}.bin") if input_ in paired.initial else None,
        }
        for index, (output, input_) in enumerate(wiring.items())
    ]
    inputs = [_port(port, ours.get(port.name)) for port in paired.file.inputs]
    for port in inputs:
        domain = recording.domains.get(port["source"])
        port["checked_on"] = str(domain) if domain and not (domain.origin == "your data" and not first.given) else None
    return {"inputs": inputs, "outputs": [_port(p, ours.get(p.name)) for p in paired.file.outputs], "state": state}


def calls(paired: Paired, case: Case, expected: Tensors, allowed: Tensors, shelf: Shelf) -> Iterator[dict[str, Any]]:
    """After a case's first call, a state input is fed from the last call's output, and is not listed."""
    carried = {k.onnx.name for k in paired.inputs.links if k.source.name in paired.source.carry.values()}
    for index, feeds in enumerate(case.calls):
        skipped = {*paired.initial, *(carried if index else ())}
        keys = {k: k.source.name + (f" (call {index + 1})" if index else "") for k in paired.outputs.links}
        yield {
            "inputs": {name: shelf.put(array) for name, array in paired.feeds(feeds).items() if name not in skipped},
            "outputs": {
                k.onnx.name: {
                    "expected": shelf.put(k.forward(wanted if wanted.dtype == object else real(wanted))),
                    "allowed": shelf.put(k.forward(np.asarray(allowed[key], np.float64))),
                }
                for k, key in keys.items()
                if (wanted := expected.get(key)) is not None
            },
        }
