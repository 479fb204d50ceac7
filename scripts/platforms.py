"""Check that xrt installs where it says that it does. Needs uv, and the package index.

    python -m scripts.platforms [resolve] [lowest] [metal]

resolve  resolves every extra, from wheels, for each supported platform and Python
lowest   installs the lowest version that each of xrt's own requirements allows, and runs two checks
metal    installs the extra `metal`, whose TensorFlow is older, and runs the tests that load TensorFlow most
"""

import itertools
import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = [sys.executable, "-m", "uv", "--quiet"]
PYTHONS = ("3.11", "3.12", "3.13")
PLATFORMS = ("x86_64-manylinux_2_28", "aarch64-manylinux_2_35", "aarch64-apple-darwin", "x86_64-pc-windows-msvc")
MACOS = "14.0"
METAL_TESTS = ("tests/checks", "tests/export", "tests/plugins", "tests/worker", "tests/test_sources.py")


def _resolves(platform: str, python: str, extra: str | None) -> str | None:
    """Why not, or None."""
    command = [*UV, "pip", "compile", "pyproject.toml", "--only-binary", ":all:", "--python-platform", platform]
    command += ["--python-version", python, *(["--extra", extra] if extra else [])]
    env = {**os.environ, "MACOSX_DEPLOYMENT_TARGET": MACOS}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    return " ".join(done.stderr.split())[:300] if done.returncode else None


def resolve() -> bool:
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    # tensorflow-metal, and the TensorFlow that it needs, have no wheels after Python 3.12.
    every = [each for each in itertools.product(PLATFORMS, PYTHONS, [None, *extras]) if each[1:] != ("3.13", "metal")]
    with ThreadPoolExecutor(4) as pool:
        failures = {each: why for each, why in zip(every, pool.map(lambda each: _resolves(*each), every)) if why}
    for each, why in failures.items():
        print(*each, why)
    print(f"{len(every) - len(failures)} of {len(every)} combinations resolve.")
    return not failures


def _installed(folder: str, *arguments: str) -> str:
    python = str(Path(folder, "Scripts" if os.name == "nt" else "bin", "python"))
    subprocess.run([*UV, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*UV, "pip", "install", "--python", python, *arguments], cwd=ROOT, check=True)
    return python


def lowest() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        python = _installed(folder, "--resolution", "lowest-direct", "--editable", ".", "-r", "pyproject.toml")
        check = [python, "-m", "xrt", "check", "models/sigmoid_mlp", "--no-cache", "--out", f"{folder}/run"]
        more = ([], ["--onnx", "models/sigmoid_mlp_broken.onnx", "--html", f"{folder}/page.html", "--junit", "-"])
        codes = [subprocess.run([*check, *each], cwd=ROOT).returncode for each in more]
    print(f"On the lowest versions, a right and a broken export exit {codes}.")
    return codes == [0, 1]


def metal() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        python = _installed(folder, "--editable", ".[dev,metal]")
        command = [python, "-m", "pytest", "-q", "--numprocesses", "2", "--dist", "loadfile", *METAL_TESTS]
        return not subprocess.run(command, cwd=ROOT).returncode


STEPS = {"resolve": resolve, "lowest": lowest, "metal": metal}

if __name__ == "__main__":
    if not sys.argv[1:] or not set(sys.argv[1:]) <= set(STEPS):
        raise SystemExit(__doc__)
    sys.exit(sum(not STEPS[name]() for name in sys.argv[1:]))
