"""A checkup as one screen of text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from xrt.commands.doctor.checkup import Checkup, Interpreter, PluginState
from xrt.core.wording import counted
from xrt.render.terminal import SEVERITY_STYLES, wrapped

_INDENT = 13
_PLUGIN_STATES = {"ok": "loads", "wrong": "loads, and is wrong", "broken": "does not load", "untested": "not tried"}


def _field(label: str, text: str, width: int, style: str = "dim") -> Text:
    return wrapped(f"  {label}".ljust(_INDENT), text, width, style)


def _interpreter(label: str, interpreter: Interpreter) -> Iterator[tuple[str, str]]:
    yield label, f"{interpreter.python} on {interpreter.platform}, at {interpreter.path}"
    yield "packages", ", ".join(f"{name} {version}" for name, version in interpreter.versions.items()) or "none"


def _providers(checkup: Checkup) -> str:
    idle = ", ".join(provider.name for provider in checkup.providers if not provider.starts)
    started = ", ".join(provider.name for provider in checkup.providers if provider.starts) or "none"
    listers = " and ".join(dict.fromkeys(provider.runtime for provider in checkup.providers if not provider.starts))
    return started + (f"; listed by {listers}, but not starting: {idle}" if idle else "")


def _plugin(plugin: PluginState) -> str:
    package = f" ({plugin.package} {plugin.version})" if plugin.package else ""
    devices = f"; adds {', '.join(plugin.devices)}" if plugin.devices else ""
    return f"{plugin.path}{package}: {_PLUGIN_STATES[plugin.status]}{devices}"


def _facts(checkup: Checkup) -> Iterator[tuple[str, str]]:
    yield "xrt", checkup.xrt
    yield from _interpreter("python", checkup.environment)
    if checkup.source_environment:
        yield from _interpreter("--python", checkup.source_environment)
    yield "imports", ", ".join(each.name for each in checkup.libraries if each.status == "ok") or "none"
    yield "devices", ", ".join(checkup.devices) or "unknown without TensorFlow"
    yield "providers", _providers(checkup)
    if kept := checkup.environments:
        yield "releases", f"{', '.join(kept)}; `xrt doctor --clear` deletes them"
    plugins = [_plugin(plugin) for plugin in checkup.plugins]
    flags = [f"{flag.name}={flag.value}: {flag.effect}" for flag in checkup.flags]
    for label, texts in (("plugins", plugins), ("flags", flags)):
        yield from (("" if index else label, text) for index, text in enumerate(texts or ["none"]))


def render(checkup: Checkup, width: int = 110) -> Text:
    faults = len(checkup.faults)
    lines = [Text(f"{counted(faults, 'problem')} found.", "bold red") if faults else Text("No problem found.", "bold")]
    for problem in checkup.problems:
        lines += [Text(), _field(problem.severity, problem.message, width, SEVERITY_STYLES[problem.severity])]
        lines.append(_field("remedy", problem.remedy, width))
    lines += [Text(), *(_field(label, text, width) for label, text in _facts(checkup))]
    return Text("\n").join(lines)
