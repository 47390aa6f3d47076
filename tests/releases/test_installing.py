"""How `upgrade` installs a stack. Two small wheels take the place of ten gigabytes."""

import platform
import shutil
import subprocess
import zipfile

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.upgrade import installer
from tests.support.damage import DAMAGES

SOURCE = "answer = " + " + ".join(["1"] * 42)


def write_wheel(folder, name, metadata=""):
    info = f"{name}-9.9.dist-info"
    files = {
        f"{name}/__init__.py": SOURCE,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 9.9\n{metadata}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "".join(f"{path},,{len(text)}\n" for path, text in files.items())
    with zipfile.ZipFile(folder / f"{name}-9.9-py3-none-any.whl", "w") as wheel:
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
        return installer.install("9.9", PROFILES["b200"].simulated(), said.append), said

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
