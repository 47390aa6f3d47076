"""Describes a chart of bars, and makes a figure of it."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_vllm_guard.report.document import Figure, Meter


@dataclass(frozen=True)
class Bar:
    series: str
    value: float
    low: float | None = None
    high: float | None = None


def plot(title: str, unit: str, bars: dict[str, list[Bar]]) -> Figure:
    """Of the bars with one name, the last stands out."""
    full = max((bar.high or bar.value for each in bars.values() for bar in each), default=0) or 1
    rows = []
    for name, its_bars in bars.items():
        for bar in its_bars:
            ends = ((bar.low or 0) / full, bar.high / full) if bar.high else ()
            look = "second" if bar is its_bars[-1] else "first"
            meter = Meter(bar.series, look, share=bar.value / full, interval=ends)
            label = name if bar is its_bars[0] else ""
            rows.append((label, bar.series, meter, f"{bar.value:,.2f} {unit}"))
    return Figure(rows, title, look="plot")
