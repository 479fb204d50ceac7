"""The text of repro scripts. Names from a model enter them only through `repr`, so they stay text."""

from __future__ import annotations

from string import Template

from xrt.core.targets import Target

_FRAME = Template('''\
"""Exits 1 while the fault stands, and 0 once it is gone.$usage"""

import pathlib
import subprocess
import sys

import numpy as np

FAULT = $message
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
    if not right.all():
        print(ascii(name), "is", got[~right][:4], "and should be", want[~right][:4])
    return not right.all()


if __name__ == "__main__":
    if sys.argv[-1] == "--child":
        sys.exit(main(sys.argv[1:-1]))
    # In a child process, so that a runtime that aborts still gives exit code 1.
    failed = subprocess.run([sys.executable, __file__, *sys.argv[1:], "--child"]).returncode != 0
    print("FAULT: " + ascii(FAULT) if failed else "The fault is gone.")
    sys.exit(int(failed))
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
        return int(wrong(outputs[0], run(path, {name: io[name] for name in inputs})[0], io))
    io, state, faults = np.load(HERE / "whole.npz"), {}, 0
    # Another export may use other names; those pair by position.
    alias = {n: n if n in WHOLE[0] else old for n, old in zip(inputs, WHOLE[0] + inputs[len(WHOLE[0]) :])}
    alias.update({n: n if n in WHOLE[1] else old for n, old in zip(outputs, WHOLE[1])})
    for call in range(CALLS):
        feeds = {n: state.get(n, io.get(f"{call}:{alias[n]}", io.get("initial:" + n))) for n in inputs}
        results = dict(zip(outputs, run(path, feeds)))
        state = {name[:-3] + "in": value for name, value in results.items() if name.startswith("state_")}
        faults += sum(wrong(key, results[n], io) for n in outputs if (key := f"{call}:{alias.get(n)}") in io)
    return int(faults > 0)
"""

_ORT = Template("""\

def run(path, feeds):
    import onnxruntime as ort

    options = ort.SessionOptions()$options
    feeds = {n: np.char.decode(v, "utf-8").astype(object) if v.dtype.kind == "S" else v for n, v in feeds.items()}
    return ort.InferenceSession(path, options, providers=$providers).run(None, feeds)
""")

_TRACT = """\

def run(path, feeds):
    import tract

    model = tract.onnx().load(path)
    for index, value in enumerate(feeds.values()):
        kind = "bool" if value.dtype == bool else f"{value.dtype.kind}{value.itemsize * 8}"
        model.set_input_fact(index, ",".join([*map(str, value.shape), kind]))
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    results = model.into_model().into_runnable().run(list(feeds.values()))
    return [(r.convert_to(tract.DatumType.I64) if "TDim" in str(r) else r).to_numpy() for r in results]
"""

_TENSORFLOW = Template("""\

def main(arguments):
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)$setup
    io = np.load(HERE / "io.npz")
    graph = tf.compat.v1.GraphDef.FromString((HERE / "graph.pb").read_bytes())

    @tf.function(jit_compile=$jit, autograph=False)
    def model(*values):
        return tf.import_graph_def(graph, dict(zip(INPUTS, values)), [OUTPUT], name="")[0]

    with tf.device($device):
        return int(wrong(OUTPUT, model(*[tf.constant(io[name]) for name in INPUTS]).numpy(), io))
""")

_EXACT_CUDA = "('CUDAExecutionProvider', {'use_tf32': 0})"
_PROVIDERS = {
    "cuda": "CUDA",
    "tensorrt": "Tensorrt",
    "coreml": "CoreML",
    "dml": "Dml",
    "rocm": "ROCM",
    "openvino": "OpenVINO",
}
_PROVIDERS |= {
    "migraphx": "MIGraphX",
    "qnn": "QNN",
    "webgpu": "WebGpu",
    "vitisai": "VitisAI",
    "nvtensorrtrtx": "NvTensorRTRTX",
}


def onnx_script(
    message: str,
    target: Target,
    part: tuple[list[str], list[str]] | None,
    whole: tuple[list[str], list[str]],
    calls: int,
) -> str:
    body = _TRACT
    if target.runtime == "ort":
        kind = (target.device or "").partition(":")[0]
        providers = [f"{_PROVIDERS.get(kind, kind.capitalize())}ExecutionProvider"] * bool(kind) + [
            "CPUExecutionProvider"
        ]
        off = "\n    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"
        listing = repr(providers).replace("'CUDAExecutionProvider'", _EXACT_CUDA)
        body = _ORT.substitute(options=off if target.mode == "noopt" else "", providers=listing)
    constants = f"PART = {part!r}  # inputs and outputs\nWHOLE = {whole!r}\nCALLS = {calls}"
    return _FRAME.substitute(usage=_ONNX_USAGE, message=repr(message), constants=constants, body=body + _ONNX_MAIN)


def tensorflow_script(message: str, target: Target, on_default_device: bool, inputs: list[str], output: str) -> str:
    plain = target.mode in ("eager", "noopt")
    setup = "\n    tf.config.optimizer.set_experimental_options({'disable_meta_optimizer': True})" if plain else ""
    device = target.device or (None if on_default_device else "CPU:0")
    body = _TENSORFLOW.substitute(setup=setup, jit=target.mode == "xla", device=repr(device))
    return _FRAME.substitute(
        usage="", message=repr(message), constants=f"INPUTS = {inputs!r}\nOUTPUT = {output!r}", body=body
    )
