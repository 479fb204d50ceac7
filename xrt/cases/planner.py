"""Choose the cases: the user's, then generated ones that the source accepts, then ones aimed at what those missed."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from xrt.cases import domains, generate, production
from xrt.cases.casebook import GUESS_SECONDS, Casebook, Casework, float_outputs
from xrt.cases.coverage import Coverage
from xrt.cases.domains import Domain
from xrt.cases.extras import Extras
from xrt.cases.frames import find_frame
from xrt.cases.generate import NORMAL, PIXELS, SMALL, UNIT, WIDE, Generator, Sizes, Style
from xrt.cases.given import read_given
from xrt.cases.growth import elements
from xrt.cases.production import Counterpart
from xrt.cases.spread import is_faint
from xrt.cases.start import find_start
from xrt.cases.twins import MASKS, REPEATS, ROWS, Twin
from xrt.core.cases import Case, require_port
from xrt.core.errors import Stopped, UsageError
from xrt.core.tensors import Array, dtype_name, is_float
from xrt.core.wording import gist
from xrt.readers import files
from xrt.readers.fit import fixed_value
from xrt.readers.labels import read_labels
from xrt.sources.subject import Subject

Shapes = Mapping[str, tuple[int, ...]]
# In the work units of `casework`: a fraction of a second of one runtime.
BUDGET = 4e9
THOROUGH_FACTOR = 8
# Cases aimed at special values and sizes may cost this share of the budget, or of the other cases if that is more.
# A file from elsewhere gets more, as it may come from another version of the model.
EXTRA_SHARE, FOREIGN_EXTRA_SHARE = 0.12, 1.0
MIN_ROWS, MAX_ROWS = 6, 160
MAX_STATIC_CASES = 12
# Cases aimed at table rows may cost this many budgets, in at most this many cases of this many rows.
AIMED_BUDGETS, MAX_AIMED_CASES, MAX_AIMED_ROWS = 8, 48, 4096
_SCALES_UP = (Style("random values of size 64", 64), Style("random values of size 4096", 4096))
_STIRRING = (PIXELS, WIDE, SMALL, PIXELS, UNIT, PIXELS)
_FRAMED = (
    Style("the scale that it normalises", padded=True, special="framed"),
    Style("three times the scale that it normalises", 3, special="framed"),
)
_POSITIVE = (
    Style("random values from 0 to 4", 4, uniform=True),
    Style("random values from 0 to 0.1", 0.1, uniform=True),
)
_THOROUGH = (
    Style("values that tie", 2, special="ties"),
    Style("constant rows", special="constant", distinct=1),
    Style("signed zeros", special="zeros"),
    Style("random values of size 0.0001", 1e-4, special="beyond"),
    Style("random values of size 100", 100, special="beyond"),
    Style("random values of size 10000", 1e4, special="beyond"),
    Style("NaN and infinity", special="non-finite"),
)


def user_shapes(source: Subject) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, shape in source.session.options.shape.items():
        port = require_port(name, source.inputs, "--shape", "input of the model")
        if not port.accepts(shape):
            raise UsageError(
                f"--shape {name}={','.join(map(str, shape))} does not fit {port}.", "Change only its dynamic sizes."
            )
        generate.require_sane(port.name, shape)
        shapes[port.name] = tuple(shape)
    return shapes


class Planner:
    """Reads and checks the user's options and data when it is made; `run` then works through the source."""

    def __init__(self, source: Subject) -> None:
        self._source, self._options = source, source.session.options
        options, inputs = self._options, source.inputs
        self.shapes = user_shapes(source)
        bounds = {require_port(n, inputs, "--range", "input of the model").name: r for n, r in options.range.items()}
        self._fixed: dict[str, Array] = {}
        for name, items in options.value.items():
            port = require_port(name, inputs, "--value", "input of the model")
            self._fixed[port.name] = fixed_value(items, port, self.shapes.get(port.name))
        self._given = read_given(
            source,
            lambda ports, start: files.read(
                options.inputs, ports, source.outputs, {**start, **self._fixed}, bounds, self.shapes
            ),
        )
        self.work = Casework(Coverage(source.graph), notes=list(dict.fromkeys(self._given.notes)))
        self.work.labels = read_labels(options.labels) if options.labels else None
        self._inferred = {p.name: domains.from_graph(source.graph, p, inputs, source.vocabularies) for p in inputs}
        for port in inputs:
            samples = [feeds[port.name] for case in self._given.cases for feeds in case.calls]
            limits, value = bounds.get(port.name), self._fixed.get(port.name)
            found = domains.refine(self._inferred[port.name], port, samples, limits, value)
            if found.whole and found.origin == "--range" and math.ceil(max(found.low, -1e18)) > found.high:
                raise UsageError(
                    f"--range {port.name} holds no whole number.", f"Widen it: {port.name} takes integers."
                )
            self.work.domains[port.name] = found
        self._book = Casebook(source, self.work, len(self._given.cases) + 1)

    def run(
        self, pinned: Sizes, file: Counterpart | None = None, most_rows: Callable[[Shapes], int] | None = None
    ) -> Casework:
        """`pinned` are sizes that the ONNX file has fixed. Raises `Stopped` if the source cannot run at all."""
        self._book.reference.load()
        for case in self._given.cases:
            self._add_given(
                dataclasses.replace(case, calls=case.calls if case.calls[1:] else case.calls * self._book.calls)
            )
        given = {name: tuple(array.shape) for name, array in self._fixed.items()}
        pinned = {**pinned, **given, **self.shapes}
        if not self._options.only_inputs and len(self._fixed) < len(self._source.inputs):
            self._add_generated(pinned, file, most_rows)
        elif not self.work.reference:
            self._add_given(Case("--value", (self._fixed,) * self._book.calls, given=True))
        self._add_companions()
        self._book.close()
        return self.work

    def _add_given(self, case: Case) -> None:
        try:
            self.work.reference[case] = self._source.run_case(self._book.reference, case)
        except Stopped as stop:
            if stop.blameless:
                raise
            remedy = self._source.remedy(stop.message)
            advice = f"To run it, {remedy}." if remedy else "Check its shapes and values."
            raise UsageError(f"The model itself rejects {case.name}: {gist(stop.message)}.", advice) from stop
        self._book.survey(case)

    def _candidate_sizes(self, pinned: Sizes) -> list[Sizes]:
        source = self._source
        hints = {port.name: domains.size_hints(source.graph, port) for port in source.inputs}
        candidates = list(generate.candidate_sizes(source.inputs, pinned, hints))
        for case in self._given.cases[:1]:  # the user's own sizes are known to work
            own = {
                p.name: pinned.get(p.name) or ((None, *shape[1:]) if (p.shape or shape)[:1] == (None,) else shape)
                for p in source.inputs
                for shape in [case.feeds[p.name].shape]
            }
            candidates = [own, *(sizes for sizes in candidates if sizes != own)]
        return candidates

    def _add_generated(
        self, pinned: Sizes, file: Counterpart | None, most_rows: Callable[[Shapes], int] | None
    ) -> None:
        candidates = self._candidate_sizes(pinned)
        if most_rows and candidates:
            self._book.limit_rows(most_rows(generate.with_batch(candidates[0], 1)))
        if (start := find_start(self._book, self._source.graph, candidates)) is None:
            return
        sizes, others, first = start.sizes, start.others, start.case
        budget = BUDGET * (THOROUGH_FACTOR if self._options.thorough else 1)
        rows = int(min(max(budget / max(self._book.row_work, 1), MIN_ROWS), MAX_ROWS))
        batched = any(shape[:1] == (None,) for shape in sizes.values())
        roomy = rows >= 4 * MIN_ROWS
        self._add_ordinary(sizes, first, self._plan(rows, roomy, batched, budget), batched)
        self._add_framed(sizes, first, max(1, rows // 4), roomy)
        self._add_twins(first)
        if any(case.extreme for case in self.work.cases) or any(d.positive for d in self.work.domains.values()):
            for style in _POSITIVE:
                self._book.draw(sizes, max(2, rows // 6), style)
        self._add_another_size(sizes, others, roomy)
        self._aim_at_thresholds(sizes, max(1, rows // 6))
        self._aim_at_rows(sizes, batched, budget)
        self._aim_at_signal(sizes, batched)
        if start.survey:
            share = FOREIGN_EXTRA_SHARE if file else EXTRA_SHARE
            extras = Extras(self._source.graph, self._book, sizes, start.survey, share * max(budget, self._book.spent))
            production.add_cases(extras, self._source.graph, self._source.inputs, pinned, file)
        if self._options.thorough:
            self._add_extremes(sizes, others, max(2, rows // 8))
        else:
            self._drop_extremes()
        # The first case goes into io.npz, so it should be an ordinary one.
        order = sorted(self.work.reference, key=lambda case: (not case.given, case.extreme, case.stretched))
        self.work.reference = {case: self.work.reference[case] for case in order}

    def _plan(self, rows: int, roomy: bool, batched: bool, budget: float) -> list[tuple[Style, int]]:
        plan = [(NORMAL, max(3, rows * 2 // 5)), (PIXELS, max(2, rows // 5 - 1))]
        plan += [(UNIT, rows // 6), (WIDE, rows // 5 - 1), (SMALL, 4)] if roomy else []
        if not batched:  # a fixed batch cannot grow, so there are more cases instead
            repeats = int(min(MAX_STATIC_CASES, budget // (self._book.row_work + self._book.fixed_work + 1), rows))
            plan += [(NORMAL, 1), (UNIT, 1), (PIXELS, 1)] * max(0, (repeats - len(plan)) // 3) or [(NORMAL, 1)]
        # Rows that do not fit in one batch go into further ones.
        most = self._book.most_rows
        return [(style, min(most, count - at)) for style, count in plan for at in range(0, count, most)]

    def _add_ordinary(self, sizes: Sizes, first: Case, plan: Sequence[tuple[Style, int]], batched: bool) -> None:
        for style, batch in plan:
            lead = first if batched and batch > 1 and self._book.least_batch == 1 and not self.work.twins else None
            if case := self._book.draw(sizes, batch, style, lead=lead) or self._book.draw(sizes, 1, style):
                self._book.survey(case)
                self.work.twins += [Twin(ROWS, first, case)] if lead and case.size > first.size else []

    def _drop_extremes(self) -> None:
        """If all are extreme, a few such values are what the model does, and targets must do the same."""
        ordinary = {case: outputs for case, outputs in self.work.reference.items() if not case.extreme}
        self.work.reference = ordinary or {
            dataclasses.replace(case, extreme=not _mostly_finite(outputs)): outputs
            for case, outputs in self.work.reference.items()
        }

    def _add_framed(self, sizes: Sizes, first: Case, batch: int, roomy: bool) -> None:
        """A model that standardises an income or a timestamp says on what scale it expects one."""
        book = self._book
        for port in self._source.inputs if book.least_batch == 1 else ():
            domain = self.work.domains[port.name]
            free = is_float(port.dtype) and not domain.known
            if free and (frame := find_frame(self._source, port.name, first.feeds)):
                book.generator.frames[port.name] = frame
                low, high = float((frame[0] - 3 * frame[1]).min()), float((frame[0] + 3 * frame[1]).max())
                origin = f"normalised from about {low:.3g}..{high:.3g}"
                self.work.domains[port.name] = dataclasses.replace(domain, origin=origin)
        for style in _FRAMED[: 1 + roomy] if book.generator.frames else ():
            book.explore(sizes, batch, style)

    def _add_twins(self, first: Case) -> None:
        """The same call again, and one that differs only where a mask says not to look."""
        label = f"{next(self._book.numbers)}: the first again"
        again = Case(label, first.calls, extreme=first.extreme, stretched=first.stretched)
        if repeat := self._book.add(again):
            self.work.twins.append(Twin(REPEATS, first, repeat))
        masks = [
            name for name, domain in self.work.domains.items() if domain.kind == "mask" and first.feeds[name].ndim == 2
        ]
        if not masks or self._book.calls > 1:
            return
        keep = first.feeds[masks[0]] != 0
        fresh = self._book.generator.draw({name: array.shape for name, array in first.feeds.items()}, UNIT)
        feeds = dict(first.feeds)
        for name, array in feeds.items():
            if name not in masks and array.shape[:2] == keep.shape:
                feeds[name] = np.where(keep.reshape(keep.shape + (1,) * (array.ndim - 2)), array, fresh[name])
        if any(not np.array_equal(feeds[name], array) for name, array in first.feeds.items()):
            label = f"{next(self._book.numbers)}: the first, changed under its mask"
            if variant := self._book.add(Case(label, (feeds,), extreme=first.extreme)):
                self.work.twins.append(Twin(MASKS, first, variant, keep))

    def _add_another_size(self, sizes: Sizes, others: Sequence[Sizes], roomy: bool) -> None:
        limit = 4 * elements(sizes)
        for other in others:
            longest = max(size or 0 for shape in other.values() for size in (*shape, 0))
            if (roomy or elements(other) <= limit) and longest <= max(256, limit) and self._book.draw(other, 2, NORMAL):
                return

    def _aim_at_thresholds(self, sizes: Sizes, batch: int) -> None:
        """With no known domain, scaling the inputs until each clamp is reached is ordinary."""
        coverage = self.work.coverage
        free = any(not domain.known for domain in self.work.domains.values())
        for style in (WIDE, *_SCALES_UP) if free else (PIXELS,):
            missed = [side for _, side, hit in coverage.sides() if not hit]
            if not missed or (case := self._book.explore(sizes, batch, style)) is None:
                return
            if sum(not hit for _, _, hit in coverage.sides()) == len(missed) and batch < MIN_ROWS // 2:
                del self.work.reference[case]  # it showed nothing new, and this model is costly
                return

    def _faint_outputs(self, batched: bool) -> int:
        ordinary = [outputs for case, outputs in self.work.reference.items() if not case.extreme]
        floats = [port.name for port in self._source.outputs if is_float(port.dtype)]
        varying = self._source.graph.varying.intersection(floats) if ordinary else ()
        return sum(is_faint([outputs[name] for outputs in ordinary], batched) for name in varying)

    def _aim_at_signal(self, sizes: Sizes, batched: bool) -> None:
        """A trained classifier is sure that noise is noise. Only a case that moves its answer more is kept."""
        for style in _STIRRING:
            if not (faint := self._faint_outputs(batched)):
                return
            if case := self._book.draw(sizes, 4, style):
                if self._faint_outputs(batched) < faint:
                    self._book.survey(case)
                else:
                    del self.work.reference[case]

    def _aim_at_rows(self, sizes: Sizes, batched: bool, budget: float) -> None:
        spent, before = 0.0, math.inf
        ids = {name: domain for name, domain in self.work.domains.items() if _picks_rows(domain)}
        for _ in range(MAX_AIMED_CASES if ids else 0):
            unread = sum(rows.size for _, _, rows in self.work.coverage.tables())
            if not 0 < unread < before:
                return
            before, need = unread, 1
            for name, domain in ids.items():
                need = max(need, math.ceil(self._aim(name, domain, unread) / elements({name: sizes[name]})))
            affordable = int((AIMED_BUDGETS * budget - spent - self._book.fixed_work) / max(self._book.row_work, 1))
            batch = min(need, affordable, MAX_AIMED_ROWS) if batched else min(1, affordable)
            # A sliver of a large table is not worth a costly model's time; the weights are compared instead.
            if (
                batch < 1
                or affordable * 2 < need
                or not self._book.explore(sizes, batch, Style("ids of table rows not yet read"))
            ):
                return
            spent += self._book.fixed_work + batch * self._book.row_work

    def _aim(self, name: str, domain: Domain, unread: int) -> int:
        if domain.kind != "index" or not domain.high - domain.low < 2**24:
            return 2 * unread
        seen = [feeds[name].ravel() for case in self.work.cases for feeds in case.calls[:1]]
        unused = np.setdiff1d(np.arange(int(domain.low), int(domain.high) + 1), np.concatenate(seen))
        self._book.generator.aim_ids(name, unused)
        return max(unused.size, 1)

    def _add_extremes(self, sizes: Sizes, others: Sequence[Sizes], batch: int) -> None:
        known = any(d.known and is_float(p.dtype) for p in self._source.inputs for d in [self.work.domains[p.name]])
        for style in _THOROUGH:
            extreme = (
                style.special in ("non-finite", "zeros")
                or style.scale > 1000
                or (known and style.special != "constant")
            )
            self._book.draw(sizes, batch, style, extreme)
        for other in others[-4:-2]:
            self._book.draw(other, 5, NORMAL)
        self._climb(sizes, batch)

    def _climb(self, sizes: Sizes, batch: int) -> None:
        """A guided search: try offsets and scales, and keep each case that reaches something new."""
        for scale in (0.1, 0.3, 3, 16, 32, 512):
            for uniform in (False, True):
                before = self.work.coverage.reached()
                style = Style(f"random values {'from 0 to' if uniform else 'of size'} {scale:g}", scale, uniform)
                if (case := self._book.explore(sizes, batch, style)) and self.work.coverage.reached() == before:
                    del self.work.reference[case]

    def _add_companions(self) -> None:
        """With few cases there may be nothing to compare, so the reference also gets inputs of its own."""
        cases = self.work.cases
        if not cases or sum(not case.given for case in cases) >= 3:
            return
        first = cases[0]
        loose = {name: d if d.kind != "fixed" else self._inferred[name] for name, d in self.work.domains.items()}
        shapes = {name: array.shape for name, array in first.feeds.items()}
        generator = Generator(self._source.inputs, loose, self._options.seed)
        variants = [{name: _nudged(array, loose[name]) for name, array in first.feeds.items()}]
        variants += [generator.draw(shapes, UNIT)] if not any(is_float(p.dtype) for p in self._source.inputs) else []
        for feeds in variants:
            case = Case("companion", (feeds,) * self._book.calls)
            with contextlib.suppress(Stopped):
                self.work.companions.append(self._source.run_case(self._book.reference, case, GUESS_SECONDS))


def _picks_rows(domain: Domain) -> bool:
    return domain.kind == "index" or (domain.kind == "words" and domain.values is not None and domain.values.size > 16)


def _mostly_finite(outputs: Mapping[str, Array]) -> bool:
    floats = float_outputs(outputs)
    return sum(np.isfinite(array).sum() for array in floats) > 0.9 * sum(array.size for array in floats)


def _nudged(array: Array, domain: Domain) -> Array:
    """Inputs like the user's own, so that a model which is dead on those does not look alive."""
    rolled = np.roll(array, 1) if array.ndim else array
    if domain.kind in ("index", "mask", "words", "length") or not is_float(dtype_name(array)):
        return rolled
    return np.asarray(rolled * np.random.default_rng(0).uniform(0.5, 1.0, array.shape)).astype(array.dtype)
