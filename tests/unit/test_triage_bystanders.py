"""What clients, scripts and Python itself write to a job's log is not vLLM's fault."""

import pytest

from tests.unit.test_triage import OOM, death, error, start, statistics, triage
from tests.unit.test_triage_health import ENDED, ENGINE, SERVING, uncaught
from tests.unit.test_triage_rules import API, LAUNCH, logged
from tests.unit.test_triage_stages import fatal

__all__ = ["triage"]

SCRIPT = "/job/evaluate.py"
CLIENTS = uncaught("ModuleNotFoundError: No module named 'nltk'", program=SCRIPT)
REFUSED = uncaught("openai.APIConnectionError: no", ("openai/a.py", "post"), program=SCRIPT)
HANDLED = """Traceback (most recent call last):
  File "/a/site-packages/huggingface_hub/a.py", line 1, in upload
PermissionError: no
"""
CHAIN = f"{HANDLED}\nThe above exception was the direct cause of the following exception:\n\n"
LIBRARY = LAUNCH + "Processed prompts: 100%|#| 2/2\n"
GONE = logged("Engine core proc EngineCore died unexpectedly, shutting down client.")
SIGNAL = f"({ENGINE}) " + logged("Shutdown initiated (timeout=0)", "INFO")
CALL_FAILED = uncaught(
    "EngineDeadError: a", ("vllm/entrypoints/llm.py", "generate"), program=SCRIPT
)
BENCH = uncaught("ValueError: Initial test run failed", ("vllm/benchmarks/serve.py", "benchmark"))
IN_LOGGING = """--- Logging error ---
Traceback (most recent call last):
  File "/usr/lib/python3.12/logging/__init__.py", line 1, in emit
RuntimeError: reentrant call
Call stack:
  File "/a/site-packages/vllm/v1/engine/core.py", line 1, in run_busy_loop
Message: 'a'
"""
AT_EXIT = """Exception ignored in atexit callback: <function a>
Traceback (most recent call last):
  File "/a/site-packages/vllm/a.py", line 1, in a
KeyError: 1
"""


def of_the_engine(text):
    return "".join(f"({ENGINE}) {line}\n" for line in text.splitlines())


def in_a_notebook(message, site):
    kind = message.partition(":")[0]
    return (
        f"{kind}      Traceback (most recent call last)\nCell In[1], line 2\n----> 2 a()\n"
        f"File ~/site-packages/{site}(self, a)\n--> 12 raise A('CUDA out of memory')\n{message}\n"
    )


@pytest.mark.parametrize(
    "log",
    [
        SERVING + CLIENTS,
        SERVING + ENDED + CLIENTS,
        CLIENTS + SERVING,
        SERVING + CHAIN + CLIENTS,
        SERVING + BENCH,
        SERVING + uncaught(OOM, ("torch/a.py", "backward"), program="/job/train.py"),
        SERVING + REFUSED + statistics(9) + 'INFO: a - "POST /v1/completions HTTP/1.1" 200 OK\n',
    ],
    ids=["after", "after a stop", "before", "a chain", "vllm bench", "a trainer", "served again"],
)
def test_another_programs_error_is_only_noted(triage, log):
    found = triage(log, status=0)
    assert (found["family"], found["starts"]) == ("healthy", 1)
    assert log.startswith(CLIENTS) or "outside vLLM" in str(found["notes"])


@pytest.mark.parametrize(
    "rest",
    [
        HANDLED,
        "evaluate.py: error: unrecognized arguments: --a\n",
        "/opt/vllm/bin/python: No module named pip\n",
        "run.sh: line 2: module: command not found\n",
        "  warnings.warn('resource_tracker: process died unexpectedly, '\n",
        of_the_engine(IN_LOGGING),
        of_the_engine(AT_EXIT),
    ],
    ids=["handled", "flags", "module", "command", "a warning", "logging", "at exit"],
)
def test_what_is_no_fault(triage, rest):
    assert triage(SERVING + rest, status=0)["family"] == "healthy"
    triage(LAUNCH + rest.replace(HANDLED, ""), status=3)


@pytest.mark.parametrize(
    "log",
    [SERVING + REFUSED, LAUNCH + CHAIN + CLIENTS, LIBRARY + CLIENTS, LIBRARY + GONE],
    ids=["a client lost it", "during the start", "its own script", "a script's exit or a death"],
)
def test_what_is_neither_a_fault_nor_health(triage, log):
    assert triage(log, status=3)["family"] == "unknown"


@pytest.mark.parametrize(
    ("log", "evidence"),
    [
        (start() + death(1) + CLIENTS, "died unexpectedly"),
        (SERVING + CLIENTS + error(OOM), "out of memory"),
        (LIBRARY + GONE + CALL_FAILED, "died unexpectedly"),
        (LIBRARY + SIGNAL + GONE + CALL_FAILED, "Shutdown initiated"),
        (SERVING + SIGNAL + f"({API}) {GONE}", "Shutdown initiated"),
        (
            LIBRARY + uncaught(OOM, ("vllm-1.egg/vllm/a.py", "step"), program=SCRIPT),
            "out of memory",
        ),
        (CLIENTS, "nltk"),
    ],
    ids=["a death", "a cause", "a call failed", "a signal", "to a server", "an egg", "alone"],
)
def test_the_fault_is_still_found(triage, log, evidence):
    assert evidence in triage(log, status=1)["evidence"]


def test_a_script_that_stopped_its_engine_is_healthy(triage):
    assert triage(LIBRARY + SIGNAL + GONE, status=0)["family"] == "healthy"


def test_a_front_end_that_stops_its_engine_before_it_says_why(triage):
    up = f"({ENGINE}) " + logged("init engine (profile, create kv cache) took 1 s", "INFO")
    why = uncaught("OSError: Address already in use", ("vllm/entrypoints/a.py", "run_server"))
    assert triage(LAUNCH + up + SIGNAL + why)["family"] == "port_in_use"


def test_a_notebooks_frames_are_read(triage):
    found = triage(in_a_notebook("ValueError: odd", "vllm/config/a.py:12, in AConfig.verify"))
    assert (found["family"], found["vllm_frame"]) == ("bad_settings", "vllm/config/a.py in verify")
    interrupt = in_a_notebook("KeyboardInterrupt: ", "vllm/a.py:12, in LLM.generate")
    triage(SIGNAL + interrupt + GONE, status=3)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("kernel_unsupported", "RuntimeError: BatchPrefill failed with error invalid argument"),
        ("weights_mismatch", "AssertionError: Tried to load weights of size 1"),
        ("jit_compile_failure", "AssertionError: expected size 1==2, stride 1==1 at dim=0"),
    ],
)
def test_the_family_of_a_step(triage, family, message):
    assert triage(fatal(message, stage="execute_model"))["family"] == family


def test_kaggles_prefix_is_removed(triage):
    lines = uncaught("KeyError: 1", ("vllm/a.py", "step")).splitlines()
    assert triage("".join(f"12.5s 7 {line.strip()}\n" for line in lines))["error"] == "KeyError: 1"
