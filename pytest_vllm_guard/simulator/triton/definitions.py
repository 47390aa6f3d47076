"""Says where a Triton kernel is written, and what its code is, whatever its name."""

from __future__ import annotations

import ast
from typing import Any, NamedTuple

from pytest_vllm_guard.core.cache import fingerprint


class Definition(NamedTuple):
    module: str = ""
    digest: str = ""


def definition_of(function: Any) -> Definition:
    """torch.compile writes its modules anew, and also copies other kernels into them."""
    module = getattr(function, "__module__", None) or ""
    if not _is_triton(function) or module.partition(".")[0] == "torch":
        return Definition()
    return Definition(module, fingerprint(_code_of(function, {})))


def _is_triton(value: object) -> bool:
    return isinstance(getattr(value, "src", None), str) and hasattr(value, "fn")


def _code_of(function: Any, seen: dict[str, int]) -> list[str]:
    """Leaves out comments and the names of functions, and takes in the helpers that it calls."""
    seen[function.src] = len(seen)
    tree = ast.parse(function.src).body[0]
    assert isinstance(tree, ast.FunctionDef)
    body = ast.Module(tree.body[bool(ast.get_docstring(tree)) :], [])
    helpers = []
    for node in ast.walk(body):
        if isinstance(node, ast.Name) and _is_triton(it := function.fn.__globals__.get(node.id)):
            helpers += [] if it.src in seen else _code_of(it, seen)
            node.id = f"helper{seen[it.src]}"
    return [ast.unparse(body), *helpers]
