import numpy as np
import pytest

from tests.builders import saved_onnx

K = np.float32([0.5, -1.5, 2.5])
SOURCE = "g (float[N,3] a, float[N,3] b) => (float[N,3] p, float[N,3] q) { p = Sub(a, b)\n q = Mul(a, k) }"


@pytest.fixture
def against(check, tmp_path):
    def run(other, source=SOURCE, **options):
        return check(
            saved_onnx(tmp_path / "a.onnx", source, k=K), onnx=saved_onnx(tmp_path / "b.onnx", other, k=K), **options
        )

    return run


def test_renamed_and_reordered_ports_are_paired_by_value(against):
    report = against(
        "g (float[N,3] i0, float[N,3] i1) => (float[N,3] o0, float[N,3] o1) { o0 = Mul(i1, k)\n o1 = Sub(i1, i0) }"
    )

    assert report.verdict == "pass"
    assert {port.name: port.onnx for port in report.models[0].inputs + report.models[0].outputs} == {
        "a": "i1",
        "b": "i0",
        "p": "o1",
        "q": "o0",
    }


def test_swapped_names_are_a_fault_unless_mapped(against):
    swapped = SOURCE.replace("p = Sub", "q = Sub").replace("q = Mul", "p = Mul")

    assert "outputs p and q are swapped" in against(swapped).findings[0].message
    assert against(swapped, map={"p": "q", "q": "p"}).verdict == "pass"


def test_an_input_exported_channels_first_is_a_note(against):
    source = "g (float[N,5,6,3] x) => (float[N,5,6,3] y) { y = Mul(x, k) }"

    report = against(
        "g (float[N,3,5,6] x) => (float[N,5,6,3] y) { t = Transpose <perm = [0,2,3,1]> (x)\n y = Mul(t, k) }", source
    )

    assert report.verdict == "pass" and "channels first" in report.findings[0].message


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (
            SOURCE.replace("float[N,3] b)", "float[N,3] b, float[1] leaked)").replace("a, k", "a, leaked"),
            "needs leaked",
        ),
        (SOURCE.replace(", float[N,3] q", ""), "no output for q"),
        (SOURCE.replace("N,", "1,"), "A dynamic size is fixed"),
        (
            SOURCE.replace("float[N,3] q", "double[N,3] q").replace(
                "q = Mul(a, k)", "m = Mul(a, k)\n q = Cast <to = 11> (m)"
            ),
            "float64",
        ),
    ],
)
def test_an_interface_that_differs_fails(against, other, said):
    finding = against(other).findings[0]

    assert (finding.severity, finding.kind, finding.culprit) == (
        "error",
        "interface",
        "export",
    ) and said in finding.message


def test_a_fixed_size_passes_when_it_is_asked_for(against):
    assert against(SOURCE.replace("N,", "1,"), shape={"a": (1, 3), "b": (1, 3)}).verdict == "pass"
