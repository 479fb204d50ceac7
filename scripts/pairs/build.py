"""Make an entry's files, and verify them with plain TensorFlow, onnxruntime and tract."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx

from scripts import direct, rivals, sources
from scripts.pairs import audio, recommenders, routes, series, tabular, text, truth, vision  # noqa: F401 (fill PAIRS)
from scripts.pairs.entry import PAIRS, Pair

# As shares of the output's largest value. Rounding in models this small stays near 1e-6.
PLAINLY_WRONG, AGREES = 1e-3, 2e-5
# A free axis in the rivals' batch: the second is for audio, where the first is shorter than one frame.
FREE_SIZES = (32, 1024)

Calls = list[direct.Arrays]


class UnprovenError(Exception):
    """The files of an entry are not what the entry says."""


def answers(source: Path, calls: Calls) -> Calls:
    """What the source itself gives on consecutive calls."""
    return list(map(sources.runner(source), calls))


def _paired(results: Calls, wanted: Calls) -> list[tuple[np.ndarray, np.ndarray]]:
    # Converters name a lone output as they please.
    return [
        (got[name] if len(want) > 1 else next(iter(got.values())), want[name])
        for got, want in zip(results, wanted, strict=True)
        for name in want
    ]


def _gap(runtime: str, path: Path, calls: Calls, wanted: Calls, apart: direct.Apart) -> float:
    results = apart.run(runtime, path, calls, direct.zero_state(path))
    if isinstance(results, str):
        raise UnprovenError(f"{runtime} does not run {path.name}: {results}")
    return max(direct.gap(got, want) for got, want in _paired(results, wanted))


def _verified_gaps(source: Path, files: dict[str, Path], calls: Calls, apart: direct.Apart) -> dict[str, list[float]]:
    # Both runtimes must run both files: a wrong file that one merely refuses would count as caught.
    wanted = answers(source, calls)
    gaps = {role: [_gap(on, path, calls, wanted, apart) for on in direct.RUNTIMES] for role, path in files.items()}
    if gaps["wrong"][0] < PLAINLY_WRONG or max(gaps["twin"]) > AGREES:
        raise UnprovenError(f"the witness does not tell the files apart: {gaps}")
    return gaps


def _usual_alarms(entry: Pair, source: Path, files: dict[str, Path], count: int) -> dict[str, list[str]]:
    """What the rivals say after one random batch, or after a few calls of a stateful model."""
    ports = [port for port in onnx.load(files["twin"]).graph.input if not port.name.startswith("state_")]
    rng, free = np.random.default_rng(0), FREE_SIZES[not {"wave", "pcm", "stereo"}.isdisjoint(entry.specs)]
    calls = [{port.name: rivals.usual_input(rng, *direct.declared(port), free) for port in ports} for _ in range(count)]
    wanted = answers(source, calls)
    return {
        role: rivals.alarms(_paired(direct.run_calls("onnxruntime", path, calls, direct.zero_state(path)), wanted))
        for role, path in files.items()
    }


def build(name: str, folder: Path, apart: direct.Apart) -> dict[str, object]:
    """Fill `folder`. Its entry.json is written last, and only if the witness tells the two files apart."""
    entry, scratch = PAIRS[name], folder / "scratch"
    stateful = isinstance(entry.witness, list)
    calls = entry.witness if stateful else [entry.witness]
    shutil.rmtree(folder, ignore_errors=True)
    scratch.mkdir(parents=True)
    source = routes.save(entry, False, folder / name)
    current = routes.save(entry, False, scratch / "current", threaded=True) if stateful else source
    earlier = current if entry.edit else routes.save(entry, True, scratch / "earlier", stateful)
    files = {role: folder / f"{role}.onnx" for role in ("wrong", "twin")}
    routes.convert(earlier, entry.wrong, files["wrong"], calls[0], entry.edit)
    routes.convert(current, entry.twin, files["twin"], calls[0])

    gaps = _verified_gaps(source, files, calls, apart)
    right = files["twin"] if entry.twin == entry.wrong else folder / "right.onnx"
    if entry.twin != entry.wrong:
        routes.convert(current, entry.wrong, right, calls[0])
    if not (nodes := truth.faulty_nodes(files["wrong"], right, calls)) or "" in nodes:
        raise UnprovenError("the fault is at no named node")
    facts = {
        "source": source.name,
        "rare": entry.rare,
        "routes": {"wrong": entry.wrong, "twin": entry.twin},
        "gaps": gaps,
        "nodes": nodes,
        "of": len(onnx.load(files["wrong"]).graph.node),
        "usual_alarms": _usual_alarms(entry, source, files, 3 if stateful else 1),
    }
    np.savez(folder / "witness.npz", **{key: np.stack([feeds[key] for feeds in calls]) for key in calls[0]})
    shutil.rmtree(scratch)
    (folder / "entry.json").write_text(json.dumps(facts, indent=1))
    return facts


def build_all(folder: Path, names: list[str], apart: direct.Apart) -> bool:
    """Build those that are not there yet, and say whether all now are."""
    whole = True
    for name in names:
        if (folder / name / "entry.json").exists():
            continue
        try:
            facts = build(name, folder / name, apart)
            print(f"{name}: verified, with the fault at {len(facts['nodes'])} of {facts['of']} nodes", flush=True)
        except Exception as error:  # the converters' errors share no narrower base
            print(f"{name}: NOT BUILT: {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
            whole = False
    return whole
