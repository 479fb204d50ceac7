import math

import pytest

from xrt import Culprit, Finding, Kind, Report, Run, Severity, Status, Verdict
from xrt.core.report import Comparison, CoverageSummary, DepthPoint, InvariantSummary, ModelSummary, PortSummary
from xrt.project import batch

# Markup in each format, and characters that XML or a terminal cannot take.
NAME = 'a"><script>x</script><img src=x>]]>&amp;|*b*`c`[d](e) _f_ \x00\x1b\u202e\uffff\n# g @h'


def failing(name):
    """A report with every part filled in, and `name` wherever a model can put one."""
    wrong = Comparison(
        output=name, case=name, agrees=False, expected=0.0003, actual=-8.09, error=8.1, allowed=4e-6,
        low=-8.09, high=math.inf, rows=64, rows_outside=58,
    )  # fmt: skip
    right = wrong.model_copy(
        update={"agrees": True, "actual": 0.0003, "error": 0.0, "low": 0.1, "high": 0.9, "rows_outside": 0}
    )
    finding = Finding(
        model=name, severity=Severity.ERROR, kind=Kind.MISMATCH, culprit=Culprit.EXPORT, targets=["ort"], layer=name,
        nodes=[name], message=f"Layer {name} lost its sigmoid.", why="a sigmoid restores agreement",
    )  # fmt: skip
    scores = {"first": 0, "second": 0.3, name: 2e6, "last": math.nan}
    model = ModelSummary(
        name=name, path=name, verdict=Verdict.FAIL, exit_code=1, headline=finding.message, cases=[name],
        outputs=[PortSummary(name=name, dtype="float32", shape=(None, 1))],
        invariants=[InvariantSummary(output=name, text="in [0, 1]", low=0, high=1, standing="violated")],
        coverage=CoverageSummary(text=name, counts={"layers": (3, 4)}, untested=[name]),
        depth=[DepthPoint(layer=layer, score=score, faulty=layer == name) for layer, score in scores.items()],
    )  # fmt: skip
    runs = [
        Run(model=name, target="tf:graph", status=Status.OK, agrees=True, outputs=[right]),
        Run(model=name, target="ort", status=Status.OK, agrees=False, outputs=[wrong]),
        Run(model=name, target="tract", status=Status.ABSENT, detail=name),
    ]
    return Report(verdict=Verdict.FAIL, findings=[finding], runs=runs, models=[model], unchecked=[name])


def bare(name, verdict, code):
    model = ModelSummary(name=name, path=name, verdict=verdict, exit_code=code, headline=f"about {name}")
    return Report(verdict=verdict or Verdict.INCONCLUSIVE, models=[model])


@pytest.fixture
def mixed():
    others = [bare("fine", Verdict.PASS, 0), bare("flat", Verdict.INCONCLUSIVE, 3), bare("torn", None, 2)]
    return batch.merge([failing(NAME), *others])
