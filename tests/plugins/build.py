"""Build the test plugins against this environment's TensorFlow. They need Linux and a C compiler."""

import importlib.util
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
RECIPES = {
    "wrong_export": ["drop_activations.c"],
    "wrong_runtime": ["drop_activations.c", '-DDEVICE_TYPE="CPU"', '-DDROPPED_OPS="Relu"'],
    "harmless": ["drop_activations.c", '-DDEVICE_TYPE="CPU"', '-DDROPPED_OPS="NoSuchOp"'],
    "fake_device": ["fake_device.c"],
    "fake_gpu": ["fake_device.c", '-DDEVICE_TYPE="GPU"', "-DGPU_KERNELS"],
    "tf32": ["fake_device.c", "-DTF32", "-DRIGHT_RELU"],
    "wrong_tf32": ["fake_device.c", "-DTF32"],
}


def build(name, folder):
    """Returns the library's path. It gets a folder of its own, as TensorFlow loads all that a folder holds."""
    include = Path(importlib.util.find_spec("tensorflow").origin).parent / "include"
    library = Path(folder) / name / f"lib{name}.so"
    library.parent.mkdir(parents=True)
    compiler, stub = os.environ.get("CC", "cc"), Path(folder) / f"{name}.stub"
    # An empty library of the same soname links faster than the real one, which TensorFlow has loaded by then.
    subprocess.run(
        [compiler, "-shared", "-Wl,-soname,libtensorflow_framework.so.2", "-x", "c", os.devnull, "-o", stub], check=True
    )
    source, *flags = RECIPES[name]
    common = ["-std=gnu11", "-O1", "-shared", "-fPIC", f"-I{include}", "-Wl,--no-as-needed"]
    subprocess.run([compiler, *common, *flags, HERE / source, "-o", library, stub, "-lm"], check=True)
    return library
