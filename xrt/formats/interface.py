"""How a paired file's inputs and outputs differ from its source's."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

from xrt.core.cases import Port, shape_text
from xrt.core.findings import of_file
from xrt.core.report import Finding, Severity
from xrt.core.wording import listed
from xrt.formats.paired import Paired
from xrt.formats.pairing import Link


def findings(paired: Paired, shaped: Collection[str]) -> list[Finding]:
    """`shaped` are the inputs whose shapes the user fixed."""
    inputs, outputs, found = paired.inputs, paired.outputs, []
    if inputs.extra:
        found.append(of_file.extra_inputs([*map(str, inputs.extra)], bool(inputs.missing)))
    if outputs.missing:
        found.append(of_file.missing_outputs([*map(str, outputs.missing)]))
    used = {name for node in paired.source.graph.nodes for name in node.inputs}
    found += [of_file.missing_input(str(port), port.name in used) for port in inputs.missing]
    found += [finding for link in paired.links for finding in _of_link(paired, link, shaped)]
    if outputs.extra:
        found.append(of_file.extra_outputs([*map(str, outputs.extra)]))
    if renamed := [link for link in paired.links if link.perm or link.source.name != link.onnx.name]:
        found.append(of_file.paired([(k.source.name, k.onnx.name, k.how, bool(k.perm)) for k in renamed]))
    return found + list(_order(paired))


def _held(port: Port) -> str:
    return " of ".join([*port.held_in, port.dtype]) + (f" with the keys {listed(port.keys, 8)}" if port.keys else "")


def _of_link(paired: Paired, link: Link, shaped: Collection[str]) -> Iterator[Finding]:
    ours, theirs = link.source, dataclasses.replace(link.onnx, shape=link.shape_as_source)
    if (ours.held_in, ours.keys) != (theirs.held_in, theirs.keys):
        yield of_file.port_type(theirs.name, _held(theirs), _held(ours), converted=False)
    elif ours.dtype != theirs.dtype and theirs.dtype != "undefined":
        yield of_file.port_type(theirs.name, theirs.dtype, ours.dtype, converted=theirs.dtype == paired.unit)
    if link not in paired.inputs.links:
        return
    shapes = shape_text(link.onnx.shape), shape_text(ours.shape)
    if not ours.accepts(theirs.shape):
        yield of_file.port_shape(theirs.name, *shapes)
    elif pinned := paired.pinned_sizes().get(ours.name):
        intended = ours.name in shaped or paired.source.session.options.only_inputs
        flag = f"--shape {ours.name}={','.join(str(size or 1) for size in pinned)}"
        yield of_file.fixed_size(theirs.name, *shapes, None if intended else flag)


def _in_order(links: Sequence[Link], ports: Sequence[Port], of_source: bool) -> list[Link]:
    return sorted(links, key=lambda link: ports.index(link.source if of_source else link.onnx))


def _order(paired: Paired) -> Iterator[Finding]:
    """Some runtimes know ports only by position. It is a warning if the source's order would run without an error."""
    source, file, moved = paired.source, paired.file, {}
    for side, links in (("inputs", paired.inputs.links), ("outputs", paired.outputs.links)):
        ours, theirs = _in_order(links, getattr(source, side), True), _in_order(links, getattr(file, side), False)
        if ours != theirs and source.ordered:
            moved[side] = list(zip(ours, theirs))
    if pairs := [pair for each in moved.values() for pair in each]:
        finding = of_file.port_order(
            " and ".join(moved), [a.source.name for a, _ in pairs], [b.onnx.name for _, b in pairs]
        )
        silent = any(
            all(a.source.dtype == b.source.dtype and a.source.accepts(b.source.shape) for a, b in each)
            for each in moved.values()
        )
        yield finding if silent else finding.but(severity=Severity.NOTE)
