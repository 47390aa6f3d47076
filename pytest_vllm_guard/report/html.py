"""Renders a verdict as one page that needs no network and no script."""

from __future__ import annotations

from pathlib import Path

import jinja2

from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.report import coverage, heat_maps, manifests, verdict
from pytest_vllm_guard.report.deployment_text import memory_rows

_LOOKS = {
    coverage.NUMBERS: "emulated",
    coverage.RAN: "host-only",
    coverage.HOST_SIDE: "host-only",
    coverage.PARTLY: "unchecked",
    coverage.UNCHECKED: "unchecked",
}


def render(shown: verdict.Verdict) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: fit_to_show(value) if type(value) is str else value,
    )
    environment.globals.update(
        words=verdict, maps=heat_maps, memory_rows=memory_rows, manifests=manifests, looks=_LOOKS
    )
    page = "decision.html" if shown.decision else "report.html"
    return environment.get_template(page).render(verdict=shown)
