"""Findings about what a target did: wrong values, refusals, rounding, and plugins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xrt.core.findings import coded, doubt, error, note, warning, with_evidence
from xrt.core.installation import Plugin
from xrt.core.report import Culprit, Finding, Kind
from xrt.core.wording import listed

UNKNOWN, PLUGIN = Culprit.UNKNOWN, Culprit.PLUGIN


def _stop_kind(crashed: bool) -> Kind:
    return Kind.CRASH if crashed else Kind.CANNOT_RUN


def only_on_extremes(finding: Finding) -> Finding:
    return with_evidence(finding, extreme=True).but(message=f"{finding.message} This shows only on extreme inputs.")


def in_releases(finding: Finding, wrong: Sequence[str], right: Sequence[str], spans: str) -> Finding:
    verb = "is wrong" if finding.kind is Kind.MISMATCH and finding.code != "releases-differ" else "does so"
    finding = with_evidence(finding, releases={"wrong": wrong, "right": right})
    return finding.but(message=f"{finding.message} It {verb} in {spans}.")


@coded
def wrong_output(target: str, output: str, deviation: str, of_type: bool) -> Finding:
    """An output differs from the reference, and no node was found at fault."""
    return error(Kind.INTERFACE if of_type else Kind.MISMATCH, UNKNOWN, f"In {target}, {output} has {deviation}.")


@coded
def refuses_model(target: str, crashed: bool, message: str, case: str | None) -> Finding:
    """A target refuses the model or crashes on it, and no node was found at fault."""
    what = ("crashed" if crashed else "refuses the model") + (f" on case {case}" if case else "")
    return error(_stop_kind(crashed), UNKNOWN, f"{target} {what}: {message}.")


@coded
def refuses_nodes(target: str, crashed: bool, message: str, nodes: str) -> Finding:
    """A target refuses some nodes, or crashes on them."""
    return error(_stop_kind(crashed), UNKNOWN, f"{target} {'crashes on' if crashed else 'refuses'} {nodes}: {message}.")


@coded
def too_new(target: str, what: str, version: int, older: int, runtime: str) -> Finding:
    """A target does not read the file's opset or IR version."""
    return error(
        Kind.CANNOT_RUN,
        UNKNOWN,
        f"{target} does not support the file's {what}, {version}.",
        why=f"the same graph runs when it is marked as {what} {older}",
        next=f"export it with {what} {older}, or upgrade {runtime}",
    )


@coded
def killed(who: str, message: str) -> Finding:
    """A process was killed or ran out of memory, which is nobody's fault."""
    advice = "run it again with more free memory, or with smaller inputs (--shape)"
    return doubt(Kind.CRASH, UNKNOWN, f"{who} gave no answer: {message}.", next=advice)


@coded
def wrong_kernel(runtime: str, nodes: str, culprit: Culprit, device: str | None = None) -> Finding:
    """A runtime computes some nodes wrongly."""
    return error(Kind.MISMATCH, culprit, f"{runtime} computes {nodes} wrongly{f' on {device}' if device else ''}.")


@coded
def kernel_differs_from_source(runtime: str, ops: Sequence[str], place: str, culprit: Culprit) -> Finding:
    """The same, found by holding the file against its source."""
    return error(Kind.MISMATCH, culprit, f"{runtime}'s {listed(ops)} is wrong in {place}.")


@coded
def wrong_optimisation(what: str, nodes: str, culprit: Culprit, fused: Sequence[str], says: str | None) -> Finding:
    """Some nodes are right once a pass, a compiler or a fast kernel is turned off."""
    into = f", which it fuses into {listed(fused)}" if fused else ""
    message = says.replace("{}", nodes) if says else f"{what} changes the result of {nodes}{into}"
    return error(Kind.MISMATCH, culprit, f"{message}.")


@coded
def runtimes_differ(first: str, second: str, nodes: str) -> Finding:
    """Two runtimes differ on some nodes, and nothing settles which is right."""
    advice = "compare the repro's two results with the op's definition in the ONNX specification"
    return error(Kind.MISMATCH, UNKNOWN, f"{first} and {second} differ on {nodes}.", next=advice)


@coded
def releases_differ(runtime: str, installed: str, nodes: str, culprit: Culprit) -> Finding:
    """Two releases of one runtime differ on some nodes, and nothing else settles which is right."""
    why = "the file has no source, so the installed release is its reference"
    return error(Kind.MISMATCH, culprit, f"{runtime} computes {nodes} otherwise than its release {installed}.", why=why)


@coded
def file_or_runtime(runtime: str, ops: Sequence[str]) -> Finding:
    """Some nodes differ from the source, and nothing settles whether the file or the runtime is wrong."""
    message = (
        f"{runtime}'s {listed(ops)} differs from the source, and no other runtime settles whether the file is right."
    )
    return error(Kind.MISMATCH, UNKNOWN, message, next="run the repro's model.onnx in the runtime that you will ship")


def _differs(target: str, output: str, error: float | None, wrong: int) -> str:
    size = f"by {error:.2g} at worst" if error is not None else f"in {wrong} elements"
    return f"{target} differs from the reference on {output} {size}."


@coded
def rounding(target: str, output: str, error: float | None, wrong: int) -> Finding:
    """A difference that is only rounding."""
    cause = "Every op is right on its own inputs, so this is rounding that adds up on one side."
    return note(Kind.PRECISION, UNKNOWN, f"{_differs(target, output, error, wrong)} {cause}")


@coded
def half_precision(target: str, output: str, error: float | None, wrong: int) -> Finding:
    """A difference on a device that computes in float16."""
    message = f"{_differs(target, output, error, wrong)} That fits float16, in which this device computes."
    return warning(Kind.PRECISION, UNKNOWN, message, next="use the CPU provider if that matters")


@coded
def chosen_precision(target: str, output: str, error: float | None, wrong: int, dtype: str) -> Finding:
    """A difference that goes when a runtime is told to keep to float32."""
    cause = f"It computes in {dtype} on this processor without being asked, and agrees in float32."
    return warning(Kind.PRECISION, UNKNOWN, f"{_differs(target, output, error, wrong)} {cause}")


@coded
def narrow_by_design(target: str, dtype: str, error: float, effect: str | None) -> Finding:
    """A target was asked to compute in a narrower type, and is judged in that type."""
    cost = f"; {effect}" if effect else ""
    return note(Kind.PRECISION, UNKNOWN, f"{target} is judged in {dtype}: it is off by up to {error:.2g}{cost}.")


@coded
def out_of_range(target: str, nodes: str, dtype: str, value: float) -> Finding:
    """Some nodes work with a value that a target's narrower type cannot hold."""
    message = f"{nodes} works with {value:.3g}, which {dtype} cannot hold, so {target} is wrong there."
    return error(Kind.PRECISION, Culprit.MODEL, message, next="keep these nodes in float32, or rescale their values")


@coded
def tf32(target: str, output: str, error: float | None, wrong: int, setting: str) -> Finding:
    """A difference that goes when TF32 is turned off."""
    cause = "TF32 explains it: the error fits its 10-bit mantissa, and turning it off restores agreement."
    message = f"{_differs(target, output, error, wrong)} {cause}"
    return warning(Kind.PRECISION, UNKNOWN, message, next=f"to turn TF32 off: {setting}")


def _off(*plugins: Plugin) -> str:
    return f"turn it off: {listed(plugin.switch for plugin in plugins)}"


@coded
def plugin_stops_import(plugins: Sequence[Plugin], crashed: bool, message: str) -> Finding:
    """TensorFlow does not import with these plugins."""
    who = f"The plugin {plugins[0]} stops" if len(plugins) == 1 else f"Loaded together, {listed(plugins)} stop"
    message = f"{who} TensorFlow from importing: {message}. The check ran without it."
    return error(_stop_kind(crashed), PLUGIN, message, next=_off(*plugins))


@coded
def plugin_stops_converter(plugin: Plugin, message: str) -> Finding:
    """The converter fails while a plugin is loaded."""
    message = f"The plugin {plugin} corrupts the export: with it loaded, the converter fails ({message})."
    return error(Kind.INVALID_GRAPH, PLUGIN, message, next=_off(plugin))


@coded
def plugin_leaves_ops(plugin: Plugin, ops: Sequence[str]) -> Finding:
    """A plugin leaves its own ops in an export."""
    message = f"The plugin {plugin} corrupts the export: it leaves its own ops in the file ({listed(ops)})."
    return error(Kind.INVALID_GRAPH, PLUGIN, message, ops=tuple(ops), next=_off(plugin))


@coded
def plugin_corrupts_export(plugin: Plugin, fault: Finding) -> Finding:
    """An export is wrong only if it is made while a plugin is loaded."""
    return fault.but(
        culprit=PLUGIN,
        message=f"The plugin {plugin} corrupts the export. {fault.message}",
        why="the same export is right in a process without the plugin" + (f"; {fault.why}" if fault.why else ""),
        next=f"xrt's own export was made without it; for your own, {_off(plugin)}",
    )


@coded
def plugin_corrupts_nodes(plugin: Plugin, nodes: str) -> Finding:
    """TensorFlow computes some nodes wrongly only while a plugin is loaded."""
    message = f"The plugin {plugin} corrupts TensorFlow's own answer, at {nodes}."
    why = "the same nodes are right in a process without the plugin"
    return error(Kind.MISMATCH, PLUGIN, message, why=why, next=_off(plugin))


@coded
def plugin_corrupts_answer(plugin: Plugin, fault: Finding) -> Finding:
    """The same, where no node was found at fault."""
    message = f"The plugin {plugin} corrupts TensorFlow's own answer. {fault.message}"
    return fault.but(culprit=PLUGIN, message=message, next=_off(plugin))


@coded
def plugin_breaks_run(plugin: Plugin, of_export: bool, fault: Finding) -> Finding:
    """A run stops only while a plugin is loaded."""
    side = "the export" if of_export else "TensorFlow's own run"
    return fault.but(culprit=PLUGIN, message=f"The plugin {plugin} breaks {side}. {fault.message}", next=_off(plugin))


@coded
def race(
    runtime: str, ops: Sequence[str], place: str, shapes: Mapping[str, Sequence[int]], culprit: Culprit
) -> Finding:
    """With threads on, the same large operands give different results from run to run."""
    message = f"In {place}, {runtime}'s {listed(ops, 3)} varies from run to run when an index is much repeated."
    inputs = listed((f"{name} {list(shape)}" for name, shape in shapes.items()), 3)
    seen = f"the file gave two answers for one input, of {inputs}" if shapes else "it did so alone, on large operands"
    advice = "run it on one thread, or use xrt's own export, which writes float32 sums as a ScatterElements"
    return (error if shapes else warning)(Kind.NONDETERMINISTIC, culprit, message, why=seen, next=advice)


@coded
def planned_each_call(target: str, state: str, culprit: Culprit) -> Finding:
    """A runtime needs concrete shapes, and a state changes its size on every call."""
    message = f"{target} needs concrete shapes, and {state} changes its size on every call, so each call plans anew."
    return warning(
        Kind.INTERFACE, culprit, message, next="give the cache a fixed size, and write to it with slice_update"
    )
