"""The JSON schema of the report. `python -m scripts.schema > docs/report.schema.json` publishes it."""

from __future__ import annotations

import json
import sys
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from xrt.core.report import SCHEMA, Report

# Fields that a stored report of this schema may be too old to have.
ADDED = {
    "CoverageSummary": ("tried",),
    "Finding": ("code", "evidence", "diagram"),
    "Run": ("notice", "scanned", "file", "delay", "cost"),
    "InvariantSummary": ("exceptions",),
    "ModelSummary": ("accounted", "skipped", "complete", "seconds", "target_seconds", "quantisation"),
}


class _Generator(GenerateJsonSchema):
    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), {"enum": ["NaN", "Infinity", "-Infinity"]}]}

    def enum_schema(self, schema: Any) -> JsonSchemaValue:
        # The lists of values may grow, and a later report must not fail this schema for that.
        found = super().enum_schema(schema)
        if schema["cls"].__name__ != "Verdict":
            found["examples"] = found.pop("enum")
        return found

    def field_is_required(self, field: Any, total: bool) -> bool:
        return True  # defaults are written too

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        found = super().model_schema(schema)
        found["required"] = [name for name in found["required"] if name not in ADDED.get(schema["cls"].__name__, ())]
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def render() -> str:
    schema = Report.model_json_schema(mode="serialization", schema_generator=_Generator)
    head = {"$schema": _Generator.schema_dialect, "title": f"xrt report, schema {SCHEMA}"}
    return json.dumps({**head, **schema, **head}, indent=2) + "\n"


if __name__ == "__main__":
    sys.stdout.write(render())
