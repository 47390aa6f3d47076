"""Patching through the table, on a small library of the test's own."""

import importlib
import sys

import pytest

from pytest_vllm_guard import seams
from pytest_vllm_guard.seams.rows import Seam

LIBRARY = """
    def double(x): return 2 * x
    class Base:
        def name(self): return "base"
        @staticmethod
        def zero(): return 0
    class Worker(Base): pass
"""


@pytest.fixture
def row(write, tmp_path, monkeypatch):
    """Adds a row to the table. Its library is `theirs`."""
    write("", "theirs/__init__.py")
    write(LIBRARY, "theirs/work.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(seams.unfit_modules, "errors", {})
    monkeypatch.setenv(seams.NOTES_VARIABLE, str(tmp_path))

    def add(at, kind="machine", **fields):
        monkeypatch.setitem(seams.table(), "it", Seam("it", "patch", kind, at, "Why.", **fields))
        return "it"

    yield add
    for module in ("theirs", "theirs.work"):
        sys.modules.pop(module, None)


def work():
    return importlib.import_module("theirs.work")


def test_a_patch_lasts_until_the_end_of_its_block(row):
    with seams.around(row("theirs.work:double"), lambda double, x: double(x) + 1):
        assert work().double(3) == 7
    assert work().double(3) == 6


def test_an_inherited_method_is_changed_for_the_subclass_alone(row):
    with seams.replace(row("theirs.work:Worker.name"), lambda _: "ours"):
        assert (work().Worker().name(), work().Base().name()) == ("ours", "base")
    assert "name" not in vars(work().Worker)


def test_a_static_method_stays_one(row):
    seams.around(row("theirs.work:Base.zero"), lambda zero: zero() + 1)
    assert work().Base().zero() == 1


def test_the_first_place_that_exists_is_used(row):
    assert seams.get(row(["theirs.moved:double", "theirs.work:double"])) is work().double


@pytest.mark.parametrize(
    ("at", "names"),
    [("theirs.work:triple", ()), ("theirs.moved:double", ()), ("theirs.work:Base", ("name", "x"))],
)
def test_an_absent_target_is_named_and_nothing_is_changed(row, tmp_path, at, names):
    with pytest.raises(seams.BrokenSeam, match=f"our seam it: it has no {at}"):
        seams.replace(row(at, names=names), print)
    assert (hasattr(work(), "triple"), work().Base().name()) == (False, "base")
    assert [each.id for each in seams.read_notes(tmp_path).broken] == ["it"]


def test_only_the_releases_of_a_row_need_its_target(row):
    assert seams.find(row("theirs.work:triple", releases="pytest<1")) is None
    with pytest.raises(seams.BrokenSeam):
        seams.find(row("theirs.work:triple", releases="pytest>=1"))


def test_a_hook_on_a_module_that_has_moved_is_not_silent(row):
    seams.on_import(row("theirs.moved"), print)
    with pytest.raises(seams.BrokenSeam):
        work()


def test_a_second_import_does_not_get_past_a_broken_hook(row, monkeypatch):
    told = []
    monkeypatch.setattr(seams.unfit_modules, "tell", told.append)
    seams.on_import(row("theirs.work:triple"), lambda _: seams.replace("it", print))
    for _ in range(2):
        with pytest.raises(seams.BrokenSeam, match="triple"):
            work()
    assert len(told) == 2


def test_a_module_that_lacks_a_package_is_not_taken_for_a_broken_seam(row, write):
    write("import a_package_that_is_not_installed", "theirs/work.py")
    with pytest.raises(ModuleNotFoundError):
        seams.find(row("theirs.work:double"))


@pytest.mark.parametrize("kind", ["machine", "observer", "substitute"])
def test_the_use_of_a_substitute_is_noted(row, tmp_path, kind):
    seams.replace(row("theirs.work:double", kind), print)
    assert bool(seams.read_notes(tmp_path).substitutes) == (kind == "substitute")
