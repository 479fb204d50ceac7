"""Decide between two implementations that differ on a few nodes: by experiment if possible, and by witnesses if not."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from xrt.core import targets
from xrt.core.errors import Stopped
from xrt.core.report import Culprit
from xrt.core.targets import Target
from xrt.core.tensors import Array, Tensors
from xrt.core.wording import listed
from xrt.diagnose.taps import step
from xrt.formats.onnx.edits import without_attribute
from xrt.formats.onnx.model import OnnxModel
from xrt.judge.standard import Outcome
from xrt.sources.subject import OnnxFile

# ONNX's reference implementation. It is one more witness, not an oracle.
REFERENCE = None
Witness = Target | None
Same = Callable[[Array | None, Array], bool]
# An edited node is another function with other rounding, so closing the gap this many times over counts as reproducing.
CLOSED = 1000
# Attributes that the specification gives an effect and `onnx.reference` does not. A test holds this to the library.
IGNORED_BY_REFERENCE = {
    "LSTM": ("activations", "clip", "input_forget"),
    "GRU": ("activations", "clip"),
    "RNN": ("clip",),
}


def name_of(witness: Witness) -> str:
    return witness.runtime.title if witness else "ONNX's reference implementation"


def runtimes_beside(outcome: Outcome, *parties: Witness) -> list[Target]:
    """One plain target of each other family that is a default, is installed as a witness, or that the user runs."""
    present = [target for target in targets.everything() if target.runtime.witness]
    known = [
        *targets.defaults(),
        *present,
        *(trial.target for trial in outcome.file_trials if not trial.target.missing),
    ]
    by_family = {target.family: target.plain() for target in reversed(known) if target.reads_onnx}
    return [target for family, target in sorted(by_family.items()) if all(not p or p.family != family for p in parties)]


def _gap(first: Array | None, second: Array) -> float:
    if first is None or first.shape != second.shape or second.dtype.kind != "f":
        return math.inf
    return float(np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf).max(initial=0))


@dataclass(frozen=True)
class Ruling:
    """`wrong` is the party at fault, if the culprit is one of them."""

    culprit: Culprit
    why: str | None = None
    wrong: Witness = None


@dataclass(frozen=True)
class Ignored:
    """One party's result does not depend on an attribute, and the other gives that result once it is deleted."""

    text: str
    # Whether the attribute is known to have an effect on these operands. If it should have none, the other is wrong.
    matters: bool


@dataclass(frozen=True)
class Hearing:
    """A small model with one output, and a test of whether two results for it are the same."""

    outcome: Outcome
    file: OnnxFile
    feeds: Tensors
    same: Same
    _results: dict[Witness, Array | None] = field(default_factory=dict)

    def result(self, witness: Witness) -> Array | None:
        if witness not in self._results:
            self._results[witness] = self._run(witness, self.file.model)
        return self._results[witness]

    def _run(self, witness: Witness, model: OnnxModel) -> Array | None:
        output = model.graph.outputs[0]
        with contextlib.suppress(Stopped):
            if witness is None:
                return step(self.file, model, self.feeds, [output], "reference")[output]
            with self.file.over(model).runner(witness, part=True) as runner:
                return runner.once(self.feeds, [output])[output]
        return None

    def giving(self, value: Array | None, *parties: Witness) -> list[Witness]:
        """The witnesses, of no party's family, whose result is `value`."""
        others = [*runtimes_beside(self.outcome, *parties), *[REFERENCE] * (REFERENCE not in parties)]
        return [witness for witness in others if value is not None and self.same(self.result(witness), value)]

    def _ignored(self, suspect: Witness, other: Witness) -> Iterator[Ignored]:
        theirs, before = self.result(suspect), self.result(other)
        if theirs is None or before is None or self.same(before, theirs):
            return
        near = _gap(before, theirs) / CLOSED
        for node in self.file.graph.nodes:
            for key in node.attrs:
                edited = without_attribute(self.file.model, node.name, key)
                results = (self._run(party, edited) for party in (other, suspect))
                if all(self.same(result, theirs) or _gap(result, theirs) < near for result in results):
                    matters = key in IGNORED_BY_REFERENCE.get(node.op, ()) or self._moves_reference(edited, theirs)
                    yield Ignored(f"the {key} attribute of {node.op}", matters)

    def _moves_reference(self, edited: OnnxModel, theirs: Array) -> bool:
        whole = self.result(REFERENCE)
        return whole is not None and not self.same(whole, theirs) and self.same(self._run(REFERENCE, edited), theirs)

    def ignored(self, suspect: Witness, other: Witness) -> Ignored | None:
        return max(self._ignored(suspect, other), key=lambda found: found.matters, default=None)

    def rule(self, suspect: Target, holder: Witness, sourced: bool) -> Ruling:
        """`suspect` differs from `holder`, which gives the source's values if there is a source."""
        if holder and holder.family == suspect.family:
            return self._between_releases(suspect, holder, sourced)
        first, second = self.ignored(suspect, holder), self.ignored(holder, suspect)
        if first and first.matters:
            why = f"it ignores {first.text}: deleting that makes {name_of(holder)} give {name_of(suspect)}'s values"
            return Ruling(suspect.culprit, why, suspect)
        if second and second.matters:
            names = name_of(holder), name_of(suspect)
            why = f"{names[0]} ignores {second.text}: deleting that makes {names[1]} give {names[0]}'s values"
            return Ruling(holder.culprit, why, holder) if holder and not sourced else Ruling(Culprit.EXPORT, why)
        if sourced:
            return self._with_source(suspect, holder, first)
        return self._alone(suspect, holder, reacting=holder if first else suspect if second else None)

    def _between_releases(self, suspect: Target, holder: Target, sourced: bool) -> Ruling:
        """The installed release is never convicted by a vote, as witnesses may have copied the older one's fault."""
        if sourced:
            return Ruling(
                suspect.culprit, "the installed release gives the source's values from the same file", suspect
            )
        backing, against = (self.giving(self.result(party), holder) for party in (holder, suspect))
        if not backing or against:
            return Ruling(Culprit.UNKNOWN)
        why = f"{listed(['the installed release', *map(name_of, backing)])} agree on these nodes"
        return Ruling(suspect.culprit, why, suspect)

    def _with_source(self, suspect: Target, holder: Witness, ignored: Ignored | None) -> Ruling:
        """A runtime that gives the source's values speaks for the file, unless another sides with the suspect."""
        backing, against = (self.giving(self.result(party), suspect, holder) for party in (holder, suspect))
        right = [holder, *backing]
        if any(right) and (backing or ignored or not against):
            give = "both give" if len(right) == 2 else "all give" if backing else "gives"
            why = f"{listed(map(name_of, right))} {give} the source's values from the same file"
            return Ruling(suspect.culprit, why, suspect)
        if not any(right) and any(against):
            return Ruling(Culprit.EXPORT)
        return Ruling(Culprit.UNKNOWN, _sides((holder, *backing), (suspect, *against), "the source's values"))

    def _alone(self, suspect: Target, holder: Witness, reacting: Witness) -> Ruling:
        """A party that alone reacts to an attribute may be the only one to implement it, so no vote convicts it."""
        sides = {party: self.giving(self.result(party), suspect, holder) for party in (holder, suspect)}
        for right, wrong in ((holder, suspect), (suspect, holder)):
            if wrong and wrong != reacting and _outweigh(sides[right], sides[wrong]):
                why = f"{listed(map(name_of, [right, *sides[right]]))} agree on these nodes, given the same operands"
                return Ruling(wrong.culprit, why, wrong)
        return Ruling(Culprit.UNKNOWN, _sides((holder, *sides[holder]), (suspect, *sides[suspect]), "one result"))


def _outweigh(backing: Sequence[Witness], against: Sequence[Witness]) -> bool:
    """The optional runtimes share many faults, so one alone neither convicts nor, when outnumbered, acquits."""
    optional = [[witness for witness in side if witness and witness.runtime.witness] for side in (backing, against)]
    enough = len(backing) > min(len(optional[0]), 1)
    return enough and len(against) == len(optional[1]) < len(backing)


def _sides(first: Sequence[Witness], second: Sequence[Witness], what: str) -> str:
    names = [listed(map(name_of, side)) for side in (first, second)]
    return f"on these nodes {names[0]} {'give' if first[1:] else 'gives'} {what}, and {names[1]} another"
