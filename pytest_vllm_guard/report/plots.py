"""Describes a chart of bars, which the HTML report draws."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Bar:
    series: str
    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Plot:
    title: str
    unit: str
    rows: dict[str, list[Bar]]

    def share(self, value: float) -> str:
        """Returns how much of the width this value takes."""
        largest = max(bar.high or bar.value for bars in self.rows.values() for bar in bars)
        return f"{100 * value / (largest or 1):.1f}%"
