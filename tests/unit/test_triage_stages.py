"""Triage finds the error that was fatal, and names its family by its stage and its frame."""

import pytest

from pytest_vllm_guard.triage.tracebacks import first_exception
from tests.unit.test_triage import OOM, death, error, start, triage
from tests.unit.test_triage_rules import API, LAUNCH, logged

__all__ = ["triage"]

ENGINE = "EngineCore pid=271"
KEY_ERROR = error("KeyError: 'a'", ENGINE, "vllm/v1/core/sched/scheduler.py", "update_from_output")
USAGE = error("JSONDecodeError: a", ENGINE, "vllm/usage/usage_lib.py", "_report_usage_once")
WAIT = logged("No available shared memory broadcast block found in 60 seconds", "INFO")
HEADLESS = logged("Launching vLLM (v0.25.0) headless multiproc executor, with head node", "INFO")


def fatal(message, site="vllm/model.py in forward", stage="load_model", process="Worker pid=401"):
    lines = ["WorkerProc hit an exception.", "Traceback (most recent call last):"]
    for frame in ("vllm/a.py in worker_busy_loop", f"vllm/b.py in {stage}", site):
        file, function = frame.split(" in ")
        lines.append(f'  File "/usr/lib/site-packages/{file}", line 1, in {function}')
    return "".join(f"({process}) {logged(line)}" for line in [*lines, *message.split("\n")])


IN_A_STEP = fatal("RuntimeError: first", stage="execute_model")


@pytest.mark.parametrize(
    ("family", "message", "site"),
    [
        ("bad_settings", "ValueError: odd", "vllm/platforms/cuda.py in check_and_update_config"),
        ("bad_settings", "AssertionError", "vllm/distributed/utils.py in ensure_divisibility"),
        ("bad_settings", "NotImplementedError: odd", "vllm/v1/core/kv_cache_utils.py in unify"),
        ("bad_settings", "ValueError: A needs --b", "vllm/model_executor/models/a.py in __init__"),
        ("unknown", "ValueError: too many values to unpack", "vllm/v1/core/a.py in b"),
        ("unknown", "ValueError: it is not supported", "numpy/a.py in b"),
        (
            "unsupported_model",
            "ValueError: Unsupported act",
            "vllm/model_executor/models/a.py in b",
        ),
        ("unsupported_model", "AttributeError: 'AConfig' object has no attribute", "a.py in b"),
        ("quantization_mismatch", "ValueError: odd", "vllm/layers/quantization/fp8.py in b"),
        ("kernel_unsupported", "ValueError: odd", "vllm/layers/fused_moe/oracle/a.py in select"),
        ("kernel_unsupported", "RuntimeError: fp8 is not supported", "flashinfer/a.py in plan"),
        ("jit_compile_failure", "Unsupported: odd", "torch/_dynamo/exc.py in unimplemented"),
        ("model_not_found", "TypeError: not a string", "sentencepiece/__init__.py in Load"),
        ("broken_install", "TypeError: f() got an unexpected keyword argument", "vllm/a.py in b"),
        ("cuda_oom", 'RuntimeError: torch_call_dispatcher( "aten::empty", "")', "a.py in b"),
        ("disk_full", "OSError: [Errno 28] No space left on device: '/c'", "a.py in b"),
        ("shared_memory_too_small", "OSError: No space left on device: '/psm_1'", "a.py in b"),
        ("permission_denied", "PermissionError: [Errno 13] Permission denied", "a.py in b"),
        ("host_limit", "RuntimeError: can't start new thread", "a.py in b"),
    ],
)
def test_the_family_of_a_starts_error(triage, family, message, site):
    assert triage(fatal(message, site))["family"] == family


def test_a_refusal_in_a_step_is_not_blamed_on_the_settings(triage):
    step = fatal("ValueError: a is not supported", stage="execute_model")
    assert triage(step)["family"] == "unknown"


@pytest.mark.parametrize(
    "log",
    [
        start() + IN_A_STEP + KEY_ERROR,
        start() + KEY_ERROR + IN_A_STEP,
        start() + IN_A_STEP + fatal("RuntimeError: NCCL error: a", process="Worker pid=402"),
        start() + IN_A_STEP + "slurmstepd: error: *** JOB 1 CANCELLED AT 2026 DUE TO TIME LIMIT",
        LAUNCH + USAGE + fatal("RuntimeError: first"),
        LAUNCH + logged("Cannot read: Repo id must be in the form") + fatal("RuntimeError: first"),
        LAUNCH + error("ImportError: optional", API) + fatal("RuntimeError: first"),
        LAUNCH + "RuntimeError: first\nRuntimeError: Engine core initialization failed.\n",
    ],
    ids=[
        "before the scheduler's",
        "logged after the scheduler's",
        "before a peer's",
        "before the job's end",
        "after the usage thread's",
        "after a line that was survived",
        "after a traceback that was survived",
        "with no frames",
    ],
)
def test_the_fatal_error_decides(triage, log):
    found = triage(log)
    assert (found["family"], found["evidence"][-19:]) == ("unknown", "RuntimeError: first")


def test_the_first_exception_is_not_one_that_vllm_survives():
    assert first_exception(USAGE + error(OOM)).startswith("OutOfMemoryError")


def test_the_first_error_of_a_chain_is_shown_too(triage):
    between = f"(Worker_TP1 pid=401) {logged('During handling of the above exception, another')}"
    found = triage(error("KeyError: 'first'") + between + error(OOM))
    assert (found["family"], "KeyError: 'first'" in found["notes"][0]) == ("cuda_oom", True)


def test_a_reason_below_the_source_is_shown(triage):
    script = "RuntimeError: The following operation failed in the TorchScript interpreter."
    found = triage(fatal(f"{script}\nTraceback of TorchScript\n  ~~ <--- HERE\nRuntimeError: why"))
    assert found["error"] == f"{script} RuntimeError: why"
    found = triage(fatal("triton.CompilationError: at 3:8:\ndef f():\n    ^\nno such type"))
    assert found["error"] == "CompilationError: at 3:8: no such type"
    assert "CUDA_HOME" not in str(found["next_steps"])


@pytest.mark.parametrize(("stage", "word"), [("load_model", "a start"), ("step", "the request")])
def test_the_frames_give_the_stage_of_the_advice(triage, stage, word):
    assert word in triage(fatal("KeyError: 1", stage=stage))["next_steps"][0]


def test_a_requests_error_alone_is_no_crash(triage):
    log = error("ValueError: odd", API, "vllm/entrypoints/openai/serving_chat.py")
    assert triage(log, status=3)["evidence"].endswith("ValueError: odd")


@pytest.mark.parametrize(
    ("status", "rest"),
    [
        (3, logged("vLLM is using nccl==2.27.5", "INFO")),
        (3, WAIT * 2),
        (1, WAIT * 5),
        (1, WAIT * 5 + error("KeyboardInterrupt", API)),
        (1, WAIT * 5 + "slurmstepd: error: *** JOB 1 CANCELLED AT 2026 DUE TO TIME LIMIT"),
        (1, logged("Waiting for creating a placement group of specs", "INFO") * 5),
        (1, logged("[Watchdog]Dumped stack to /d/a.log due to feed timeout", "INFO")),
    ],
    ids=["NCCL", "two minutes", "five", "then a stop", "then the job's end", "Ray", "watchdog"],
)
def test_a_start_that_hangs(triage, status, rest):
    assert triage(LAUNCH + rest, status=status)["family"] == "hang_during_startup"


def test_a_start_that_went_on_does_not_hang(triage):
    found = triage(LAUNCH + WAIT * 5 + logged("torch.compile took 300 s", "INFO"), status=3)
    assert (found["family"], found["evidence"][-5:]) == ("unknown", "300 s")


def test_a_headless_node(triage):
    up = HEADLESS + logged("Graph capturing finished in 1 secs", "INFO")
    lost = (
        "[rank1]:[W102 04:00:00 a.cpp:1] Rank 1 (maybe TCPStore server has shut down too early)\n"
    )
    assert triage(up)["family"] == "healthy"
    found = triage(up + lost)
    assert found["family"] == "distributed_failure"
    assert "head node's log" in found["next_steps"][0]
    assert triage(up + death(1) + lost)["family"] == "unknown"


def test_the_rehearsal_gets_an_enum_as_its_flag_takes_it(triage):
    modes = "'a': {'m': <CUDAGraphMode.FULL_AND_PIECEWISE: (2, 1)>}, 'b': <BackendEnum.B: 'c.D'>, "
    found = triage(LAUNCH.replace("'mode'", f"{modes}'mode'") + fatal("KeyError: 1"))
    assert """--a '{"m": "FULL_AND_PIECEWISE"}' --b B --mode 3""" in found["next_steps"][-1]
