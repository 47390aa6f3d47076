"""Writes the fixed text that is measured. Any change of it parts new records from old ones.

It is a harbour's log. Later entries recall earlier ones, so a good prediction needs distant tokens.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator, Sequence

_OPENING = (
    "The harbour office keeps a log of every ship that ties up at the north quay. A clerk writes "
    "down its name, its cargo and its master, and checks each entry a second time before the ship "
    "may leave. When fog closes the channel, the crews wait in the reading room and play cards.\n"
)
_FIRST_NAMES = ("Silver", "Patient", "Northern", "Little", "Golden", "Restless", "Quiet", "Red")
_LAST_NAMES = ("Heron", "Anchor", "Lantern", "Otter", "Meadow", "Comet", "Willow", "Tide", "Fox")
_CARGOES = ("timber", "salt", "copper wire", "apples", "wool", "roof tiles", "coffee", "paper")
_PLACES = ("Bergen", "Lisbon", "Osaka", "Halifax", "Mombasa", "Valparaíso", "Gdańsk")
_ASIDES = (
    "The wind rose in the afternoon, and the pilot advised the smaller boats to stay inside.",
    "def fee(tons, days):\n    if days <= 2:\n        return 3 * tons\n    return 40 * days",
    "Le gardien du phare a signalé un épais brouillard au nord de la jetée.",
    '{"berth": 7, "depth_m": 9.5, "cranes": ["east", "west"], "free": false}',
    "A crane lifts 12 crates an hour, so 84 crates take 84 / 12 = 7 hours.",
    "Der Zoll prüfte die Papiere und gab die Ladung am Abend frei.",
    "今天港口的天气很好，所有的船都按时到达。",  # noqa: RUF001
)


def harbour_log(characters: int) -> str:
    pieces, size = [], 0
    for piece in itertools.chain([_OPENING], _entries()):
        pieces.append(piece)
        if (size := size + len(piece)) >= characters:
            break
    return "".join(pieces)[:characters]


def _entries() -> Iterator[str]:
    for number in itertools.count(1):
        yield f"Entry {number}: {_arrival(number)}\n"
        if number % 2 == 0:
            earlier = 1 + _draw("earlier", number) % (number - 1)
            yield f"The clerk read entry {earlier} again. It says: {_arrival(earlier)}\n"
        if number % 3 == 0:
            yield f"{_pick(_ASIDES, number)}\n"


def _arrival(number: int) -> str:
    ship = f"{_pick(_FIRST_NAMES, number)} {_pick(_LAST_NAMES, number)}"
    load = f"{20 + _draw('tons', number) % 900} tons of {_pick(_CARGOES, number)}"
    return f"the {ship} came from {_pick(_PLACES, number)} with {load}."


def _pick(choices: Sequence[str], number: int) -> str:
    return choices[_draw(choices[0], number) % len(choices)]


def _draw(subject: str, number: int) -> int:
    """Unlike `random`, this is the same in every release of Python."""
    return zlib.crc32(f"{number} {subject}".encode())
