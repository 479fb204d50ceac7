"""Run an ONNX file in onnxruntime or tract with no help from xrt, so that xrt can be held to the answer."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import onnxruntime
import tract

T = TypeVar("T")
Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]


def in_onnxruntime(path: Path, optimise: bool = True) -> Runner:
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds)))


def in_tract(path: Path) -> Runner:
    names = [port.name for port in onnx.load(path).graph.output]

    def run(feeds: Arrays) -> Arrays:
        model = tract.onnx().load(str(path))
        arrays = [feeds[model.input_name(index)] for index in range(model.input_count())]
        for index, array in enumerate(arrays):
            kind = "bool" if array.dtype == bool else f"{array.dtype.kind}{array.itemsize * 8}"
            model.set_input_fact(index, ",".join([*map(str, array.shape), kind]))
        for index in range(model.output_count()):
            model.set_output_fact(index, None)
        results = model.into_model().into_runnable().run(arrays)
        return {name: np.array(result.to_numpy()) for name, result in zip(names, results)}

    return run


RUNTIMES = {"onnxruntime": in_onnxruntime, "tract": in_tract}


def consecutive(run: Runner, calls: list[Arrays], state: Arrays) -> list[Arrays]:
    """`state` starts each input `state_N_in`, which then takes the output `state_N_out`."""
    results = []
    for feeds in calls:
        results.append(run({**feeds, **state}))
        state = {name: results[-1].pop(name.removesuffix("in") + "out") for name in state}
    return results


def run_calls(runtime: str, path: Path, calls: list[Arrays], state: Arrays | None = None) -> list[Arrays]:
    return consecutive(RUNTIMES[runtime](path), calls, state or {})


def declared(port: onnx.ValueInfoProto) -> tuple[list[int | None], np.dtype]:
    tensor = port.type.tensor_type
    return [axis.dim_value or None for axis in tensor.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def zero_state(path: Path) -> Arrays:
    ports = onnx.load(path).graph.input
    return {port.name: np.zeros(*declared(port)) for port in ports if port.name.startswith("state_")}


def _answer(function: Callable[..., T], *arguments: Any) -> T | str:
    try:
        return function(*arguments)
    except Exception as error:  # the runtimes' errors share no narrower base
        return f"refused: {' '.join(str(error).split())[:200]}"


def _silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class Apart:
    """Runs files in another process, because a runtime can abort. A refusal or a crash comes back as text."""

    def __init__(self) -> None:
        self._start()

    def __enter__(self) -> "Apart":
        return self

    def __exit__(self, *_: object) -> None:
        self.pool.shutdown()

    def _start(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence)

    def call(self, function: Callable[..., T], *arguments: Any) -> T | str:
        try:
            return self.pool.submit(_answer, function, *arguments).result()
        except BrokenProcessPool:
            self._start()
            return "crashed"

    def run(self, runtime: str, path: Path, calls: list[Arrays], state: Arrays | None = None) -> list[Arrays] | str:
        return self.call(run_calls, runtime, path, calls, state)


def gap(got: np.ndarray | None, want: np.ndarray) -> float:
    """The largest difference as a share of the largest wanted value; infinite if a shape, text or NaN differs."""
    if got is None or got.shape != want.shape:
        return np.inf
    if want.dtype.kind in "OSU":
        return 0.0 if np.array_equal(got.astype(str), want.astype(str)) else np.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return np.inf
    return float(np.abs(got[finite] - want[finite]).max(initial=0) / (np.abs(want[finite]).max(initial=0) or 1))
