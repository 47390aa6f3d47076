"""Prints a document as one page that needs no network and no script."""

from __future__ import annotations

from pathlib import Path

import jinja2

from pytest_vllm_guard.report import document as doc
from pytest_vllm_guard.report.printers.limits import LengthLimits

# These keep the page quick, however many results there are.
_LIMITS = LengthLimits(doc.Detail.PAGE, items=100, characters=2000)


def render(report: doc.Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["a"] = isinstance
    return environment.get_template("page.html").render(report=_LIMITS.of_report(report), doc=doc)
