"""The files that may have a kernel of vLLM's are found by its name."""

import io
import tarfile

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.simulator.sources import csrc_folder
from pytest_vllm_guard.simulator.sources.files import files_for


def test_a_kernel_is_found_through_the_headers_that_lead_to_it(write, tmp_path):
    files = {
        "own.cu": "template <int N>\n__global__ void __launch_bounds__(32)\n    norm(int*) {}",
        "inner.cuh": "__global__ void norm(float*) {}",
        "moe/outer.h": '#include "../inner.cuh"',
        "moe/user.cu": '#include "outer.h"',
        "caller.cu": "__global__ void other() { norm(0); }",
        "longer.cu": "__global__ void rms_norm(int*) {}",
        "rocm/own.cu": "__global__ void norm(int*) {}",
    }
    for name, text in files.items():
        write(text, f"csrc/{name}")
    csrc = tmp_path / "csrc"
    assert files_for("norm", csrc) == [csrc / "own.cu", csrc / "moe/user.cu"]


def packed(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"vllm-1/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def test_only_the_kernels_of_the_installed_release_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(csrc_folder, "versions", lambda: {"vllm": "1.2+cu130"})
    files = {"csrc/torch_bindings.cpp": "", "csrc/../../out": "", "setup.py": ""}
    csrc = csrc_folder.find_csrc(packed(tmp_path / "a.tgz", files | {"PKG-INFO": "Version: 1.2"}))
    assert {each.name for each in csrc.parent.glob("[!.]*")} == {"csrc", "PKG-INFO"}
    assert not list(tmp_path.rglob("out"))
    with pytest.raises(SetupError, match=r"is of vLLM 1\.3, but 1\.2"):
        csrc_folder.find_csrc(packed(tmp_path / "b.tgz", files | {"PKG-INFO": "Version: 1.3"}))
    (tmp_path / "cut.tgz").write_bytes((tmp_path / "a.tgz").read_bytes()[:90])
    with pytest.raises(SetupError, match="cannot unpack"):
        csrc_folder.find_csrc(tmp_path / "cut.tgz")
