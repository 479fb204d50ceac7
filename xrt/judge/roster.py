"""Decide which targets run: those asked for, or the defaults with every accelerator and plugin present."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence

from xrt.core import targets
from xrt.core.environment import has_nvidia_gpu
from xrt.core.errors import Stopped
from xrt.core.findings import Notes
from xrt.core.installation import Plugin
from xrt.core.targets import Roster, Target
from xrt.formats.paired import Paired
from xrt.judge.trials import Trial
from xrt.sources.subject import Subject, TfModel
from xrt.sources.tensorflow import start
from xrt.sources.workers import tensorflow_worker
from xrt.workers.requests import call


def _source_devices(source: Subject, *plugins: Plugin) -> list[str]:
    """The accelerators that TensorFlow sees with these plugins loaded."""
    session = source.session
    worker = tensorflow_worker(session.workers, session.options.interpreter, plugins, device="any")
    with contextlib.suppress(Stopped):
        return [name for name in session.request(worker, call(start.about))["devices"] if not name.startswith("CPU")]
    return []


def _accelerators(source: Subject, every: bool) -> tuple[list[Target], Notes]:
    nvidia = has_nvidia_gpu()
    runtimes = dict.fromkeys(target.name for target in (targets.everything() if every else targets.defaults()))
    plain = [targets.parse_target(name) for name in runtimes]
    found = [
        Target.of(target.runtime, device=device)
        for target in plain
        for device in (target.runtime.devices.present(nvidia, every) if target.runtime.devices else ())
    ]
    if not nvidia:
        return found, Notes(unchecked=["No GPU is present."] * (sys.platform != "darwin"))
    if not isinstance(source, TfModel):
        return found, Notes()
    if not (seen := _source_devices(source)):
        return found, Notes(unchecked=["TensorFlow does not see this machine's GPU; `xrt doctor` says why."])
    own = [target for target in targets.known() if not target.reads_onnx] if every else [targets.of_source()]
    return found + [Target.of(target.runtime, target.mode, seen[0]) for target in own], Notes()


def _with_its_plugin(source: Subject, target: Target, plugins: Sequence[Plugin]) -> Target:
    """A pluggable device, such as Metal's GPU, exists only while its plugin is loaded."""
    if target.reads_onnx or not target.device:
        return target
    plugin = next((plugin for plugin in plugins if target.device in _source_devices(source, plugin)), None)
    if plugin is None or (has_nvidia_gpu() and target.device in _source_devices(source)):
        return target
    return target.under(plugin)


def build_trials(
    source: Subject, paired: Paired | None, roster: Roster, plugins: Sequence[Plugin]
) -> tuple[list[Trial], Notes]:
    present, notes = _accelerators(source, roster.every) if roster.explore else ([], Notes())
    trials = [
        Trial(
            _with_its_plugin(source, target, plugins),
            source,
            paired if target.reads_onnx else None,
            target in roster.named,
        )
        for target in dict.fromkeys([*roster.targets, *present])
        if (paired and paired.runnable if target.reads_onnx else roster.takes(target))
    ]
    return trials, notes
