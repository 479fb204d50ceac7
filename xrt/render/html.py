"""The report as one HTML page that needs no network and runs no script."""

from __future__ import annotations

import jinja2
from markupsafe import Markup

from xrt.core.cases import shape_text
from xrt.core.report import Report
from xrt.core.wording import number
from xrt.render import charts, view


def _shown(value: object) -> object:
    """Every value is escaped after this. Control characters are spelt out, so a name cannot reorder its line."""
    if isinstance(value, Markup):
        return value
    return "" if value is None else "\n".join(map(view.plain, str(value).split("\n")))


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("xrt.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=number, shape=shape_text)
    return environment.get_template("page.html").render(report=report, view=view, charts=charts)
