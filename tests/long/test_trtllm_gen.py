"""trtllm-gen's kernels come from a repository on loopback, which flashinfer-cubin fills."""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import time
from collections import Counter

import pytest
import uv

from ci.maintain.suite_runs import python_of
from ci.maintain.support_window import RELEASES
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.simulator.environment import stand_in_variables
from tests.support import launcher_calls
from tests.support.helpers import FLASHINFER_ALONE, MIDDLE, NEWEST, OLD
from tests.support.repository import Repository, installed, on_the_path

WITH_CUBINS = "flashinfer-0.6.11"
FLASHINFERS_TRIES = 4
SUPPORTED = [*RELEASES.values()]
ASKS_TWICE = """
    import pytest
    from flashinfer.jit.attention import gen_trtllm_gen_fmha_module

    @pytest.mark.parametrize("time", range(2))
    def test_asks(gpu, time): gen_trtllm_gen_fmha_module()
"""


def cubins_of(stack):
    return installed(stack, "flashinfer_cubin") / "cubins"


def reasons(run):
    return {each["reason"] for each in run.results.values() if each["outcome"] != "passed"}


def assert_its_calls_are_modelled(stack, variables):
    """Reads what the built launcher imports, which also vouches for the reading of its source."""
    where = (
        "from pytest_vllm_guard.simulator import activate; activate('b200');"
        "from flashinfer.jit.attention import gen_trtllm_gen_fmha_module as module;"
        "print(module().jit_library_path)"
    )
    command = [python_of(stack), "-c", where]
    library = subprocess.check_output(command, env=os.environ | variables, text=True).split()[-1]
    imported = launcher_calls.imported_by(library)
    assert "cuModuleLoadData" in imported
    assert launcher_calls.unmodelled(imported) == set()
    of_the_driver = {name for name in imported if re.match("cu[A-Z]|cudaFunc", name)}
    assert of_the_driver <= launcher_calls.written_in(installed(stack, "flashinfer"))


@pytest.mark.parametrize("release", dict.fromkeys(SUPPORTED))
def test_the_launcher_of_each_supported_release_makes_only_modelled_calls(release, tmp_path):
    wanted = f"flashinfer-python=={release}"
    install = [uv.find_uv_bin(), "pip", "install", "--no-deps", "--target", tmp_path, wanted]
    # The oldest has no wheel, and needs torch to build one.
    is_oldest = release == SUPPORTED[0]
    if not is_oldest:
        subprocess.run(install, check=True)
    package = installed(OLD, "flashinfer") if is_oldest else tmp_path / "flashinfer"
    calls = launcher_calls.written_in(package)
    assert "cuModuleLoadData" in calls
    assert launcher_calls.unmodelled(calls) == set()


def test_kernels_are_downloaded_once_and_launched(run_suite, write, tmp_path):
    write("import sys; sys.modules['flashinfer_cubin'] = None", "site/without_cubins.py")
    downloads = tmp_path / ".cache/flashinfer/cubins"
    with Repository(cubins_of(WITH_CUBINS)) as repository:
        variables = repository.variables(tmp_path) | on_the_path(tmp_path / "site")

        def run(chosen, *options, **changes):
            options = ("-pwithout_cubins", "-m", "b200", "-k", chosen, *options)
            return run_suite(WITH_CUBINS, *options, env=variables | changes)

        small = "trtllm-gen and (test_small_prefill or test_small_decode)"
        first = run(small, "-n2")
        assert first.status == 0
        assert len(first.results) > 20
        assert {(r["outcome"], r["evidence"]) for r in first.results.values()} == {
            ("passed", "host-only")
        }
        probe, *fetched = repository.requests
        assert probe == fetched[0]
        assert set(Counter(fetched).values()) == {1}
        kernels = sorted(downloads.rglob("*.cubin"))
        assert 5 < len(kernels) == len(fetched) - 2

        # The folder now has some kernels, and none of this head size.
        (bug,) = run("flashinfer_3343").results.values()
        assert (bug["outcome"], bug["known_bug"]) == ("failed", "flashinfer_3343")

        repository.requests.clear()
        saved = shutil.copytree(downloads, tmp_path / "from a connected machine")
        for kernel in kernels[::2]:
            kernel.unlink()
        offline = run(small, FLASHINFER_NO_DOWNLOAD="1")
        assert set(offline.outcomes.values()) == {"passed", "not_checked"}
        (advice,) = reasons(offline)
        assert "FLASHINFER_NO_DOWNLOAD is set; unset it" in advice
        assert not repository.requests

        repository.answer = lambda path: 404
        assert "lacks a file" in "".join(reasons(run(small)))
        assert set(Counter(repository.requests).values()) <= {1, 2}

        repository.requests.clear()
        shutil.copytree(saved, advice.rpartition(" to ")[2], dirs_exist_ok=True)
        assert set(run(small).outcomes.values()) == {"passed"}
        assert not repository.requests

    assert_its_calls_are_modelled(WITH_CUBINS, variables | {"FLASHINFER_NO_DOWNLOAD": "1"})


def test_the_newest_launcher_runs(run_suite, tmp_path):
    """No wheel that we can install has its kernels, so it launches those of an older release.

    None is executed. Their list gets the fields that this launcher has added, each of them 0.
    """
    (older,) = cubins_of(WITH_CUBINS).glob("*/fmha/trtllm-gen")
    listing = (older / "include/flashInferMetaInfo.h").read_text()
    headers = installed(NEWEST, "flashinfer") / "data/include/flashinfer/trtllm/fmha"
    read = re.findall(r"[mM]eta\.(m\w+)", (headers / "fmhaKernels.cuh").read_text())
    added = "".join(f"bool {name};" for name in sorted(set(read)) if f" {name};" not in listing)
    listing = listing.replace("const char* sha256;", f"const char* sha256; {added}").encode()
    checksums = f"{hashlib.sha256(listing).hexdigest()} include/flashInferMetaInfo.h".encode()
    made = {"flashInferMetaInfo.h": listing, "checksums.txt": checksums}

    def answer(path):
        name = path.rpartition("/")[2]
        return made.get(name) or (older / name).read_bytes()

    with Repository(answer=answer) as repository:
        variables = repository.variables(tmp_path) | {"FLASHINFER_CUBIN_CHECKSUM_DISABLED": "1"}
        chosen = "(trtllm-gen and test_small) or (test_step and default and 32x8)"
        run = run_suite(NEWEST, "-m", "b200", "-k", chosen, env=variables)
        passed = [each["case"] for each in run.results.values() if each["outcome"] == "passed"]
        assert run.status == 0
        assert {case["api"] for case in passed} == {"paged_prefill", "batch_decode", "vllm"}
        assert_its_calls_are_modelled(NEWEST, variables)


@pytest.fixture
def ask(run_pytest, write):
    """Runs two tests that need the list of kernels, each in a process of its own."""
    write(ASKS_TWICE)

    def run(variables, *options, stack=FLASHINFER_ALONE, gpu="sim"):
        options = (f"--guard-gpu={gpu}", "--guard-mode=fresh", "-m", "b200", *options)
        return run_pytest(*options, python=python_of(stack), env=variables)

    return run


@pytest.mark.parametrize("stack", [OLD, FLASHINFER_ALONE, NEWEST])
def test_flashinfers_switch_stops_every_release(ask, tmp_path, stack):
    with Repository(answer=lambda path: 503) as repository:
        run = ask(repository.variables(tmp_path) | {"FLASHINFER_NO_DOWNLOAD": "1"}, stack=stack)
    (reason,) = reasons(run)
    assert "FLASHINFER_NO_DOWNLOAD is set" in reason
    assert not repository.requests


def test_workers_share_one_round_of_retries_and_the_next_run_has_its_own(ask, tmp_path):
    with Repository(answer=lambda path: 503) as repository:
        for runs in (1, 2):
            run = ask(repository.variables(tmp_path), "-n2", "--dist=each", "--testrunuid=same")
            assert "4 skipped" in run.output
            assert len(repository.requests) == runs * (1 + FLASHINFERS_TRIES)


def test_a_real_gpu_gets_one_round_of_retries(ask, libraries, tmp_path):
    """The stand-in is preloaded as a driver would be, so the plugin takes the GPU for real."""
    driver = stand_in_variables(PROFILES["b200"], libraries)
    with Repository(answer=lambda path: 503) as repository:
        run = ask(repository.variables(tmp_path) | driver, gpu="real")
    assert "SIMULATED" not in run.output
    (reason,) = reasons(run)
    assert "answers 503" in reason
    assert len(repository.requests) == 1 + FLASHINFERS_TRIES


def test_a_proxy_and_a_named_folder_are_used(ask, tmp_path):
    with Repository(answer=lambda path: 403) as direct, Repository(cubins_of(MIDDLE)) as proxy:
        variables = direct.variables(tmp_path) | {
            "http_proxy": f"http://{proxy.address}",
            "no_proxy": "",
            "NO_PROXY": "",
            "FLASHINFER_CUBIN_DIR": str(tmp_path / "named"),
        }
        assert list(ask(variables).outcomes.values()) == ["passed"] * 2
    assert not direct.requests
    assert list((tmp_path / "named").rglob("flashInferMetaInfo.h"))


def test_a_folder_can_be_the_repository(ask, tmp_path):
    with Repository() as unused:
        mirror = {"FLASHINFER_CUBINS_REPOSITORY": str(cubins_of(MIDDLE))}
        assert list(ask(unused.variables(tmp_path) | mirror).outcomes.values()) == ["passed"] * 2


def test_a_slow_download_is_no_hang(ask, tmp_path):
    with Repository(cubins_of(MIDDLE), lambda path: time.sleep(4)) as slow:
        run = ask(slow.variables(tmp_path), "--timeout=8")
    assert list(run.outcomes.values()) == ["passed"] * 2
    assert "vllm-guard: downloading a kernel" in run.output


def test_a_sign_in_page_is_not_taken_for_a_kernel(ask, tmp_path):
    with Repository(answer=lambda path: b"<html>Sign in</html>") as portal:
        (reason,) = reasons(ask(portal.variables(tmp_path)))
    assert "what arrived has the wrong checksum" in reason
    assert len(portal.requests) == 2  # the probe, and one download


def test_a_server_that_never_answers_is_given_up(ask, tmp_path):
    with Repository() as unused, socket.create_server(("127.0.0.1", 0)) as silent:
        address = {"FLASHINFER_CUBINS_REPOSITORY": f"http://127.0.0.1:{silent.getsockname()[1]}/"}
        (reason,) = reasons(ask(unused.variables(tmp_path) | address))
    assert "cannot be reached (ReadTimeout)" in reason


def test_a_folder_that_cannot_be_written_is_named(ask, write, tmp_path):
    folder = {"FLASHINFER_CUBIN_DIR": str(write("", "a file") / "cubins")}
    with Repository(cubins_of(MIDDLE)) as repository:
        (reason,) = reasons(ask(repository.variables(tmp_path) | folder))
    assert "it cannot be saved (Not a directory)" in reason


def test_a_missing_kernel_excuses_no_other_failure(ask, write, tmp_path):
    write("""
        from flashinfer.jit import cubin_loader
        def test_goes_on_without_it(gpu):
            cubin_loader.get_cubin("absent.cubin", "")
            assert 1 == 2
    """)
    with Repository(answer=lambda path: 404) as repository:
        assert list(ask(repository.variables(tmp_path)).outcomes.values()) == ["failed"]
