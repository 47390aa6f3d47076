"""How `upgrade` and `bisect` install stacks. Two small wheels take the place of ten gigabytes."""

import contextlib
import platform
import shutil
import subprocess
import zipfile

import pytest

from pytest_vllm_guard.core.cache import build_once, fingerprint
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.upgrade import borrowing, index, installer, stacks
from tests.support.damage import DAMAGES

SOURCE = "answer = " + " + ".join(["1"] * 42)


def write_wheel(folder, name, metadata="", version="9.9"):
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": SOURCE,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "".join(f"{path},,{len(text)}\n" for path, text in files.items())
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in (files | {f"{info}/RECORD": f"{record}{info}/RECORD,,\n"}).items():
            wheel.writestr(path, text)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Installs the stack, and returns its Python and what the user was told."""
    for name in ("vllm", "flashinfer_python"):
        write_wheel(tmp_path, name)
    monkeypatch.setattr(installer, "COMPILER_WHEELS", "vllm")
    for name, value in {
        "VLLM_GUARD_CACHE": tmp_path / "cache",
        "UV_CACHE_DIR": tmp_path / "uv",
        "UV_FIND_LINKS": tmp_path,
        "UV_OFFLINE": 1,
        "UV_PYTHON_DOWNLOADS": "never",
        "PYTHONDONTWRITEBYTECODE": "",
    }.items():
        monkeypatch.setenv(name, str(value))

    def run():
        said = []
        return installer.install(
            installer.Release("vllm", "9.9"), PROFILES["b200"].simulated(), said.append
        ), said

    return run


def answer_of(python):
    return subprocess.check_output([python, "-c", "import vllm; print(vllm.answer)"], cwd="/")


@pytest.mark.parametrize(
    ("victim", "damage"),
    [
        ("lib/*/*/vllm/__init__.py", DAMAGES["truncated"]),
        ("lib/*/*/vllm", shutil.rmtree),
        ("lib/*/*/vllm-*/METADATA", DAMAGES["emptied"]),
        ("lib/*/*/vllm-*/RECORD", DAMAGES["emptied"]),
        ("pyvenv.cfg", DAMAGES["deleted"]),
        ("bin/python", DAMAGES["deleted"]),
    ],
)
def test_a_damaged_stack_is_installed_again(install, victim, damage):
    python, _ = install()
    damage(*python.parents[1].glob(victim))
    assert "is damaged; installing vLLM 9.9 again" in install()[1][0]
    assert answer_of(python) == b"42\n"
    assert install()[1] == []


def test_damaged_bytecode_is_only_deleted(install):
    python, _ = install()
    answer_of(python)
    DAMAGES["truncated"](*python.parents[1].glob("lib/*/*/vllm/__pycache__/*"))
    assert install()[1] == []
    assert answer_of(python) == b"42\n"


def test_the_settings_of_vllms_image_do_not_reach_a_stack(install, write, monkeypatch):
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "1")
    monkeypatch.setenv("UV_OVERRIDE", str(write("flashinfer-python==1.0", "overrides.txt")))
    assert answer_of(install()[0]) == b"42\n"


def test_a_release_that_no_python_here_suits_says_so(install, tmp_path):
    write_wheel(tmp_path, "vllm", "Requires-Python: <3.10\n")
    here = platform.python_version()
    with pytest.raises(SetupError, match=f"needs Python <3.10, and this is {here}.*UV_PYTHON"):
        install()


def test_releases_are_listed_from_the_index(install, tmp_path):
    for version in ("1.0", "1.0.post1", "1.1rc1", "1.2", "1.10"):
        write_wheel(tmp_path, "vllm", version=version)
    assert index.releases_between("vllm", "1.0", "9.9") == ["1.0.post1", "1.2", "1.10"]
    assert index.releases_between("vllm", "1.2", "1.11.dev3+g12ab") == ["1.10"]
    with pytest.raises(SetupError, match=r"before 1\.0 could not be listed"):
        index.releases_between("vllm", "0.5", "1.2")


@pytest.fixture
def lend(install, tmp_path, monkeypatch):
    def overlay(python, *_):  # the real one needs our dependencies
        return build_once(f"overlays/{fingerprint(python)}", lambda _: None)

    def lent(version, lender):
        write_wheel(tmp_path, "vllm", version=version)
        return lender.lend(installer.Release("vllm", version), PROFILES["b200"].simulated())

    monkeypatch.setattr(stacks, "_overlay", overlay)
    monkeypatch.setattr(borrowing, "STACK_GB", 0.5)
    return lent


def test_a_lender_removes_all_that_it_installed_and_nothing_else(install, lend, tmp_path):
    kept, _ = install()
    users_wheels = sorted(tmp_path.glob("uv/**/*"))
    lender = borrowing.Lender()
    with contextlib.closing(lender), lend("9.9", lender), lend("1.0", lender) as borrowed:
        assert answer_of(borrowed.python) == b"42\n"
    assert list(tmp_path.glob("cache/stacks/[!.]*")) == [kept.parents[1]]
    assert not borrowed.overlay.exists()
    assert sorted(tmp_path.glob("uv/**/*")) == users_wheels


def test_a_stack_goes_when_the_next_needs_its_room(lend):
    for most_gb, stays in ((1, True), (0.5, False)):
        with contextlib.closing(borrowing.Lender(most_gb)) as lender:
            with lend("1.0", lender) as first:
                pass
            with lend("2.0", lender):
                assert first.python.exists() == stays


def test_a_stack_that_another_uses_is_never_removed(install, lend):
    lender = borrowing.Lender(0.5)
    with lend("9.9", lender) as stack:
        with pytest.raises(borrowing.NoRoom, match="raise --disk"), lend("1.0", lender):
            pass
        lender.close()
    with subprocess.Popen([stack.python, "-c", "input()"], stdin=subprocess.PIPE) as other:
        lender.close()
        other.communicate(b"\n")
    assert install()[1] == []  # `upgrade` finds it there, and keeps it from now on
    lender.close()
    assert stack.python.exists()
