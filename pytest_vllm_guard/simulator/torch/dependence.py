"""Decides whether a failure came from a value that the simulated GPU did not measure.

It did if the condition that failed read such a value. One that was only logged excuses nothing.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import re
import traceback
from collections.abc import Iterator
from types import FrameType

from pytest_vllm_guard.simulator.torch import unmeasured

# These fail on behalf of their caller.
_HELPERS = re.compile(
    rf"(_pytest|unittest|statistics|torch\.testing|numpy\.testing|{unmeasured.__name__})(\.|$)"
)
_CALLS = {
    unmeasured.TIME: r"\.elapsed_time\(",
    unmeasured.MEMORY: r"memory_(allocated|reserved|stats)\(",
}
_MOST_ITEMS = 1000


def reason_for(error: BaseException) -> str | None:
    """Returns why this failure says nothing, or None if it stands."""
    steps = list(traceback.walk_tb(error.__traceback__))
    helper = None
    while steps and _HELPERS.match(steps[-1][0].f_globals.get("__name__", "")):
        helper, _ = steps.pop()
    given = _mark_in(list(helper.f_locals.values())) if helper else None
    what = given or (steps and _in_the_condition(*steps[-1], is_a_call=helper is not None))
    if not what and isinstance(error.__cause__, Exception) and error.__cause__.__cause__ is None:
        return reason_for(error.__cause__)
    return f"it failed on {what}, which a simulated GPU does not measure" if what else None


def _in_the_condition(frame: FrameType, line: int, is_a_call: bool) -> str | None:
    statement = _deciding_statement(frame, line)
    if not isinstance(statement, ast.Assert | ast.If):
        # A helper's arguments have been looked at.
        value = None if is_a_call else getattr(statement, "value", None)
        return _mark_in(_values_in(value, frame)) if value else None
    condition, fails_if = statement.test, isinstance(statement, ast.If)
    lines = range(statement.lineno, (condition.end_lineno or 0) + 1)
    if isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not):
        condition, fails_if = condition.operand, not fails_if
    decision = unmeasured.decision_in(frame)
    if decision and decision.line in lines and decision.outcome == fails_if:
        return decision.what
    # In `assert memory < limit and is_right`, a comparison that held is not the cause.
    if isinstance(condition, ast.BoolOp):
        return None
    # A float on the left takes the mark off an integer, and torch.Event cannot be wrapped.
    asked = (what for what, call in _CALLS.items() if re.search(call, ast.unparse(condition)))
    return next(asked, None) or _mark_in(_values_in(condition, frame))


def _deciding_statement(frame: FrameType, line: int) -> ast.stmt | None:
    """Returns the statement at this line, or the `if` round one that only gives up."""
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return None
    around = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    )
    *_, outer, statement = None, None, *around
    value = getattr(statement, "value", None)
    gives_up = isinstance(value, ast.Call) and ast.unparse(value.func).endswith("fail")
    if isinstance(statement, ast.Raise) or gives_up:
        return outer if isinstance(outer, ast.If) else None
    return None if isinstance(statement, ast.If) else statement


def _values_in(expression: ast.expr, frame: FrameType) -> list[object]:
    return [_value_of(node, frame) for node in _read_by(expression)]


def _read_by(node: ast.AST) -> Iterator[ast.expr]:
    """Yields the variables of an expression, with their attributes and items, apart from text."""
    if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and not _has_a_call(node):
        yield node
    elif not isinstance(node, ast.JoinedStr):
        for child in ast.iter_child_nodes(node):
            yield from _read_by(child)


def _has_a_call(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Call) for each in ast.walk(node))


def _value_of(node: ast.expr, frame: FrameType) -> object:
    """Looks it up without running any of the command's code."""
    with contextlib.suppress(LookupError, AttributeError, TypeError):
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return (frame.f_locals if name in frame.f_locals else frame.f_globals)[name]
            case ast.Attribute(owner, name):
                return inspect.getattr_static(_value_of(owner, frame), name)
            case ast.Subscript(owner, key):
                if type(items := _value_of(owner, frame)) in (dict, list, tuple):
                    return items[_value_of(key, frame)]  # type: ignore[index]
    return None


def _mark_in(values: list[object]) -> str | None:
    """A list of times counts. A result that has a time beside its numbers does not."""
    for value in values:
        items = list(value.values()) if isinstance(value, dict) else value
        several = items[:_MOST_ITEMS] if isinstance(items, list | tuple) else [value]
        marks = list(map(unmeasured.mark_of, several))
        if marks and all(marks):
            return marks[0]
    return None
