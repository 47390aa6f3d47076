"""The table of seams is whole, and each of its rows is in use. tests/releases checks the rows."""

import ast
import functools
import re
import sys

import pytest
from packaging.requirements import Requirement

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.suites import PACKAGE

ROWS = seams.table()
# The first is the inventory of pytest's private names. The others are those of Python's library.
OWN_INVENTORIES = ("isolation/pytest_internals.py", "seams/")
PYTHONS_OWN = {
    *("_args_from_interpreter_flags", "_asdict", "_children", "_clear", "_exit", "_fields"),
    *("_fields_", "_getframe", "_make", "_replace", "_run_exitfuncs"),
}


@functools.cache
def sources():
    paths = (str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py"))
    return {
        path: (PACKAGE / path).read_text() for path in paths if not path.startswith(OWN_INVENTORIES)
    }


def is_foreign(module):
    return module.partition(".")[0] not in {*sys.stdlib_module_names, "pytest_vllm_guard"}


def imports_in(tree):
    """Each name that is bound to another library's object, with that object's dotted path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", ""), alias.name]))
                if is_foreign(path):
                    yield (alias.asname or alias.name).partition(".")[0], path


def root_of(node):
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return getattr(node, "id", None)


def patches_in(source):
    tree = ast.parse(source)
    imported = dict(imports_in(tree))
    own = {"self", *(node.name for node in tree.body if isinstance(node, ast.ClassDef))}
    for node in ast.walk(tree):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_stored and not isinstance(node, ast.Name) and root_of(node) in imported:
            yield ast.unparse(node)
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            sets = called == "setattr" and root_of(node.args[0]) not in own
            if sets or re.match(r"(mock\.patch|wrapt\.(wrap|patch|register|when))", called):
                yield ast.unparse(node)


def private_names_in(source):
    tree = ast.parse(source)
    names = {part for _, path in imports_in(tree) for part in path.split(".")}
    ours = {getattr(node, "name", None) for node in ast.walk(tree) if hasattr(node, "body")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", None) in ("self", "cls")
            (ours if is_own else names).add(node.attr)
    return {name for name in names - ours - PYTHONS_OWN if re.match("_[^_]", name)}


def test_only_the_table_changes_another_library():
    found = {path: list(patches_in(source)) for path, source in sources().items()}
    assert {path: patches for path, patches in found.items() if patches} == {}


def test_each_private_name_has_a_row():
    listed = {
        name
        for row in ROWS.values()
        for name in re.findall(r"\w+", " ".join([*row.places, *row.names]))
    }
    found = {path: private_names_in(source) - listed for path, source in sources().items()}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "patch",
    [
        "import torch.cuda\ntorch.cuda.synchronize = print",
        "from vllm import envs as e\nsetattr(e, 'X', 1)",
        "from triton import backends\nbackends.backends['nvidia'] = None",
        "from unittest import mock\nmock.patch('vllm.LLM')",
    ],
)
def test_the_scan_sees_a_patch(patch):
    assert len(list(patches_in(patch))) == 1


def test_the_scan_sees_a_private_name():
    source = "from vllm._ops import _norm\ndef f(self, x): return self._ours, x._theirs, x.__doc__"
    assert private_names_in(source) == {"_ops", "_norm", "_theirs"}


def test_the_source_names_each_patch_and_message_and_no_other_row():
    areas = "|".join({row.partition(".")[0] for row in ROWS})
    text = "".join(sources().values()) + (PACKAGE / OWN_INVENTORIES[0]).read_text()
    asked = set(re.findall(rf'seams\.\w+\(\s*"((?:{areas})\.\w+)"', text))
    assert asked - ROWS.keys() == set()
    unused = [key for key, row in ROWS.items() if row.form != "name" and f'"{key}"' not in text]
    assert unused == []


def test_each_row_is_well_formed():
    for row in ROWS.values():
        assert row.form in ("patch", "name", "message"), row.id
        assert row.kind in ("machine", "observer", "substitute"), row.id
        assert row.why.endswith("."), row.id
        assert not row.releases or Requirement(row.releases).specifier, row.id
        if row.form == "message":
            assert row.source, row.id
            assert row.pattern, row.id
            assert seams.pattern(row.id).search(row.sample), row.id
