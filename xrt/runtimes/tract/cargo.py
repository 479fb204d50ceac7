"""The Cargo package of a hand-over."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from xrt.extend import Setup

_TYPES = {"bool": "bool", "float16": "f16", "float32": "f32", "float64": "f64"}
_TYPES.update({f"{sign}int{bits}": f"{sign or 'i'}{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)})
_RESERVED = """
    abstract as async await become box break const continue crate do dyn else enum extern false final fn for gen if impl
    in let loop macro match mod move mut override priv pub ref return self static struct super trait true try type
    typeof unsafe unsized use virtual where while yield
""".split()
_FILES = {"Cargo.toml": "Cargo.toml", "lib.rs": "src/lib.rs", "recorded.rs": "tests/recorded.rs"}


def _word(name: str, prefix: str) -> str:
    word = re.sub(r"[^a-z0-9]+", "_", re.sub(r":0$", "", name).rpartition("/")[2].lower()).strip("_")
    return word if word[:1].isalpha() and word not in _RESERVED else f"{prefix}_{word}".rstrip("_")


def _literal(text: object) -> str:
    """A Rust string, in which nothing from the model can be code."""
    return '"' + "".join(c if " " <= c <= "~" and c not in '"\\' else f"\\u{{{ord(c):x}}}" for c in str(text)) + '"'


def _fields(ports: Sequence[Mapping[str, Any]], prefix: str) -> list[dict[str, Any]]:
    fields: list[dict[str, Any]] = []
    for index, port in enumerate(ports):
        word = _word(port["source"] or port["name"], prefix)
        while any(field["word"] == word for field in fields):
            word += f"_{index}"
        shape = ", ".join(
            str(size if isinstance(size, int) else _word(size or "any", "size")) for size in port["shape"] or ()
        )
        fields.append({**port, "index": index, "word": word, "type": _TYPES[port["dtype"]], "sizes": shape})
    return fields


def package(handover: Mapping[str, Any], version: str, setup: Setup) -> dict[str, str]:
    """Its files' texts, by their paths."""
    import jinja2

    inputs, outputs = _fields(handover["inputs"], "input"), _fields(handover["outputs"], "output")
    by_input, by_output = ({field["name"]: field for field in side} for side in (inputs, outputs))
    kept = [each for each in handover["state"] if each["first"]]
    state = [{"input": by_input[s["input"]], "output": by_output[s["output"]], "first": s["first"]} for s in kept]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["literal"] = _literal
    values = {
        "crate": _word(handover["model"], "model") + "_model",
        "version": version,
        "modern": tuple(map(int, version.split(".")[:2])) >= (0, 23),
        "fixed_shapes": setup.fixed_shapes,
        "ignore_value_info": setup.undeclared,
        "every_input": inputs,
        "inputs": [field for field in inputs if all(field is not each["input"] for each in state)],
        "outputs": [field for field in outputs if all(field is not each["output"] for each in state)],
        "state": state,
    }
    return {path: templates.get_template(f"{name}.jinja").render(values) for name, path in _FILES.items()}
