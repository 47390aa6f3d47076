"""Whose fault an error of a rehearsal is: vLLM's, this machine's, or ours."""

import errno
import json
import os
import pickle
import subprocess
import sys
import types

import pytest

from pytest_vllm_guard.core.findings import blame
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.start.errors import explain, lack_of_this_machine
from pytest_vllm_guard.simulator.cuda import ledger


class OutOfMemoryError(RuntimeError):
    pass


@pytest.fixture(autouse=True)
def no_simulator(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "torch", types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError)
    )
    monkeypatch.setattr(ledger, "follows_a_listed_call", lambda: False)
    monkeypatch.setattr(ledger.log, "peek", lambda _kind: [])
    yield
    ledger.take_doubt()


def finding_of(error, file="/stack/vllm/v1/worker/gpu_worker.py", function="work"):
    try:
        exec(compile("raise error", file, "exec").replace(co_name=function), {"error": error})
    except Exception as raised:
        return explain(raised, is_simulated=True).finding


def system_error(number):
    return OSError(number, os.strerror(number))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (MemoryError(), "ran out of memory"),
        (system_error(errno.ENOMEM), "ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried"), "out of memory"),
        (system_error(errno.ENOSPC), "disk of this machine is full"),
        (system_error(errno.EDQUOT), "disk of this machine is full"),
        (system_error(errno.EROFS), "read-only"),
        (system_error(errno.EMFILE), "ulimit"),
        (ModuleNotFoundError("No module named 'lmcache.v1'"), "lmcache is not installed"),
        (ImportError("Please install vllm[audio] for audio support"), "not installed"),
    ],
)
def test_what_this_machine_lacks_is_a_gap_that_names_it(error, words):
    wrapped = RuntimeError("Engine core initialization failed")
    wrapped.__cause__ = error
    finding = finding_of(wrapped)
    assert (finding.kind, words in finding.summary) == ("harness", True)
    assert words in lack_of_this_machine(type(error).__name__, str(error))


@pytest.mark.parametrize(
    "error",
    [
        OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        ValueError("No available memory for the cache blocks"),
        NotImplementedError("FP8 KV cache is not supported"),
        ModuleNotFoundError("No module named 'pytest.moved'"),
    ],
)
def test_the_gpus_memory_a_refusal_and_a_broken_import_are_theirs(error):
    assert finding_of(error).kind == "exception"
    assert lack_of_this_machine(f"torch.{type(error).__name__}", str(error)) is None


@pytest.mark.parametrize(
    ("file", "kind"),
    [("trtllm_mnnvl_ar", "exception"), ("allreduce", "exception"), ("mnnvl", "harness")],
)
def test_flashinfers_all_reduce_is_excused_only_where_it_meets_other_ranks(file, kind):
    assert finding_of(ValueError("no"), f"/stack/flashinfer/comm/{file}.py").kind == kind


def test_an_all_reduce_that_cannot_be_imported_fails_on_a_real_gpu_too():
    error = TypeError("type 'array.array' is not subscriptable")
    assert (
        finding_of(error, "/stack/flashinfer/comm/fd_exchange.py", "<module>").kind == "exception"
    )


@pytest.mark.parametrize("error", [IndexError("empty"), CheckFailed("progress", "no token")])
def test_an_uncomputed_value_casts_doubt_until_its_stage_has_passed(error, tmp_path):
    ledger.note_uncomputed_read("torch's eq")
    finding = finding_of(error)
    assert (finding.kind, "torch's eq" in finding.summary) == ("harness", True)
    ledger.note_uncomputed_read("torch's eq")
    Journal(tmp_path / "journal", is_simulated=False).begin("KV cache")
    assert finding_of(error).kind != "harness"


def test_a_crash_would_find_the_doubt_in_the_journal_and_a_whole_run_does_not(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(ledger, "take_problems", lambda: ledger.Problems([], []))
    monkeypatch.setattr(ledger, "on_doubt", None)
    journal = Journal(tmp_path / "journal", is_simulated=True)

    def gaps():
        return json.loads((tmp_path / "journal").read_text())["rehearsal"]["gaps"]

    ledger.note_uncomputed_read("torch's eq")
    assert "torch's eq" in gaps()[0]
    journal.found.finished = True
    journal.save()
    assert gaps() == []


def test_the_journal_holds_no_secret(tmp_path):
    journal = Journal(tmp_path / "journal", is_simulated=False)
    journal.add_gap("it could not reach redis://user:hunter2hunter2@cache", "harness")
    journal.save()
    assert "hunter2" not in "".join(each.read_text() for each in tmp_path.glob("journal*"))


def test_another_process_writes_to_the_journal(tmp_path):
    journal = Journal(tmp_path / "journal", is_simulated=False)
    source = """if True:
        import pickle, sys
        journal = pickle.load(sys.stdin.buffer)
        journal.add_gap("no plan", "unaudited")
        journal.leave_out("No processor.", "no_processor")
        journal.note_check("plan")
        journal.save()
    """
    journal.begin("load")
    subprocess.run([sys.executable, "-c", source], input=pickle.dumps(journal), check=True)
    assert '"load"' in (tmp_path / "journal").read_text()
    journal.save()
    found = journal.found
    assert (found.gaps, found.is_in_doubt, found.checks) == (["no plan"], False, ["plan"])
    assert (found.left_out, found.left_out_codes) == (["No processor."], ["no_processor"])


def test_an_absent_package_excuses_only_an_error_that_names_it(tmp_path):
    journal = Journal(tmp_path / "journal", is_simulated=False)
    journal.absent_packages = {"NIXL": "It needs NIXL."}
    assert journal.absent_package_in("TypeError (at vllm/nixl/worker.py)") == "It needs NIXL."
    assert journal.absent_package_in("CUDA out of memory") is None


def test_an_error_of_torch_is_placed_where_it_would_be_on_a_gpu():
    ours = "/stack/pytest_vllm_guard/simulator/torch/launched.py", "_run"
    assert blame([ours, ("/stack/vllm/sampler.py", "apply")]) == "/stack/vllm/sampler.py in apply"
