"""OpenVINO, on the CPU."""

from xrt.extend import Mode, Releases, Runtime

_SCRIPT = """\
def run(path, feeds, outputs):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}} if {exact} else {{}})
    read = {{name for port in compiled.inputs for name in port.names}}
    results = compiled({{name: value for name, value in feeds.items() if name in read}})
    return [results[index] for index in range(len(outputs))]
"""

RUNTIME = Runtime(
    name="openvino",
    format="onnx",
    adapter="xrt.runtimes.openvino.adapter",
    title="OpenVINO",
    modes=(Mode(""), Mode("f32", plain=True, implied=False)),
    witness=True,
    packages=("openvino",),
    # Importing it sends an event.
    variables={"OPENVINO_TELEMETRY_OPTOUT": "1"},
    # Older releases ignore that variable, and all run without the package that sends.
    releases=Releases("openvino", oldest="2024.0", without=("openvino-telemetry",)),
    script=lambda mode, device: _SCRIPT.format(exact=mode == "f32"),
)
