"""The flags that several commands share."""

from __future__ import annotations

from typing import Annotated, Any

import typer


def _flag(name: str, text: str, panel: str, metavar: str = " ") -> Any:
    # A blank keeps typer from showing a switch as if it took a <bool>.
    return typer.Option(name, help=text, metavar=metavar, rich_help_panel=panel, show_default=False)


Texts = list[str] | None

Onnx = Annotated[str | None, _flag("--onnx", "Check this file against MODEL instead of exporting.", "Model", "FILE")]
Signature = Annotated[str | None, _flag("--signature", "The SavedModel signature to check.", "Model", "NAME")]
From = Annotated[Texts, _flag("--from", "Start the graph at this tensor or layer; repeatable.", "Model", "TENSOR")]
To = Annotated[Texts, _flag("--to", "End the graph at this tensor or layer; repeatable.", "Model", "TENSOR")]
Map = Annotated[Texts, _flag("--map", "Pair a source name with an ONNX name.", "Model", "SOURCE=ONNX")]
State = Annotated[Texts, _flag("--state", "Feed an output back in on the next call.", "Model", "OUTPUT=INPUT")]
Stock = Annotated[bool, _flag("--stock", "Export as the tf2onnx command does, with no mending.", "Model")]
Opset = Annotated[int | None, _flag("--opset", "The ONNX opset to export; default 18.", "Model", "N")]
Python = Annotated[str | None, _flag("--python", "Load and run the source in this interpreter.", "Model", "PATH")]
Trust = Annotated[bool, _flag("--trust", "Allow code stored in a model file to run.", "Model")]

Inputs = Annotated[Texts, _flag("--inputs", "Your own inputs; repeatable.", "Inputs", "[NAME=]PATH")]
OnlyInputs = Annotated[bool, _flag("--only-inputs", "Run no generated inputs beside yours.", "Inputs")]
Shape = Annotated[Texts, _flag("--shape", "An input's shape.", "Inputs", "NAME=1,224,224,3")]
Range = Annotated[Texts, _flag("--range", "An input's range of values.", "Inputs", "NAME=0:255")]
Value = Annotated[Texts, _flag("--value", "An input's fixed value.", "Inputs", "NAME=0.6,0.7")]
Thorough = Annotated[bool | None, _flag("--thorough/--no-thorough", "More cases, extreme values included.", "Inputs")]
Seed = Annotated[int | None, _flag("--seed", "The seed of generated inputs; default 0.", "Inputs", "N")]

On = Annotated[
    Texts,
    _flag(
        "--on",
        "Replaces the default targets; repeatable. tf:eager, tf:graph, tf:xla, tf:predict, ort, ort:noopt, tract or "
        "all, with a device as in tf:graph@GPU:0 and ort@cuda.",
        "Verdict",
        "TARGET",
    ),
]
Expect = Annotated[Texts, _flag("--expect", "An output's range.", "Verdict", "NAME=0:1")]
Strict = Annotated[bool | None, _flag("--strict/--no-strict", "Warnings fail too.", "Verdict")]
Atol = Annotated[float | None, _flag("--atol", "With --rtol, replaces the measured allowance.", "Verdict", "X")]
Rtol = Annotated[float | None, _flag("--rtol", "The allowance is then atol + rtol * abs(reference).", "Verdict", "X")]
Timeout = Annotated[
    float | None, _flag("--timeout", "The longest one step may take; default 600.", "Verdict", "SECONDS")
]
DiagnosisTime = Annotated[
    float | None,
    _flag("--diagnosis-time", "The time to spend explaining a failure; default 120.", "Verdict", "SECONDS"),
]

Out = Annotated[str | None, _flag("--out", "The run folder; default exports/<model name>/.", "Output", "DIR")]
Json = Annotated[str | None, _flag("--json", "Write the report as JSON; - is standard output.", "Output", "FILE")]
Junit = Annotated[str | None, _flag("--junit", "Write the report as JUnit XML.", "Output", "FILE")]
Html = Annotated[str | None, _flag("--html", "Write the report as one offline HTML page.", "Output", "FILE")]
Markdown = Annotated[str | None, _flag("--markdown", "Write the report as Markdown.", "Output", "FILE")]
NoCache = Annotated[bool, _flag("--no-cache", "Run again even if nothing has changed.", "Output")]

ConfigFile = Annotated[str | None, _flag("--config", "Read the settings from this TOML file.", "Project", "FILE")]
NoConfig = Annotated[bool, _flag("--no-config", "Ignore the settings in pyproject.toml.", "Project")]
Jobs = Annotated[int | None, _flag("--jobs", "Check this many models at once; default 1.", "Project", "N")]
Scheduler = Annotated[str | None, _flag("--scheduler", "Check the models on this Dask cluster.", "Project", "ADDRESS")]
