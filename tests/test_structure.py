"""Rules of the code's shape that the import contracts cannot hold."""

import ast
import re
import subprocess
import sys
import tomllib

from radon.complexity import cc_visit

from scripts import findings
from tests.builders import saved_onnx
from tests.conftest import ROOT

FILES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in (ROOT / "xrt").rglob("*.py")}


def test_no_function_has_more_than_15_branches():
    blocks = [
        (name, block)
        for name, text in FILES.items()
        for top in cc_visit(text)
        for block in [top, *getattr(top, "closures", ())]
    ]

    assert [(name, b.name) for name, b in blocks if b.complexity > 15 and not hasattr(b, "methods")] == []


def code_words(text):
    """Names and strings, without comments and docstrings."""
    tree = ast.parse(text)
    docs = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    fields = ("id", "attr", "value", "module", "name")
    return " ".join(
        v for n in ast.walk(tree) for f in fields if id(n) not in docs and isinstance(v := getattr(n, f, None), str)
    )


def test_no_code_outside_an_onnx_runtimes_folder_names_it():
    # `Culprit` has its released members, and a mending's reason says whom it is for.
    free = ("xrt/runtimes/", "xrt/core/report.py", "xrt/formats/onnx/export/mendings/")
    named = re.compile(r"(?<![a-z])(ort|onnxruntime|tract)(?![a-z])", re.I)

    assert [name for name, text in FILES.items() if not name.startswith(free) and named.search(code_words(text))] == []


def test_findings_are_made_in_one_place_and_each_code_is_documented():
    made = [name for name, text in FILES.items() if re.search(r"(?<!class )\bFinding\(", text)]

    assert made == ["xrt/core/findings/__init__.py"]
    assert (ROOT / "docs" / "findings.md").read_text() == findings.render(), "run python -m scripts.findings"


def test_what_a_worker_imports_parses_on_python_3_9():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][-1][
        "source_modules"
    ]
    pending = [name for name in FILES if name.replace("/", ".").startswith(tuple(f"{each}." for each in patterns))]
    seen = set()
    while pending:
        if (name := pending.pop()) in FILES and name not in seen and name != "xrt/__init__.py":
            seen.add(name)
            for node in ast.walk(ast.parse(FILES[name], feature_version=(3, 9))):
                if isinstance(node, ast.ImportFrom) and (base := node.module.replace(".", "/")):
                    pending += [f"{base}.py", f"{base}/__init__.py", *(f"{base}/{each.name}.py" for each in node.names)]

    assert len(seen) > 60 and "xrt/core/report.py" not in seen


def test_the_coordinator_imports_no_runtime(tmp_path):
    model = saved_onnx(tmp_path / "m.onnx", "g (float[N, 4] x) => (float[N, 4] y) { y = Tanh(x) }")
    code = f"import sys, xrt; print(xrt.check({str(model)!r}, out={str(tmp_path / 'out')!r}).verdict, *sys.modules)"

    words = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.split()

    assert words[0] == "pass" and not {"tensorflow", "onnxruntime", "tract"} & set(words)
