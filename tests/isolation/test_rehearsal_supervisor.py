"""The supervisor of a rehearsal, over small programs that really crash and hang."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.core.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine import supervisor
from pytest_vllm_guard.engine.start.launch import Order, Start
from pytest_vllm_guard.hardware.gpus import GpuTarget
from tests.support.helpers import is_gone, wait_until

ENGINE = """
import json, os, shutil, signal, subprocess, sys, time
import faults

found, judgements = {"stages": []}, [{"subject": "configuration", "outcome": "passed"}]

def save(**fields):
    found.update(fields)
    with open(sys.argv[1] + ".draft", "w") as draft:
        json.dump({"command": "", "judgements": judgements, "rehearsal": found}, draft)
    os.replace(draft.name, sys.argv[1])

def begin(name):
    found["stages"] = [each for each in found["stages"] if each["name"] != name] + [{"name": name}]
    save()

def gap(text, code="simulator"):
    save(gaps=[text], gap_codes=[code])

def note(*pids):
    with open("pids.draft", "w") as file:
        print(os.path.dirname(sys.argv[1]), *pids, file=file)
    os.replace(file.name, "pids")

def main():
"""
GPU = GpuTarget("h100", "NVIDIA H100", (9, 0), 81559, simulated=False)
RAISED = 'failure={"stage": "load", "finding": {"kind": "exception", "summary": "KeyError: 1"}}'
IN_A_WORKER = 'faults.hiding("fork", faults.python_site, "site_divide")'


@pytest.fixture
def engine(faults, write, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_GUARD_ALLOW", str(tmp_path))

    def start(body):
        write(ENGINE + textwrap.indent(textwrap.dedent(body), "    "), "engine.py")
        variables = {**os.environ, "PYTHONPATH": f"{tmp_path}:{CHECKOUT}"}
        return Start("engine", variables, str(tmp_path))

    return start


@pytest.fixture
def supervise(engine):
    def run(body, timeout=30, seed=7):
        act = "check" if seed is None else "full"
        run.said, order = [], Order(ServeCommand(["m"], "."), GPU, act, seed or 0)
        run.found = supervisor.supervise(engine(body), order, run.said.append, False, timeout)
        return run.found.rehearsal

    return run


def test_a_rehearsal_that_finishes_has_its_stages_and_vllms_warnings(supervise):
    found = supervise("""
        seed = json.load(sys.stdin)["seed"]
        begin("load"); time.sleep(0.6); begin(f"seed {seed}\\x1b[2J"); begin("load")
        for pid in (7, 8):
            print(f"(Worker_TP0 pid={pid}) WARNING 01-02 03:04:05 [a.py:{pid}] {pid} s is slow")
        print("#" * 900 + "\\rWARNING 01-02 03:04:05 [b.py:1] the key is hf_" + "aB3" * 12)
        print("INFO 01-02 03:04:05 [c.py:1] no WARNING here")
        save(finished=True)
    """)
    assert (found.finished, found.failure, found.gaps) == (True, None, [])
    assert supervise.said == ["load", "seed 7 [2J"]
    assert [stage.name for stage in found.stages] == ["seed 7 [2J", "load"]
    assert found.warnings[0] == "7 s is slow"
    assert found.warnings[1].startswith("the key is ")
    assert (len(found.warnings), "aB3" in found.warnings[1]) == (2, False)


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ('faults.python_site("site_divide")', "Crashed with SIGFPE"),
        (f"{IN_A_WORKER}; time.sleep(60)", "A descendant crashed with SIGFPE"),
        (f"{IN_A_WORKER}; os._exit(1)", "A descendant crashed with SIGFPE"),
        (f"{IN_A_WORKER}; save({RAISED})", "A descendant crashed with SIGFPE"),
        (f"{IN_A_WORKER}; save(finished=True)", "A descendant crashed with SIGFPE"),
    ],
)
def test_a_sigfpe_is_a_failure_of_the_last_stage(supervise, body, start):
    found = supervise(f'begin("import"); begin("load"); {body}', 2 if "sleep" in body else 30)
    finding = found.failure.finding
    assert (found.failure.stage, finding.kind, found.gaps) == ("load", "crash", [])
    assert finding.summary.startswith(start)
    assert (finding.function, finding.where[-24:]) == ("site_divide", "faults.py in python_site")
    assert "site_divide (libfaults.so)" in found.failure.detail


def test_a_hang_is_explained_though_vllm_says_that_it_waits(supervise):
    body = """
        begin("graph capture")
        waiting = "print('No available shared memory broadcast block found', flush=True)"
        loop = f"import time\\nwhile True: {waiting}; time.sleep(0.3)"
        subprocess.Popen([sys.executable, "-c", loop])
        faults.python_site("site_spin")
    """
    failure = supervise(body, timeout=2).failure
    assert (failure.stage, failure.finding.kind) == ("graph capture", "hang")
    assert failure.finding.summary == "Timeout: no sign of life for 2 s"
    assert failure.finding.function == "site_spin"


@pytest.mark.parametrize(
    "life",
    [
        "for _ in range(12): save(); time.sleep(0.25)",
        "for _ in range(12): os.write(2, b'#'); time.sleep(0.25)",
        "subprocess.run([shutil.copy(shutil.which('sleep'), './ptxas'), '3'])",
    ],
)
def test_steps_output_and_compilers_are_no_hang(supervise, life):
    found = supervise(f'begin("warm-up")\n{life}\nsave(finished=True)', timeout=2)
    assert (found.finished, found.failure, found.gaps) == (True, None, [])


def test_a_long_stage_shows_progress_and_an_endless_compiler_is_a_gap(supervise, monkeypatch):
    monkeypatch.setattr(supervisor, "_PROGRESS_SECONDS", 0.5)
    monkeypatch.setattr(supervisor, "_LONGEST_COMPILATION", 1)
    found = supervise("""
        begin("warm-up")
        subprocess.run([shutil.copy(shutil.which("sleep"), "./ptxas"), "60"])
    """)
    assert "warm-up, 1 s so far, compiling a module" in supervise.said
    assert (found.failure, "gave up after 1 s of compiling" in found.gaps[0]) == (None, True)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (f'begin("load"); print("why"); os._exit({HARNESS_EXIT_STATUS})', "last line: why"),
        ('begin("load"); os.kill(os.getpid(), 9)', "Killed with SIGKILL"),
        ('begin("load"); raise KeyError("ours")', "KeyError: 'ours'"),
        ('begin("load")', "ended early"),
        ('save(); faults.python_site("site_divide")', "Crashed with SIGFPE"),
        ('begin("load"); gap("x"); faults.python_site("site_divide")', "site_divide"),
        ('begin("load"); gap("x"); time.sleep(60)', "no sign of life"),
        ("save(); time.sleep(0.6); save(finished=True, stages=3)", "could not be read"),
    ],
)
def test_what_is_ours_or_follows_a_gap_is_no_failure(supervise, body, text):
    found = supervise(body, 2 if "sleep(60)" in body else 30)
    assert found.failure is None
    assert text in found.gaps[-1]


def test_a_crash_stands_after_a_launcher_that_only_writes_attentions_output(supervise):
    gap = "the attention backend's host code could not run (trtllm_gen_fmha): it is a download"
    code = "attention_output_unwritten"
    found = supervise(f'begin("load"); gap({gap!r}, {code!r}); faults.python_site("site_divide")')
    assert (found.failure.finding.kind, found.gaps) == ("crash", [gap])


@pytest.mark.parametrize(
    ("subject", "seed", "is_a_failure"),
    [("model", None, False), ("metrics", 0, False), ("configuration", 0, True)],
)
def test_a_crash_in_a_stage_of_the_check_is_explained(supervise, subject, seed, is_a_failure):
    pending = {"subject": subject, "outcome": "not_checked", "code": "process_ended"}
    body = f'judgements.append({pending}); begin("configuration")'
    rehearsal = supervise(f'{body}; faults.python_site("site_divide")', seed=seed)
    ended = supervise.found.judgements[-1]
    assert (ended.subject, ended.outcome) == (subject, "not_checked")
    assert re.search("Crashed with SIGFPE.*in site_divide", ended.text)
    assert bool(rehearsal and rehearsal.failure) == is_a_failure


def test_substitutes_are_named_and_a_broken_seam_is_a_gap(supervise):
    body = """
        import sys
        from pytest_vllm_guard import seams
        seams.note_use("start.executor")
        sys.modules["vllm"] = None  # as if its modules had moved
        try:
            seams.get("start.metrics")
        except seams.BrokenSeam:
            save(finished=True)
    """
    found = supervise(body)
    assert [each.seam for each in found.substitutes] == ["start.executor"]
    assert (found.gap_codes, "start.metrics" in found.gaps[0]) == (["broken_seam"], True)
    supervise(body, seed=None)
    assert [each.subject for each in supervise.found.those("not_checked")] == ["start.metrics"]


def test_the_root_error_outranks_a_crash_on_the_way_out(supervise):
    found = supervise(f'begin("load"); save({RAISED}); os.abort()')
    assert (found.failure.finding.summary, found.gaps) == ("KeyError: 1", [])


@pytest.mark.parametrize("number", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_and_no_scratch_file_outlives_it(engine, tmp_path, number):
    engine(f"""
        daemon = subprocess.check_output("setsid sleep 60 >/dev/null & echo $!", shell=True)
        note(os.getpid(), int(daemon))
        time.sleep({60 if number else 0})
    """)
    source = """if True:
        import os, signal
        from pytest_vllm_guard.deployment.description import ServeCommand
        from pytest_vllm_guard.hardware.profiles import PROFILES
        from pytest_vllm_guard.engine.supervisor import Order, Start, supervise
        signal.signal(signal.SIGINT, signal.default_int_handler)
        start = Start("engine", dict(os.environ, PYTHONPATH="."), None)
        order = Order(ServeCommand(["m"], "."), PROFILES["h100"].simulated(), "full")
        supervise(start, order, print, False, 60)
    """
    with subprocess.Popen([sys.executable, "-c", source], cwd=tmp_path) as supervisor:
        wait_until((tmp_path / "pids").exists)
        if number:
            supervisor.send_signal(number)
    scratch, *pids = (tmp_path / "pids").read_text().split()
    wait_until(lambda: all(map(is_gone, map(int, pids))) and not Path(scratch).exists(), seconds=10)


def test_the_engine_gets_the_commands_allocator_and_nothing_that_runs_its_code(monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:native")
    given = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "VLLM_X": "1"}
    command = ServeCommand(["m"], ".", given | {"LD_AUDIT": "theirs.so", "VLLM_GUARD_X": "1"})
    monkeypatch.setattr(supervisor.installed, "require_installed", lambda _: None)
    variables = supervisor.start_of(Order(command, GPU, "full")).variables
    assert given.items() <= variables.items()
    assert not variables.keys() & {"PYTORCH_ALLOC_CONF", "LD_AUDIT", "VLLM_GUARD_X"}
