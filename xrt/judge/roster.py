"""Decide which targets run: those asked for, or the defaults with every accelerator and plugin present."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from xrt.core.environment import Plugin, has_nvidia_gpu
from xrt.core.errors import Stopped
from xrt.core.targets import Roster, Target
from xrt.judge.lab import Lab
from xrt.judge.trials import Trial
from xrt.sources.subject import TfModel


def devices(source: TfModel, plugins: tuple[str, ...] = ()) -> list[str]:
    """The accelerators that TensorFlow sees with these plugins loaded."""
    worker = source.bench.workers.tensorflow(source.bench.python, plugins, accelerators=True)
    try:
        about = source.bench.clock.request(worker, "sources.tensorflow.start.about")
    except Stopped:
        return []
    return [device for device in about["devices"] if not device.startswith("CPU")]


def _accelerators(lab: Lab, every: bool) -> list[Target]:
    found = []
    if has_nvidia_gpu():
        found += [Target("ort", "", "cuda")] + [Target("ort", "", "tensorrt")] * every
        seen = devices(lab.source) if isinstance(lab.source, TfModel) else []
        found += [
            Target("tf", mode, device)
            for device in seen[:1]
            for mode in ("graph", *["eager", "xla", "predict"] * every)
        ]
        if isinstance(lab.source, TfModel) and not seen:
            lab.unchecked.append("TensorFlow does not see this machine's GPU; `xrt doctor` says why.")
    elif sys.platform == "darwin":
        found.append(Target("ort", "", "coreml"))
    else:
        lab.unchecked.append("No GPU is present.")
    return found


def build_trials(lab: Lab, roster: Roster, plugins: Sequence[Plugin]) -> list[Trial]:
    targets = list(roster.targets)
    if roster.explore:
        targets += [t for t in _accelerators(lab, "all" in lab.bench.options.on) if t not in targets]
    trials = []
    for target in targets:
        if target.reads_onnx and not (lab.paired and lab.paired.runnable):
            continue
        trial = Trial(target, lab.source, lab.paired if target.reads_onnx else None, asked=target in roster.named)
        if target.device and isinstance(lab.source, TfModel) and not target.reads_onnx:
            # A pluggable device, such as Metal's GPU, exists only while its plugin is loaded.
            trial.plugin = next((p for p in plugins if target.device in devices(lab.source, (p.path,))), None)
            if trial.plugin and has_nvidia_gpu() and target.device in devices(lab.source):
                trial.plugin = None
        trials.append(trial)
    return trials
