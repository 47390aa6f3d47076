"""An object is shared between environments only if all that went into it is the same."""

import subprocess

import pytest

from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator.build.compilers import build_tools


@pytest.fixture
def compile_in(tmp_path, monkeypatch):
    """Returns the object, and how many objects the cache has then."""
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    nvcc = build_tools(find_toolkit((9, 0))) / "cached_nvcc"

    def run(name, header, *options):
        home = tmp_path / name
        (home / "include").mkdir(parents=True)
        (home / "include" / "answer.h").write_text(header)
        (home / "source.cpp").write_text("#include <answer.h>\nint answer = ANSWER;\n")
        files = ("-MF", home / "out.d", "-c", home / "source.cpp", "-o", home / "out.o")
        flags = ("--generate-dependencies-with-compile", "-isystem", home / "include", *options)
        subprocess.run([nvcc, *flags, *files], check=True)
        assert (
            str(home / "include" / "answer.h").replace(" ", "\\ ") in (home / "out.d").read_text()
        )
        return (home / "out.o").read_bytes(), len(list(tmp_path.glob("cache/objects/*/*.o")))

    return run


def test_only_the_same_text_and_options_share_an_object(compile_in):
    first, _ = compile_in("a", "#define ANSWER 1")
    assert compile_in("another place", "#define ANSWER 1") == (first, 1)
    changed, count = compile_in("c", "#define ANSWER 2")
    assert (changed != first, count) == (True, 2)
    assert compile_in("d", "#define ANSWER 1", "-DOTHER")[1] == 3


@pytest.mark.parametrize("suffix", ["o", "json"])
def test_a_damaged_entry_is_compiled_again(compile_in, tmp_path, suffix):
    first, _ = compile_in("a", "#define ANSWER 1")
    (entry,) = tmp_path.glob(f"cache/objects/*/*.{suffix}")
    entry.write_bytes(entry.read_bytes()[:40])
    assert compile_in("b", "#define ANSWER 1") == (first, 1)
