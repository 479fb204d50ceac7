"""Findings that need no diagnosis: random outputs, empty passes, weights and broken invariants."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from xrt.cases import Case, output_of, require_port
from xrt.checks import invariants, signal, weights
from xrt.checks.compare import deviation, number
from xrt.checks.invariants import Invariant, Violation
from xrt.checks.noise import Allowance, real
from xrt.errors import Stopped
from xrt.graphs.graph import Graph
from xrt.lab import properties
from xrt.lab.acquit import in_float64
from xrt.lab.lab import Lab
from xrt.lab.oracle import Outputs
from xrt.lab.subjects import Subject
from xrt.messages import counted, listed
from xrt.records import Culprit, Finding, Kind, Severity
from xrt.tensors import STRING, dtype_name, is_float

_RANDOM = ("Random", "Multinomial", "TruncatedNormal", "Bernoulli")


def _draws(graph: Graph, states: list[str]) -> list[tuple[str, str, set[str]]]:
    """Each node that draws fresh numbers on every call, its op, and the outputs that it reaches."""
    seeded = {name for node in graph.descendants(states) for name in node.outputs} | set(states)
    found = []
    for top in graph.nodes:
        for node in Graph((top,), (), ()).walk():
            fresh = not node.op.startswith("Stateless") or not seeded.isdisjoint(top.inputs)
            if fresh and any(word in node.op for word in _RANDOM) and "GetKeyCounter" not in node.op:
                reached = {name for n in (top, *graph.descendants(top.outputs)) for name in n.outputs}
                found.append((node.name, node.op, reached & set(graph.outputs)))
    return found


def find_randomness(lab: Lab) -> None:
    """Run one case twice. A stateful model is reset in between, so it is not taken for a random one."""
    source, oracle = lab.source, lab.oracle
    draws = _draws(source.graph, [state["input"] for state in source.states])
    cases = sorted(oracle.reference, key=lambda case: case.size)
    differing = {name for _, op, outputs in draws if op.startswith("Stateless") for name in outputs}
    with source.reference() as runner:
        for case in cases[-4:] if draws else cases[:1]:
            again = source.run_case(runner, case)
            stage = 0 if draws or all(found.agrees for found in oracle.compare(case, again, 0).values()) else 2
            differing |= {
                output_of(key) for key, found in oracle.compare(case, again, stage).items() if not found.agrees
            }
    if not differing:
        return
    causes = [(name, op) for name, op, outputs in draws if outputs & differing]
    oracle.random |= differing | {name for _, _, outputs in draws if outputs & differing for name in outputs}
    layer = source.layers.of(causes[0][0]) if causes else None
    because = f", because {causes[0][1]} in {layer or causes[0][0]} draws random numbers" if causes else ""
    lab.findings.append(
        Finding(
            severity=Severity.WARNING,
            kind=Kind.NONDETERMINISTIC,
            culprit=Culprit.MODEL,
            inconclusive=True,
            layer=layer,
            nodes=tuple(name for name, _ in causes),
            ops=tuple(dict.fromkeys(op for _, op in causes)),
            message=f"The model is random: {listed(sorted(oracle.random), 3)} changes from call to call{because}.",
            next="turn dropout and sampling off for export (training=False), or check the part before them with --to",
        )
    )


def _own_weights(graph: Graph, output: str, live: list[str]) -> bool:
    """Whether some weight reaches `output` and none of the `live` outputs."""
    shared = set(graph.ancestors(live))
    own = [node for node in graph.ancestors([output]) if node not in shared]
    return any(is_float(c.dtype) and c.size > 1 for n in own for name in n.inputs if (c := graph.constants.get(name)))


def _no_signal(message: str, next_step: str, blocking: bool = True) -> Finding:
    severity = Severity.WARNING if blocking else Severity.NOTE
    return Finding(
        severity=severity,
        kind=Kind.NO_SIGNAL,
        culprit=Culprit.MODEL,
        inconclusive=blocking,
        message=message,
        next=next_step,
    )


def check_signal(lab: Lab) -> None:
    """Refuse a pass that proves nothing."""
    oracle, graph = lab.oracle, lab.source.graph
    cases = [case for case in oracle.reference if not case.extreme and any(case in t.outputs for t in lab.trials)]
    signals = {}
    for port in lab.source.outputs if cases else ():
        if port.name not in oracle.random:
            outputs = [oracle.reference[case][port.name] for case in cases]
            allowances = [_widest_used(lab, case, port.name) for case in cases]
            companions = [companion[port.name] for companion in lab.work.companions]
            signals[port.name] = signal.measure(outputs, allowances, companions, _is_batched(lab, port.name))
    live = [name for name, found in signals.items() if found.varies and found.width < 1]
    for name, found in signals.items():
        if name in live and (found.width <= signal.WIDE or lab.bench.options.tolerance):
            continue
        blocking = not live or name in live or _own_weights(graph, name, live)
        if found.varies and (lab.unit or not _settled_in_float64(lab, name, cases[found.best], found)):
            if lab.unit and name in live and _conversion_is_proved(lab, found):
                continue
            message = (
                f"Rounding alone could move {name} by {number(100 * found.width)}% of its spread "
                f"({found.spread:.2g}), so agreement proves little."
            )
            if name not in live:
                message = (
                    f"{name} barely depends on the inputs: it varies by {found.spread:.2g}, which rounding could hide."
                )
            hint = "compare both models' accuracy on your own data" if lab.unit else _MORE_SIGNAL
            lab.findings.append(_no_signal(message, hint, blocking))
        elif not found.varies and (name in graph.varying or not live):
            sample = oracle.reference[cases[0]][name]
            same = sample.size and dtype_name(sample) != STRING and (sample == sample.flat[0]).all()
            what = "is empty" if found.empty else f"is {number(float(real(sample).flat[0]))}" if same else "is the same"
            message = f"{name} {what} for every input, so agreement on it proves nothing."
            if found.tied:
                message = f"Rounding alone can change every value of {name}, so none could be compared."
            lab.findings.append(_no_signal(message, _MORE_SIGNAL, blocking))


_MORE_SIGNAL = "check a trained model, and give it real data with --inputs or its input range with --range"
# A converted file passes only if its noise is well below what the outputs mean.
MAX_CONVERTED_NOISE = 0.15


def _conversion_is_proved(lab: Lab, found: signal.Signal) -> bool:
    """Outputs within a coarse unit's noise could hide a fault, so every weight must have been found intact too."""
    report = lab.weights
    intact = report is not None and all(d.kind == "scaled" for d in report.differences)
    intact = (
        intact and report is not None and all(len(lab.source.graph.constants[n].shape) < 2 for n in report.unmatched)
    )
    return intact and found.width / lab.oracle_in(lab.unit).rule.second <= MAX_CONVERTED_NOISE


def _widest_used(lab: Lab, case: Case, key: str) -> Allowance:
    used = [lab.oracle_in(unit).used.get(case) for unit in dict.fromkeys([None, lab.unit])]
    return max((found[key] for found in used if found), key=lambda allowance: float(allowance.amount.sum()))


def _is_batched(lab: Lab, output: str) -> bool:
    """Whether the output's first axis follows the batch, so that its rows are answers to different inputs."""
    dynamic = [port.name for port in lab.source.inputs if (port.shape or (None,))[0] is None and port.shape != ()]
    reference = lab.oracle.reference
    return bool(dynamic) and all(
        out[output].shape[:1] == case.feeds[dynamic[0]].shape[:1] for case, out in reference.items()
    )


def _settled_in_float64(lab: Lab, name: str, case: Case, found: signal.Signal) -> bool:
    """Where float32 is too coarse to tell, float64 can clear the export, or convict it."""
    if lab.paired is None or lab.alone or not lab.paired.runnable or found.width >= 1 / signal.WIDE:
        return False
    try:
        deviations, allowances, exact = in_float64(lab, lab.paired, case)
    except Stopped:
        return False
    if name not in deviations:
        return False
    worst = deviations[name]
    if worst.agrees:
        return float(np.sqrt(np.mean(allowances[name].amount ** 2))) <= signal.WIDE * found.spread
    # ONNX's reference implementation has flaws of its own, so it convicts only where the runtimes are as far off.
    if exact and worst.error and worst.allowed and worst.error > signal.WIDE * found.spread:
        trials = [trial for trial in lab.trials if trial.paired is lab.paired and case in trial.outputs]
        errors = [
            abs(float(real(trial.outputs[case][name])[worst.index]) - float(worst.actual or 0)) for trial in trials
        ]
        if errors and min(errors) < worst.error / 2:
            lab.findings.append(
                Finding(
                    severity=Severity.ERROR,
                    kind=Kind.MISMATCH,
                    culprit=Culprit.EXPORT,
                    targets=tuple(map(str, trials)),
                    case=case.name,
                    message=f"In float64, where rounding cannot hide it, {name} of the export is {worst}.",
                )
            )
            return True
    return False


def compare_weights(lab: Lab) -> None:
    assert lab.paired is not None
    lab.bench.progress("comparing weights")
    source, file = lab.source, lab.paired.file
    ours = source.weights(weights.comparable(source.graph))
    theirs = weights.stored_weights(file.graph, file.weights(list(file.graph.constants)))
    lab.weights = weights.compare(source.graph, ours, file.graph, theirs, lab.unit)


def weight_findings(lab: Lab, outputs_agree: bool, has_signal: bool) -> list[Finding]:
    """Weights that no equivalent rewriting explains are errors even if no case shows them."""
    report = lab.weights
    if report is None or lab.paired is None:
        return []
    if report.stale and not (outputs_agree and has_signal):
        changed = [d for d in report.differences if d.kind == "different"]
        total = sum(
            len(lab.source.graph.constants[n].shape) > 1
            for n in {*report.matched, *report.unmatched, *(d.source for d in report.differences)}
        )
        count = sum(len(lab.source.graph.constants[d.source].shape) > 1 for d in changed)
        how_many = f"all {total}" if count == total > 1 else f"{count} of {total}"
        message = (
            f"The export is stale: it has the same layers, but {how_many} weight matrices differ ({_named(changed)})."
        )
        return [
            _weight_finding(
                lab, changed, Severity.ERROR, message, why="the two come from different trainings or checkpoints"
            )
        ]
    found = []
    for difference in report.differences:
        if difference.certain or (
            difference.kind == "different"
            and outputs_agree
            and not report.stale
            and len(lab.source.graph.constants[difference.source].shape) > 1
        ):
            severity = Severity.ERROR if difference.certain else Severity.WARNING
            message = f"The weight {_named([difference])} is {difference.detail} in the export"
            found.append(
                _weight_finding(
                    lab, [difference], severity, message + (", though no case shows it." if outputs_agree else ".")
                )
            )
    return found


def _named(differences: list[weights.Difference]) -> str:
    return listed((difference.source.removesuffix(":0") for difference in differences), 3)


def weight_layer(source: Subject, tensor: str) -> str | None:
    readers = [node for node in source.graph.descendants([tensor]) if not source.graph.varying.isdisjoint(node.inputs)]
    return source.layers.of(readers[0].name) if readers else None


def _weight_finding(
    lab: Lab, differences: list[weights.Difference], severity: Severity, message: str, why: str | None = None
) -> Finding:
    assert lab.paired is not None
    stored = {difference.file for difference in differences}
    nodes = [node for node in lab.paired.file.graph.walk() if not stored.isdisjoint(node.inputs) and not node.bodies]
    ours = [node.op for d in differences for node in lab.source.graph.consumers.get(d.source, ())]
    return Finding(
        severity=severity,
        kind=Kind.WEIGHTS,
        culprit=Culprit.EXPORT,
        layer=weight_layer(lab.source, differences[0].source) if len(differences) == 1 else None,
        nodes=tuple(node.name for node in nodes),
        ops=tuple(dict.fromkeys([node.op for node in nodes] + ours)),
        message=message,
        why=why,
        next="export the model again",
    )


def expectations(source: Subject) -> list[Invariant]:
    return [
        Invariant(
            require_port(name, source.outputs, "--expect", "output of the model").name,
            "range",
            low=low,
            high=high,
            expected=True,
        )
        for name, (low, high) in source.bench.options.expect.items()
    ]


def breaches(
    lab: Lab, invariant: Invariant, results: dict[Case, Outputs] | dict[Case, dict[str, np.ndarray]]
) -> Iterator[tuple[Case, Violation]]:
    coarsest = lab.oracle_in(lab.unit).coarsest
    for case, outputs in results.items():
        for key, array in outputs.items():
            if output_of(key) == invariant.output and not (case.extreme and invariant.expected):
                if invariant.kind == "finite" and isinstance(array, np.ndarray) and not np.isfinite(real(array)).all():
                    # Where rounding alone can overflow, the reference being finite proves nothing.
                    allowance = lab.oracle.allowances(case, 2)[key]
                    if (
                        invariant.output in lab.oracle.random
                        or deviation(array, lab.work.reference[case][key], allowance).agrees
                    ):
                        continue
                if found := invariants.violation(invariant, array, lab.work.reference[case][key], coarsest):
                    yield case, found


def invariant_findings(lab: Lab) -> list[Finding]:
    """One finding for each broken invariant. It takes its culprit from the diagnosis of the same targets."""
    found = []
    for invariant in lab.invariants:
        own = list(breaches(lab, invariant, lab.work.reference)) if invariant.expected else []
        broken = {trial: cases for trial in lab.trials if (cases := list(breaches(lab, invariant, trial.outputs)))}
        if lab.unit == "int8" and not invariant.expected:  # a quantised softmax is off by its step
            broken = {trial: cases for trial, cases in broken.items() if trial.failing_case or not trial.paired}
        if not own and not broken:
            continue
        shown = own or [item for cases in broken.values() for item in cases]
        case, violation = min(shown, key=lambda item: (item[0].extreme, item[0].stretched, not item[0].given))
        names = ["the source itself"] if own else list(map(str, broken))
        blamed = [
            f
            for f in lab.findings
            if f.kind is not Kind.INVARIANT and set(f.targets) & set(names) and f.severity is not Severity.NOTE
        ]
        # A range that the user expects of real data says nothing of inputs on a scale that xrt guessed.
        soft = case.extreme or (case.stretched and (invariant.expected or all(trial.soft for trial in broken)))
        promise = f"the source's {invariant.op}" if invariant.op else "--expect" if invariant.expected else None
        found.append(
            Finding(
                severity=Severity.WARNING if soft else Severity.ERROR,
                kind=Kind.INVARIANT,
                culprit=Culprit.MODEL if own else blamed[0].culprit if blamed else Culprit.UNKNOWN,
                targets=tuple(map(str, broken)),
                layer=lab.source.layers.of(invariant.node) if invariant.node else None,
                ops=(invariant.op,) if invariant.op else (),
                case=case.name,
                message=f"In {listed(names)}, {invariant.output} has {violation.describe(invariant)}"
                + (f", which {promise} rules out." if promise else "."),
            )
        )
    return found


def check_properties(lab: Lab) -> list[Finding]:
    """Note the source's properties that every target kept, and report those that one broke."""
    found = []
    trials = [trial for trial in lab.trials if trial.outputs and not lab.oracle.random]
    for twin in properties.of_source(lab.work.twins, lab.work.reference) if trials else ():
        tested = [trial for trial in trials if twin.base in trial.outputs and twin.variant in trial.outputs]
        # A target that agrees with the source on both cases has the property as surely as the source does.
        broken = [t for t in tested if t.failing_case and not twin.holds(t.outputs, lab.oracle_for(t))]
        if len(tested) == len(trials) and not any(trial.failing_case for trial in trials):
            lab.properties.append(twin.claim)
        if broken:
            blamed = [f.culprit for f in lab.findings if set(f.targets) & set(map(str, broken))]
            found.append(
                Finding(
                    severity=Severity.WARNING if all(trial.soft for trial in broken) else Severity.ERROR,
                    kind=Kind.NONDETERMINISTIC if twin.claim == properties.REPEATS else Kind.INVARIANT,
                    culprit=blamed[0] if blamed else Culprit.UNKNOWN,
                    targets=tuple(map(str, broken)),
                    case=twin.variant.name,
                    message=f"In the source, {twin.claim}; in {listed(broken)}, that does not hold.",
                )
            )
    shapes = [{tuple(array.shape for array in case.feeds.values()) for case in trial.outputs} for trial in trials]
    if shapes and all(len(each) > 1 for each in shapes) and not any(t.failing_case or t.stops for t in trials):
        lab.properties.append(properties.SIZES)
    return found


def source_findings(lab: Lab) -> list[Finding]:
    """What the user's own data shows about the source: NaN from finite inputs, or other outputs than were stored."""
    found = []
    for case, outputs in lab.work.reference.items():
        finite = all(not is_float(dtype_name(a)) or np.isfinite(a).all() for a in case.feeds.values())
        broken = [key for key, a in outputs.items() if is_float(dtype_name(a)) and np.isnan(a).any()]
        if finite and broken and not case.extreme and not any(f.kind is Kind.INVARIANT for f in found):
            count = sum(int(np.isnan(outputs[key]).sum()) for key in broken)
            message = (
                f"The source itself gives NaN in {counted(count, 'element')} of {listed(broken)}, on finite inputs."
            )
            found.append(
                Finding(
                    severity=Severity.WARNING,
                    kind=Kind.INVARIANT,
                    culprit=Culprit.MODEL,
                    case=case.name,
                    message=message,
                )
            )
        stored = {name: _shaped_like(array, outputs[name]) for name, array in case.stored.items()}
        for name, slack in case.stored_slack.items():
            if stored[name].shape == outputs[name].shape:
                slack = slack.reshape(stored[name].shape)
                stored[name] = np.clip(outputs[name], stored[name] - slack, stored[name] + slack)
        if stored and not any(f.kind is Kind.MISMATCH for f in found) and not lab.oracle.agrees(case, stored):
            name, worst = max(lab.oracle.compare(case, stored, 2).items(), key=lambda item: item[1].score)
            found.append(
                Finding(
                    severity=Severity.ERROR,
                    kind=Kind.MISMATCH,
                    culprit=Culprit.UNKNOWN,
                    case=case.name,
                    message=f"The output {name} stored in {case.name} is {worst}.",
                    next="if the model has changed on purpose, store its outputs again",
                )
            )
    return found


def _shaped_like(stored: np.ndarray, output: np.ndarray) -> np.ndarray:
    return stored.reshape(output.shape) if stored.squeeze().shape == output.squeeze().shape else stored
