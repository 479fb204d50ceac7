"""onnxruntime, on the CPU or any provider."""

from __future__ import annotations

from xrt.extend import Mode, Releases, Runtime
from xrt.runtimes.onnxruntime.providers import DEVICES, script
from xrt.runtimes.onnxruntime.switches import SWITCHES

RUNTIME = Runtime(
    name="ort",
    format="onnx",
    adapter="xrt.runtimes.onnxruntime.adapter",
    family="onnxruntime",
    modes=(Mode(""), Mode("noopt", plain=True)),
    default=True,
    packages=("onnxruntime", "onnxruntime-gpu", "onnxruntime-directml", "onnxruntime-openvino"),
    # From 1.29 it reports home unless this is set before it is imported.
    variables={"ORT_DISABLE_TELEMETRY": "1"},
    flags={
        "ORT_TENSORRT_FP16_ENABLE": "lets TensorRT compute in float16",
        "ORT_TENSORRT_INT8_ENABLE": "lets TensorRT compute in int8",
    },
    domains=("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"),
    switches=SWITCHES,
    devices=DEVICES,
    kernels="xrt.runtimes.onnxruntime.adapter",
    script=script,
    releases=Releases("onnxruntime", oldest="1.15", numpy_2_from="1.19"),
)
