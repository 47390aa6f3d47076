"""Every instruction that computes, on 262,144 rows of operands. Any NaN equals any other."""

from __future__ import annotations

import numpy as np
import pytest
import torch

from ci.maintain.executor_on_card import card, operands
from ci.maintain.executor_on_card.instructions import Instruction, instructions, kernel_for
from tests.support import executor_driver
from tests.support.executor_driver import Array, launch


def is_known(instruction: Instruction) -> bool:
    rows = np.zeros((32, len(instruction.types)), np.uint64)
    return launch(kernel_for(instruction), "one", rows, threads=1) == "finished"


def allowed_error(instruction: Instruction, rows: Array, expected: Array) -> Array:
    """The PTX manual's bound for an approximation, doubled because ours errs too."""
    opcode, *modifiers, kind = instruction.name.split(".")
    size, limits = np.abs(expected), torch.finfo(operands.float_type(kind))
    bound: Array = 2 * limits.eps * np.maximum(size, limits.tiny)
    if opcode == "tanh" and kind == "f32":
        bound = 2**-11 * size
    elif opcode == "lg2":
        bound = 2**-22 * np.maximum(size, 1)
    elif opcode in ("sin", "cos"):
        bound = 2**-21 * np.maximum(np.abs(operands.numbers_in(rows[:, 1], kind)), 2)
    elif kind == "f64" and "ftz" in modifiers:
        bound = 2**-20 * size
    return 2 * bound


@np.errstate(all="ignore")
def differing_rows(instruction: Instruction, ours: Array, theirs: Array) -> Array:
    differs = np.zeros(len(ours), bool)
    for index in instruction.results:
        kind = instruction.types[index]
        if not operands.float_type(kind):
            differs |= ours[:, index] != theirs[:, index]
            continue
        found, expected = (operands.numbers_in(each[:, index], kind) for each in (ours, theirs))
        agrees = (found == expected) & (np.signbit(found) == np.signbit(expected))
        agrees |= np.isnan(found) & np.isnan(expected)
        if {"approx", "full"} & {*instruction.name.split(".")}:
            # An infinity is the next number after the largest.
            largest = torch.finfo(operands.float_type(kind)).max
            found, expected = found.clip(-largest, largest), expected.clip(-largest, largest)
            agrees |= np.abs(found - expected) <= allowed_error(instruction, ours, expected)
        differs |= ~agrees.all(axis=1)
    return np.flatnonzero(differs)


@pytest.mark.parametrize("instruction", [*filter(is_known, instructions())], ids=lambda e: e.name)
def test_instruction(instruction: Instruction, monkeypatch: pytest.MonkeyPatch) -> None:
    ptx, grid = kernel_for(instruction), (operands.ROWS // 32, 1, 1)
    try:
        card.load(ptx.encode())
    except card.InvalidPtx:
        pytest.skip("the driver does not take this spelling")
    make = operands.exact_factor if instruction.name.startswith("mma") else operands.source
    ours = np.zeros((operands.ROWS, len(instruction.types)), np.uint64)
    for index in instruction.sources:
        ours[:, index] = make(instruction.types[index], index)
    theirs = ours.copy()
    assert launch(ptx, "one", ours, grid=grid, threads=1) == "finished"
    monkeypatch.setattr(executor_driver, "execute", card.execute)
    launch(ptx, "one", theirs, grid=grid)
    if len(rows := differing_rows(instruction, ours, theirs)):
        lines = [f"{len(rows)} rows differ, in {instruction.text}"]
        for row in rows[:: -(-len(rows) // 12)]:
            found = " ".join(f"{each:x}" for each in ours[row])
            expected = " ".join(f"{each:x}" for each in theirs[row, instruction.results])
            lines.append(f"{found}, but the card gives {expected}")
        pytest.fail("\n".join(lines), pytrace=False)
