"""Targets: a runtime, a mode and a device, written RUNTIME[:MODE][@DEVICE]."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from xrt.core.errors import UsageError
from xrt.core.report import Culprit

MODES = {"tf": ("graph", "eager", "xla", "predict"), "ort": ("", "noopt"), "tract": ("",)}
CULPRITS = {"tf": Culprit.TENSORFLOW, "ort": Culprit.ONNXRUNTIME, "tract": Culprit.TRACT}
PROVIDERS = """
    cpu cuda tensorrt nvtensorrtrtx coreml dml rocm migraphx openvino dnnl qnn xnnpack nnapi webgpu vitisai acl cann
""".split()
_LONG_NAMES = {"tensorflow": "tf", "onnxruntime": "ort"}
_SPELLING = re.compile(r"([a-z]+)(?::([a-z]+))?(?:@([A-Za-z_]\w*(?::\d+)?))?")


@dataclass(frozen=True)
class Target:
    runtime: str
    mode: str = ""
    device: str | None = None

    def __str__(self) -> str:
        return self.runtime + (f":{self.mode}" if self.mode else "") + (f"@{self.device}" if self.device else "")

    @property
    def reads_onnx(self) -> bool:
        return self.runtime != "tf"

    @property
    def culprit(self) -> Culprit:
        return CULPRITS[self.runtime]


TF_GRAPH, ORT, ORT_NOOPT, TRACT = Target("tf", "graph"), Target("ort"), Target("ort", "noopt"), Target("tract")
DEFAULTS = (TF_GRAPH, ORT, TRACT)
EVERY_MODE = tuple(Target(runtime, mode) for runtime, modes in MODES.items() for mode in modes)


def parse_target(text: str) -> Target:
    known = [str(target) for target in EVERY_MODE]
    match = _SPELLING.fullmatch(text.strip())
    runtime = _LONG_NAMES.get(match[1], match[1]) if match else ""
    if not match or runtime not in MODES or (match[2] and match[2] not in MODES[runtime]):
        near = difflib.get_close_matches(text, known, 1)
        raise UsageError(
            f"--on {text} is no target." + (f" Did you mean {near[0]}?" if near else ""),
            f"Choose from {', '.join(known)} and all; add a device as in tf:graph@GPU:0 or ort@cuda.",
        )
    return Target(runtime, match[2] or MODES[runtime][0], _device(runtime, match[3], text) if match[3] else None)


def _device(runtime: str, device: str, text: str) -> str | None:
    kind, colon, index = device.partition(":")
    if kind.lower() == "cpu":
        return None
    if runtime == "tf":
        return f"{kind.upper()}:{index or 0}"
    if runtime == "tract":
        raise UsageError(f"--on {text}: xrt runs tract on the CPU only.", "Use --on tract.")
    provider = kind.lower().removesuffix("executionprovider")
    if provider not in PROVIDERS:
        raise UsageError(f"--on {text}: onnxruntime has no provider {kind}.", f"Choose from {', '.join(PROVIDERS)}.")
    return provider + colon + index


@dataclass(frozen=True)
class Roster:
    """The targets that --on names, and those that the defaults or `all` imply."""

    named: tuple[Target, ...]
    implied: tuple[Target, ...]
    # Whether accelerators and plugins that are present join in.
    explore: bool

    @classmethod
    def of(cls, on: Sequence[str], source_is_onnx: bool) -> Roster:
        named = tuple(dict.fromkeys(parse_target(text) for text in on if text != "all"))
        if source_is_onnx and (wrong := [target for target in named if not target.reads_onnx]):
            raise UsageError(
                f"--on {wrong[0]} needs a TensorFlow model, and this is an ONNX file.", "Use ort or tract."
            )
        implied = EVERY_MODE if "all" in on else () if named else DEFAULTS
        implied = tuple(t for t in implied if t not in named and (t.reads_onnx or not source_is_onnx))
        return cls(named, implied, explore=not named or "all" in on)

    @property
    def targets(self) -> tuple[Target, ...]:
        return self.named + self.implied

    @property
    def onnx_on_cpu(self) -> list[Target]:
        return [target for target in self.targets if target.reads_onnx and not target.device]

    @property
    def needs_onnx(self) -> bool:
        return any(target.reads_onnx for target in self.targets)
