"""tract, through its Python API."""

from __future__ import annotations

from xrt.extend import Runtime

_SCRIPT = """\
def run(path, feeds, outputs):
    import tract

    model = tract.onnx().load(path)
    for index, value in enumerate(feeds.values()):
        kind = "bool" if value.dtype == bool else f"{value.dtype.kind}{value.itemsize * 8}"
        model.set_input_fact(index, ",".join([*map(str, value.shape), kind]))
    for index in range(model.output_count()):
        model.set_output_fact(index, None)
    results = model.into_model().into_runnable().run(list(feeds.values()))
    sizes = [str(r).split()[0].endswith("TDim") for r in results]
    return [(r.convert_to(tract.DatumType.I64) if size else r).to_numpy() for r, size in zip(results, sizes)]
"""

RUNTIME = Runtime(
    name="tract",
    format="onnx",
    adapter="xrt.runtimes.tract.adapter",
    default=True,
    packages=("tract",),
    script=lambda mode, device: _SCRIPT,
)
