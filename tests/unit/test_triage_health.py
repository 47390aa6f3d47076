"""`healthy` needs proof: after a stop, in any order of lines, and with either front end."""

import json

import pytest

from tests.unit.test_triage import OOM, death, error, start, statistics, triage
from tests.unit.test_triage_rules import API, LAUNCH, STOP, answer_of, as_csv, logged

__all__ = ["triage"]

ENGINE = "EngineCore pid=271"
SERVING = start() + statistics(9)
ENDED = f"{STOP}({API}) INFO:     Shutting down\n({API}) INFO:     Application shutdown complete.\n"
ENGINES_STOP = f"({ENGINE}) " + logged(
    "[shutdown] EngineCore: trigger received signal=SIGTERM", "INFO"
)
ENGINE_IS_GONE = f"({API}) " + logged(
    "[shutdown] MPClient: engine core exited unexpectedly; starting cleanup", "WARNING"
)
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON a CANCELLED AT 2026-01-02T03:04:05 ***\n"
WATCHDOG = f"({ENGINE}) " + logged("[Watchdog]Dumped stack to /d/a.log due to feed timeout", "INFO")


def uncaught(message, *frames, program="/opt/vllm/.venv/bin/vllm"):
    lines = ["Traceback (most recent call last):", f'  File "{program}", line 4, in <module>']
    lines += [f'  File "/a/site-packages/{file}", line 1, in {name}' for file, name in frames]
    return "\n".join([*lines, f"{message}\n"])


@pytest.mark.parametrize("end", [ENDED, ""], ids=["after a stop", "after no word"])
@pytest.mark.parametrize(
    ("family", "restart"),
    [
        ("broken_install", uncaught("ImportError: undefined symbol", ("vllm/a.py", "<module>"))),
        ("broken_install", uncaught("ModuleNotFoundError: No module named 'vllm'")),
        ("broken_install", "/usr/bin/python3: No module named vllm.entrypoints.openai\n"),
        ("broken_install", "run.sh: line 2: vllm: command not found\n"),
        ("bad_settings", "vllm: error: unrecognized arguments: --swap-space 4\n"),
        (
            "bad_settings",
            uncaught(
                "ValueError: a and b", ("vllm/entrypoints/a.py", "validate_parsed_serve_args")
            ),
        ),
    ],
    ids=["import", "no vLLM", "no module", "no command", "flag", "flags that conflict"],
)
def test_a_restart_that_dies_before_it_logs(triage, end, family, restart):
    found = triage(SERVING + end + restart)
    assert (found["family"], found["starts"], found["came_up"]) == (family, 2, False)


@pytest.mark.parametrize(
    ("family", "rest"),
    [
        ("cuda_oom", STOP + error(OOM)),
        ("unknown", STOP + error("AssertionError", function="execute_model")),
        ("cuda_oom", logged("Bad call: except KeyboardInterrupt: pass", "WARNING") + error(OOM)),
        ("unknown", logged("Bad call: Shutting down FastAPI HTTP server", "WARNING") + death(1)),
        ("cuda_oom", error(OOM) + logged("Got: 'Application startup complete'", "INFO")),
        ("unknown", ENGINES_STOP + ENGINE_IS_GONE),
        ("killed_by_scheduler", CANCELLED + "srun: error: a: task 0: Killed\n"),
        ("silent_stall", WATCHDOG),
        ("silent_stall", WATCHDOG + statistics(0, running=0) + ENDED),
        ("silent_stall", WATCHDOG + statistics(9, engine=1)),
        ("silent_stall", statistics(0) + statistics(9).replace("03:02:00", "02:00:00")),
    ],
    ids=[
        "a cause while it drains",
        "an unknown error while it drains",
        "a quoted interrupt",
        "a quoted stop",
        "a quoted start",
        "a signal to the engine alone",
        "a cancelled job",
        "the watchdog",
        "the watchdog, and no token since",
        "the watchdog, and another engine's tokens",
        "an older report",
    ],
)
def test_what_is_not_healthy(triage, family, rest):
    assert triage(SERVING + rest)["family"] == family


@pytest.mark.parametrize(
    "rest",
    [
        STOP + error("RuntimeError: NCCL error: remote process exited"),
        STOP + error("AttributeError: no socket", function="shutdown"),
        STOP + error("RuntimeError: cancelled") + error("TimeoutError: RPC call to a timed out."),
        ENDED + uncaught("ConnectionError: refused", ("openai/a.py", "post"), program="/client.py"),
        ENGINES_STOP + STOP + ENGINE_IS_GONE,
        CANCELLED,
        WATCHDOG + statistics(9),
        WATCHDOG.replace("feed timeout", "SIGTERM") + STOP,
        error("ValueError: odd", ENGINE, "vllm/usage/usage_lib.py"),
    ],
    ids=lambda rest: rest[-50:],
)
def test_what_is_healthy(triage, rest):
    assert triage(SERVING + rest)["family"] == "healthy"


def test_what_leaves_it_open(triage):
    unwell = f'({API}) INFO:     10.0.0.1:1 - "GET /health HTTP/1.1" 503 Service Unavailable\n'
    assert "/health" in triage(SERVING + unwell, status=3)["evidence"]
    assert triage(SERVING + unwell + unwell.replace("503", "200"))["family"] == "healthy"
    imported = logged("Automatically detected platform cuda.", "INFO")
    assert triage(SERVING + ENDED + imported, status=3)["came_up"] is False


def test_an_error_that_the_server_survived_is_mentioned(triage):
    assert "line 10" in triage(SERVING + error(OOM) + statistics(9) * 3)["notes"][0]


def test_the_watchdogs_file_is_named_beside_another_fault(triage):
    found = triage(SERVING + WATCHDOG + error("TimeoutError: RPC call to a timed out.", ENGINE))
    assert found["family"] == "rpc_timeout"
    assert "/d/a.log" in found["notes"][0]


def rust(text, level="INFO"):
    return f"(RustFrontend pid=9) {level} 01-02 03:04:05 [server/src/lib.rs:1] {text}\n"


def rusts_report(tokens):
    return rust(
        f"Avg prompt tput: 0.0 toks/s, Avg generation tput: {tokens:.1f} toks/s, Reqs Running: 3, "
        "Waiting: 0, GPU KV cache used: 1.0%"
    )


RUST_IS_READY = rust('OpenAI server is ready to accept requests bind_address="127.0.0.1:8000"')


@pytest.mark.parametrize(
    ("family", "log"),
    [
        ("healthy", RUST_IS_READY),
        ("healthy", rust('HTTP response method=POST uri="/v1/a" version=HTTP/1.1 status=200')),
        ("healthy", rusts_report(0) + rusts_report(9)),
        ("healthy", RUST_IS_READY + rust("received shutdown signal (SIGTERM), a") + death(0)),
        ("silent_stall", RUST_IS_READY + rusts_report(0)),
        ("unknown", RUST_IS_READY + rust("received ENGINE_CORE_DEAD sentinel", "ERROR")),
    ],
    ids=["ready", "served", "recovered", "stopped", "stalled", "dead"],
)
def test_the_rust_front_end(triage, family, log):
    assert triage(LAUNCH + log)["family"] == family


def as_yaml(rows):
    return "".join(
        f"---\ninsertId: a\nlabels:\n  app: b\ntextPayload: {json.dumps(row)}\n"
        f"timestamp: '2026-01-02T03:04:{59 - number:02}Z'\n"
        for number, row in enumerate(rows)
    )


NEWEST_FIRST = {
    "no time but vLLM's": "\n".join,
    "Grafana's text": lambda rows: "Common labels: {}\nLine limit: 1000\n\n"
    + "\n".join(f"{1767323045000 - n}\t2026-01-02T03:04:05Z\t{row}" for n, row in enumerate(rows)),
    "Logs Explorer's CSV": lambda rows: as_csv(
        [("insertId", 'labels."k8s-pod/app"', "textPayload"), *(("a", "b", row) for row in rows)]
    ),
    "JSON lines with no time": lambda rows: "\n".join(json.dumps({"log": row}) for row in rows),
    "gcloud's YAML": as_yaml,
}


@pytest.mark.parametrize("form", NEWEST_FIRST)
def test_an_export_with_its_newest_line_first(triage, form):
    def answer(log):
        told = [] if form == "gcloud's YAML" else ["newest-first"]  # all its records have times
        return answer_of(triage(NEWEST_FIRST[form](log.splitlines()[::-1]), formats=told))

    stall = statistics(9).replace("01-02 03:02:00", "12-31 23:59:55") + statistics(0)
    assert answer(stall)[0] == "silent_stall"
    crash = ["cuda_oom", OOM.removeprefix("torch."), "vllm/model.py in forward"]
    assert answer(SERVING + error(OOM)) == answer(error(OOM)) == crash


def test_a_traceback_that_is_one_entry_stays_upright(triage):
    earlier = "".join(SERVING.splitlines(keepends=True)[::-1])
    found = triage(error(OOM) + earlier, formats=["newest-first"])
    assert found["vllm_frame"] == "vllm/model.py in forward"
