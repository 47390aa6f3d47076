"""The words that requests are made of. The miniature's tokenizer keeps them short."""

from __future__ import annotations

import random

PLAIN = ("the", "river", "stone", "light", "green", "house", "small", "water", "north", "paper")
WIDE = ("é", "ñu", "Ж", "ש", "日本", "한", "€", "—", "🙂", "𝄞")
"""Their characters take two, three and four bytes in UTF-8."""
TOOLS = ("get_weather", "find", "add_note", "get_time")
KEYS = ("city", "count", "unit", "text", "level", "items", "open", "place")


def sentence(draws: random.Random, plain: int, wide: int = 0) -> str:
    """No word comes twice, and the first is plain."""
    first, *others = draws.sample(PLAIN, plain)
    others += draws.sample(WIDE, wide)
    draws.shuffle(others)
    return " ".join([first, *others])
