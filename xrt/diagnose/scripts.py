"""The text of repro scripts. Names from a model enter them only through `repr`, so they stay text."""

from __future__ import annotations

from string import Template

from xrt.core import registry
from xrt.core.extension import LoadRequest
from xrt.core.targets import Target

Names = tuple[list[str], list[str]]
# How a script's child process ends. Any other code but 0 is a refusal or a crash.
WRONG, NO_RESULT = 10, (1, 3, -9, -15)

_FRAME = Template('''\
"""Exits 1 while the fault stands, 0 once it is gone, and 3 if it cannot tell.$usage"""

from __future__ import annotations

import os
import pathlib
import subprocess
import sys

import numpy as np

os.environ.update($variables)  # no runtime reports home

FAULT = $message
CANNOT_TELL, WRONG, REFUSED = 3, $wrong_code, 11
HERE = pathlib.Path(__file__).parent
$constants


$body

def wrong(name, got, io):
    want, allowed = io[name], io["allowed:" + name]
    got = np.asarray(got).astype(want.dtype)
    if got.shape != want.shape:
        print(ascii(name), "has shape", got.shape, "and should have", want.shape)
        return True
    right = (got == want) | np.isinf(allowed)
    if want.dtype.kind in "fc":
        with np.errstate(all="ignore"):
            right |= (np.abs(got - want) <= allowed) | (np.isnan(got) & np.isnan(want))
    elif want.dtype.kind in "iu":  # a quantised value may be on the next level
        right |= (allowed > 0) & (np.abs(got.astype(float) - want) <= allowed)
    if not right.all():
        print(ascii(name), "is", got[~right][:4], "and should be", want[~right][:4])
    return not right.all()


def attempt(path, feeds, outputs):
    try:
        return run(path, feeds, outputs)
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        print("It does not run:", ascii(str(error)[:2000]))
        sys.exit(REFUSED)


if __name__ == "__main__":
    if sys.argv[-1] == "--child":
        sys.exit(WRONG if main(sys.argv[1:-1]) else 0)
    # In a child process, so that a runtime that aborts still gives exit code 1.
    code = subprocess.run([sys.executable, __file__, *sys.argv[1:], "--child"]).returncode
    if code in $no_result:  # this script's own error, a missing runtime or device, or a kill
        print("This run says nothing of the fault.")
        sys.exit(CANNOT_TELL)
    print("FAULT: " + ascii(FAULT) if code else "The fault is gone.")
    sys.exit(1 if code else 0)
''')

_ONNX_USAGE = """

With no argument it runs model.onnx, the part that is at fault. Give it a whole model to test a new export:
    python repro.py path/to/model.onnx
"""

_ONNX_MAIN = """

def main(arguments):
    import onnx

    path = str(arguments[0] if arguments else HERE / "model.onnx")
    graph = onnx.load(path, load_external_data=False).graph
    inputs = [v.name for v in graph.input if v.name not in {t.name for t in graph.initializer}]
    outputs = [v.name for v in graph.output]
    if (inputs, outputs) == PART and (HERE / "io.npz").exists():
        io = np.load(HERE / "io.npz")
        return wrong(outputs[0], attempt(path, {name: io[name] for name in inputs}, outputs)[0], io)
    io, state, faults = np.load(HERE / "whole.npz"), {}, 0
    # Another export may use other names; those pair by position.
    alias = {n: n if n in WHOLE[0] else old for n, old in zip(inputs, WHOLE[0] + inputs[len(WHOLE[0]) :])}
    alias.update({n: n if n in WHOLE[1] else old for n, old in zip(outputs, WHOLE[1])})
    for call in range(CALLS):
        feeds = {n: state.get(n, io.get(f"{call}:{alias[n]}", io.get("initial:" + n))) for n in inputs}
        results = dict(zip(outputs, attempt(path, feeds, outputs)))
        state = {name[:-3] + "in": value for name, value in results.items() if name.startswith("state_")}
        faults += sum(wrong(key, results[n], io) for n in outputs if (key := f"{call}:{alias.get(n)}") in io)
    return faults > 0
"""

_SOURCE_MAIN = """

def main(arguments):
    io = np.load(HERE / "io.npz")
    return wrong(OUTPUT, attempt(str(HERE / "graph.pb"), {name: io[name] for name in INPUTS}, [OUTPUT])[0], io)
"""

_BY_ADAPTER = Template("""\
def run(path, feeds, outputs):
    import importlib.util
    import types

    package = importlib.util.find_spec($package)
    if package and package.submodule_search_locations and not importlib.util.find_spec("xrt"):
        sys.modules[package.name] = importlib.util.module_from_spec(package)  # its __init__.py would import xrt
$convert
    ports = {"inputs": tuple(feeds), "outputs": tuple(outputs)}
    request = types.SimpleNamespace(**$request, **ports, path=path, settings=SETTINGS)
    results = importlib.import_module($adapter).load(request).run(feeds)
    return [results[name] for name in outputs]
""")

_CONVERT = Template("""
    import tempfile

    folder = tempfile.TemporaryDirectory()
    source, path = path, os.path.join(folder.name, $name)
    importlib.import_module($converter).convert(source, path)""")


def run_function(target: Target) -> str:
    runtime, format = target.runtime, target.format
    if runtime.script:
        return runtime.script(target.mode, target.device or ("default" if target.env.plugins else None))
    request = vars(LoadRequest("", target.mode, target.device, tf32=False))
    convert = _CONVERT.substitute(name=repr("model" + format.suffix), converter=repr(format.converter))
    return _BY_ADAPTER.substitute(
        package=repr(runtime.adapter.partition(".")[0]),
        convert=convert if format.converter else "",
        request=repr(
            {key: value for key, value in request.items() if key not in ("path", "inputs", "outputs", "settings")}
        ),
        adapter=repr(runtime.adapter),
    )


def _script(message: str, target: Target, usage: str, constants: str, main: str) -> str:
    variables = {**registry.variables(), **dict(target.env.variables)}
    codes = {"wrong_code": WRONG, "no_result": NO_RESULT}
    return _FRAME.substitute(
        codes,
        usage=usage,
        message=repr(message),
        variables=repr(variables),
        constants=constants,
        body=run_function(target) + main,
    )


def onnx_script(message: str, target: Target, part: Names | None, whole: Names, calls: int, settings: object) -> str:
    constants = f"PART = {part!r}  # inputs and outputs\nWHOLE = {whole!r}\nCALLS = {calls}\nSETTINGS = {settings!r}"
    return _script(message, target, _ONNX_USAGE, constants, _ONNX_MAIN)


def source_script(message: str, target: Target, inputs: list[str], output: str) -> str:
    return _script(message, target, "", f"INPUTS = {inputs!r}\nOUTPUT = {output!r}", _SOURCE_MAIN)
