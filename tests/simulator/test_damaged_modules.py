"""What was damaged among the simulator's modules is built again, and nothing else is."""

import os
import shutil
import subprocess

import pytest

from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.toolkit import find_toolkit
from pytest_vllm_guard.simulator import environment
from pytest_vllm_guard.simulator.build.compilers import build_tools
from tests.support.damage import DAMAGES

# As with FlashInfer's modules, compiling leaves files that ninja does not know of.
BUILD_FILE = """
    rule compile
      command = echo compile >>../steps; mkdir -p deferred/a; $
        echo code | tee $out a.resources >deferred/a/build.ninja
    rule link
      command = echo link >>../steps; cp $in $out
    build a.o: compile
    build a.so: link a.o
"""
PRODUCTS = ("a.so", "a.o", "a.resources", "deferred/a/build.ninja")


@pytest.fixture
def build(write, tmp_path):
    """Runs ninja in a folder, and returns the steps that it took."""
    ninja = build_tools(find_toolkit((10, 0))) / "ninja"
    variables = os.environ | {"FLASHINFER_WORKSPACE_BASE": str(tmp_path / "ours")}

    def run(folder):
        steps, file = write("", f"{folder}/steps"), write(BUILD_FILE, f"{folder}/a/build.ninja")
        subprocess.run([ninja, "-f", file], cwd=file.parent, env=variables, check=True)
        return steps.read_text().split()

    return run


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_module_is_built_again(build, tmp_path, damage):
    module = tmp_path / "ours/a"
    build("ours")
    for victim in (*PRODUCTS, ".checksums"):
        damage(module / victim)
        assert build("ours") == ["compile", "link"][victim == "a.so" :]
        assert {(module / name).read_text() for name in PRODUCTS} == {"code\n"}
    assert build("ours") == []


def test_a_tests_own_build_is_left_alone(build, tmp_path):
    build("theirs")
    (tmp_path / "theirs/a/vendored.so").write_text("no build makes this")
    assert build("theirs") == []
    assert (tmp_path / "theirs/a/vendored.so").exists()


@pytest.mark.parametrize("damage", ["truncated", "emptied", "zeroed", "garbled"])
def test_a_start_removes_what_the_libraries_would_trust(
    libraries, write, monkeypatch, tmp_path, damage
):
    monkeypatch.setattr(environment, "simulated_workspace", lambda _: tmp_path / "sm100")
    monkeypatch.setattr(environment, "_shared_folder", lambda name, *_: tmp_path / name)
    sources = [write("int a;", f"sm100/.cache/flashinfer/generated/a/{n}.cu") for n in "ab"]
    addons = [write("", f"tvm-ffi/{name}.so") for name in "ab"]
    for addon in addons:
        shutil.copy(libraries / "libnvidia-ml.so.1", addon)
    DAMAGES[damage](sources[0]), DAMAGES[damage](addons[0])
    environment.simulated_variables(PROFILES["b200"].simulated())
    assert [each.exists() for each in addons] == [False, True]
    assert [each.exists() for each in sources] == [damage != "garbled", True]


def test_a_build_file_does_not_outlive_the_downloads_that_it_names(write, monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "simulated_workspace", lambda _: tmp_path / "sm100")
    headers = f"{'a' * 40}/fmha/include"
    write("", f"kept/{headers}/list.h")
    modules = "sm100/.cache/flashinfer/1.0/100a/cached_ops"
    recipes = [
        write(f"flags = -I{tmp_path}/{name}/{headers} $", f"{modules}/{name}/build.ninja")
        for name in ("kept", "moved")
    ]
    environment.simulated_variables(PROFILES["b200"].simulated())
    assert [each.exists() for each in recipes] == [True, False]
