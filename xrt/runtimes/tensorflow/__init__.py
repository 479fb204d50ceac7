"""TensorFlow as a runtime: it runs the source itself, in each of its modes."""

from __future__ import annotations

from xrt.extend import Devices, Mode, Passes, Runtime, Switch

_PASSES = """
    constant_folding arithmetic_optimization remapping layout_optimizer shape_optimization dependency_optimization
    loop_optimization function_optimization debug_stripper auto_mixed_precision use_plugin_optimizers
""".split()
_PACKAGES = """
    tensorflow tensorflow-cpu tensorflow-macos tensorflow-intel tf-nightly tensorflow-metal keras tf-keras keras-hub
    zentf intel-extension-for-tensorflow tensorflow-directml-plugin
""".split()
# A wrong kernel can be fused away in graph mode, and a wrong optimiser never runs in eager mode.
PLUGIN_MODES = ("eager", "graph", "noopt")
OP_MODES = ("eager", "graph", "xla")


_SCRIPT = """\
def run(path, feeds, outputs):
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False){plain}
    graph = tf.compat.v1.GraphDef.FromString(pathlib.Path(path).read_bytes())

    @tf.function(jit_compile={jit}, autograph=False)
    def model(*values):
        return tf.import_graph_def(graph, dict(zip(feeds, values)), outputs, name=""){device}
        return [result.numpy() for result in model(*map(tf.constant, feeds.values()))]
"""
_PLAIN = "\n    tf.config.optimizer.set_experimental_options({'disable_meta_optimizer': True})"
_DEVICE = """

    if not any(device.name.endswith({0!r}) for device in tf.config.list_logical_devices()):
        print("TensorFlow sees no", {0!r})
        sys.exit(CANNOT_TELL)
    with tf.device({0!r}):"""


def _script(mode: str, device: str | None) -> str:
    scope = "\n\n    with tf.device(None):" if device == "default" else _DEVICE.format(device or "CPU:0")
    return _SCRIPT.format(plain=_PLAIN * (mode in ("eager", "noopt")), jit=mode == "xla", device=scope)


def _without(names: list[str]) -> Switch:
    advice = f"set tf.config.optimizer.set_experimental_options({dict.fromkeys(names, False)})"
    return Switch(f"Grappler's {' with '.join(names)}", advice, {"disable": names})


RUNTIME = Runtime(
    name="tf",
    format="tensorflow",
    adapter="xrt.runtimes.tensorflow.adapter",
    family="tensorflow",
    title="TensorFlow",
    modes=(
        Mode("graph"),
        Mode("eager", runs_python=True),
        Mode("xla"),
        Mode("predict", runs_python=True),
        Mode("noopt", plain=True, listed=False),
    ),
    default=True,
    packages=tuple(_PACKAGES),
    flags={
        "TF_ENABLE_ONEDNN_OPTS": "turns oneDNN's kernels and graph rewrites on or off",
        "ONEDNN_DEFAULT_FPMATH_MODE": "lets oneDNN compute float32 in a narrower type",
        "TF_SET_ONEDNN_FPMATH_MODE": "lets oneDNN compute float32 in a narrower type",
        "ONEDNN_MAX_CPU_ISA": "limits the instructions that oneDNN uses",
        "TF_ENABLE_ZENDNN_OPTS": "turns the zentf plugin's graph rewrites on",
        "TF_XLA_FLAGS": "can compile every graph with XLA",
        "XLA_FLAGS": "changes what XLA generates, fast math included",
        "NVIDIA_TF32_OVERRIDE": "0 turns TF32 off for the whole process",
        "TF_ENABLE_AUTO_MIXED_PRECISION": "rewrites float32 graphs to float16 on a GPU",
        "TF_DETERMINISTIC_OPS": "chooses deterministic GPU kernels",
        "TF_CUDNN_DETERMINISTIC": "chooses deterministic cuDNN algorithms",
        "TF_USE_LEGACY_KERAS": "makes tf.keras mean Keras 2",
        "CUDA_VISIBLE_DEVICES": "hides GPUs",
    },
    switches=(
        Switch(
            "XLA",
            "set jit_compile=False, in model.compile() too",
            mode="noopt",
            only_in=("xla",),
            says="XLA computes {} wrongly",
        ),
        Passes(tuple(_PASSES), _without, only_in=("graph",)),
        Switch(
            "Grappler",
            "set tf.config.optimizer.set_experimental_options({'disable_meta_optimizer': True})",
            mode="noopt",
            only_in=("graph",),
        ),
    ),
    script=_script,
    devices=Devices(
        spell=lambda kind, index: f"{kind.upper()}:{index or 0}",
        tf32_advice=lambda _: "tf.config.experimental.enable_tensor_float_32_execution(False)",
    ),
)
