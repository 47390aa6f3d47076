"""Triage's rules for ends, stages, starts, pods and exports, on lines in vLLM's own words."""

import csv
import io
import json

import pytest

from pytest_vllm_guard.cli import main
from tests.unit.test_triage import OOM, death, error, segfault, start, statistics, triage

__all__ = ["triage"]

API = "APIServer pid=1"
LAUNCH = (
    f"({API}) INFO 01-02 03:00:00 [u.py:1] non-default args: {{'model_tag': 'my model', 'api_key': "
    "['LEAK'], 'tensor_parallel_size': 2, 'enable_prefix_caching': False, 'mode': <Mode.A: 3>, "
    "'speculative_config': {'method': 'mtp'}, 'pooler_config': PoolerConfig(a=1)}\n"
)
STOP = f"({API}) INFO 01-02 03:04:00 [l.py:1] [shutdown] API server: shutdown triggered\n"


def logged(text, level="ERROR"):
    return f"{level} 01-02 03:04:05 [x.py:1] {text}\n"


@pytest.mark.parametrize(
    ("family", "log"),
    [
        ("broken_install", error("ImportError: _C.so: undefined symbol: _ZN3c10")),
        ("broken_install", error("TypeError: odd", function="<module>")),
        ("weights_mismatch", error("KeyError: 'layers.0.w'", function="load_weights")),
        ("kernel_unsupported", error("OutOfResources: out of resource: shared memory")),
        (
            "request_kills_engine",
            start() + error("KeyError: 1", frame="vllm/v1/structured_output/a.py"),
        ),
        ("no_gpu_visible", error("RuntimeError: No CUDA GPUs are available")),
        ("model_not_found", error("OSError: You are trying to access a gated repo.")),
        (
            "unsupported_model",
            error("ValueError: Model architectures ['A'] are not supported for now"),
        ),
        ("distributed_failure", error("RuntimeError: NCCL error: unhandled cuda error")),
        ("port_in_use", error("OSError: [Errno 98] Address already in use")),
        ("bad_settings", error("ValueError: odd", frame="vllm/config/vllm.py")),
        ("bad_settings", "vllm: error: unrecognized arguments: --swap-space 4"),
        ("stopped_during_startup", LAUNCH + error("KeyboardInterrupt: terminated", API)),
        ("hang_during_startup", error("TimeoutError: Timed out waiting for engine core processes")),
        (
            "hang_during_startup",
            LAUNCH + logged("No available shared memory broadcast block found in 60", "INFO") * 10,
        ),
        (
            "shared_memory_too_small",
            error("RuntimeError: NCCL error: unhandled system error")
            + "a:1 [0] NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a",
        ),
        ("launch_failure", error("RuntimeError: CUDA error: unspecified launch failure")),
        ("fabric_not_ready", error("RuntimeError: Error 802: system not yet initialized")),
        ("cuda_oom", error("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
        ("cuda_oom", error("RuntimeError: Triton Error [CUDA]: out of memory")),
        (
            "cuda_oom",
            error("ImportError: optional")
            + logged("Starting to load model m", "INFO")
            + error(OOM),
        ),
        ("kernel_download_failure", error("AssertionError: Failed to get checksums.txt")),
        *(
            ("gpu_hardware", f"NVRM: Xid (PCI:0:1): {each}")
            for each in (
                "62, a",
                "171, a",
                "149, NETIR Fatal XC0",
                "154, GPU recovery action changed from 0x0 (None) to 0x1",
            )
        ),
        ("gpu_hardware", "NVRM: fallen off the bus and is not responding to commands."),
        (
            "unknown",
            "a:1 [0] NCCL INFO libnccl-net.so: cannot open shared object file\n" + death(1),
        ),
    ],
    ids=lambda value: value[-40:],
)
def test_a_cause_is_named(triage, family, log):
    assert triage(log)["family"] == family


@pytest.mark.parametrize(
    ("family", "end"),
    [
        ("unknown", "Killed"),
        ("unknown", "run.sh: line 3:    12 Killed    vllm serve m"),
        ("unknown", "vllm-1 exited with code 1"),
        ("unknown", "vllm.service: Main process exited, code=killed, status=9/KILL"),
        ("unknown", logged("MQLLMEngine is already dead, terminating server process", "CRITICAL")),
        ("unknown", logged("[shutdown] MPClient: engine core exited unexpectedly", "WARNING")),
        ("shared_memory_too_small", "Bus error (core dumped)"),
        ("host_oom_kill", "terminate called after throwing an instance of 'std::bad_alloc'"),
        ("abort", "Fatal Python error: Aborted"),
        (
            "killed_by_scheduler",
            "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 2026 DUE TO TIME LIMIT ***",
        ),
    ],
)
def test_a_log_with_such_an_end_is_not_healthy(triage, family, end):
    assert triage(start() + statistics(9) + end)["family"] == family


@pytest.mark.parametrize(
    "rest",
    [
        STOP + death(1) + error("EngineDeadError: see above", API) + "vllm-1 exited with code 143",
        statistics(0, running=1),
        "NVRM: Xid (PCI:0:1): 145, RLW_RXPIPE Nonfatal XC0",
        error("ModuleNotFoundError: No module named 'librosa'", API),
        logged("Received: 'KeyboardInterrupt, and then it was Killed'", "INFO"),
    ],
    ids=["shutdown", "prefill", "a link's retry", "a request's import", "a prompt"],
)
def test_no_false_alarm(triage, rest):
    assert triage(start() + statistics(9) + rest)["family"] == "healthy"


def test_one_request_that_stops_decoding_is_a_stall(triage):
    assert (
        triage(start() + statistics(9, running=1) + statistics(0, running=1))["family"]
        == "silent_stall"
    )


def test_an_error_that_a_start_handled_does_not_split_it(triage):
    handled = error("ImportError: a plugin", API)
    engine = logged("Initializing a V1 LLM engine (v0.17.1) with config", "INFO")
    found = triage(handled + LAUNCH + handled + engine + start().partition("\n")[2])
    assert (found["family"], found["starts"]) == ("healthy", 1)


def test_a_log_of_only_the_last_error_says_where_to_look(triage):
    found = triage(error("RuntimeError: Engine core initialization failed.", API))
    assert (found["vllm_frame"], "further up" in found["notes"][0]) == (
        "vllm/model.py in forward",
        True,
    )


def test_a_document_that_is_one_long_line(triage):
    rows = [(0, "x" * 1000)] * 400 + list(enumerate(CRASH, 2))
    for form in ("array", "streams"):
        assert answer_of(triage(EXPORTS[form](rows))) == ANSWER
    one_object = json.dumps({"events": [{"timestamp": t, "message": m} for t, m in rows]})
    assert answer_of(triage(one_object)) == ANSWER


def test_what_is_not_proof(triage):
    cut = "".join(error("ValueError: a").splitlines(keepends=True)[:2])
    assert "no exception at its end" in triage(start() + cut, status=3)["notes"][0]
    assert triage(start() + STOP + LAUNCH, status=3)["came_up"] is False


def test_the_root_error_comes_with_vllms_frame_and_advice_for_its_stage(triage):
    lines = ["Traceback (most recent call last):", '  File "/a/vllm/b.py", line 1, in outer']
    lines += [
        '  File "/a/site-packages/c/d.py", line 1, in inner',
        "    assert x > 0",
        "AssertionError",
    ]
    found = triage(LAUNCH + "".join(map(logged, lines)))
    assert (found["error"], found["where"]) == ("AssertionError: assert x > 0", "c/d.py in inner")
    assert found["vllm_frame"] == "vllm/b.py in outer"
    advice = " ".join(found["next_steps"])
    assert "dmesg" not in advice
    assert (
        "`vllm-guard rehearse -- vllm serve 'my model' --tensor-parallel-size 2 "
        """--no-enable-prefix-caching --mode 3 --speculative-config '{"method": "mtp"}'`"""
    ) in advice
    assert "Add your --pooler-config" in advice


def test_the_latest_crash_leads_and_the_answer_says_if_the_server_came_up(triage):
    crashes = start() + error(OOM) + death(1) + start() + death(2)
    found = triage(crashes + start())
    assert (found["family"], found["rank"], found["starts"], found["came_up"]) == (
        "unknown",
        2,
        3,
        True,
    )
    assert triage(crashes + LAUNCH)["came_up"] is False


def test_one_pod_does_not_cure_another(triage):
    logs = {"a": start() + error(OOM), "b": start() + statistics(9) * 5}
    found = triage(
        "".join(f"[pod/{k}/v] {e}\n" for k, log in logs.items() for e in log.splitlines())
    )
    assert (found["family"], found["pod"]) == ("cuda_oom", "a/v")
    assert "a/v has cuda_oom; b/v came up" in found["notes"][0]


def test_each_of_a_thousand_restarts_gets_its_kernel_line(triage):
    kernel = "".join(segfault(9000 + n, time=900 * n) for n in range(1000))
    found = triage((start() + death(1)) * 1000, kernel)
    assert [each["line"] for each in found["crashes"]] == list(range(1, 1001))


def as_csv(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def clock(time):
    return f"2026-01-02T03:04:{time // 2:02}Z"  # two lines share each second


EXPORTS = {
    "csv": lambda rows: as_csv([("timestamp", "message"), *rows]),
    "csv of excel": lambda rows: as_csv([("Message", "Time"), *(r[::-1] for r in rows)], ";"),
    "events": lambda rows: json.dumps(
        {"events": [{"timestamp": t, "message": m} for t, m in rows]}, indent=1
    ),
    "array": lambda rows: json.dumps(
        [{"jsonPayload": {"message": m}, "timestamp": clock(t)} for t, m in rows]
    ),
    "streams": lambda rows: json.dumps(
        {"data": [{"values": [[str(t), m] for t, m in rows[n::2]]} for n in (0, 1)]}
    ),
    "fields": lambda rows: json.dumps(
        [
            [{"field": "@timestamp", "value": clock(t)}, {"field": "@message", "value": m}]
            for t, m in rows
        ]
    ),
    "lines": lambda rows: "\n".join(
        json.dumps({"line": m, "timestamp": clock(t)}) for t, m in rows
    ),
    "bytes": lambda rows: "\n".join(
        json.dumps({"MESSAGE": list(m.encode()), "time": t}, separators=(",", ":")) for t, m in rows
    ),
    "logcli": lambda rows: "\n".join(f'{clock(t)} {{pod="a"}} {m}' for t, m in rows),
}
PASTES = {
    "indented": lambda line: f"    {line}",
    "boxed": lambda line: f"│ {line:<150} │",
    "unknown prefix": lambda line: f"vllm-0 server » {line}",
    "lost escapes": lambda line: line.replace("Error", "[1;35mError[0m"),
    "rsyslog": lambda line: f"Jan  2 03:04:05 a b[1]: #033[31m{line}#033[0m",
}
CRASH = [
    "INFO:     Application startup complete.",
    "Traceback (most recent call last):",
    f'  File "/{"a" * 70}/vllm/v1/engine/core.py", line 1, in run_busy_loop',
    "    step()",
    f'  File "/{"b" * 70}/vllm/v1/core/sched/scheduler.py", line 1, in schedule',
    "KeyError: 'a, \"b\"'",
]
ANSWER = ["scheduler_state", CRASH[-1], "vllm/v1/core/sched/scheduler.py in schedule"]


def answer_of(found):
    return [found[name] for name in ("family", "error", "vllm_frame")]


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("form", EXPORTS)
def test_an_export_gives_the_answer_of_its_log(triage, form, order):
    assert answer_of(triage(EXPORTS[form](list(enumerate(CRASH, 2))[::order]))) == ANSWER


@pytest.mark.parametrize("form", PASTES)
def test_a_paste_gives_the_answer_of_its_log(triage, form):
    assert answer_of(triage("\n".join(map(PASTES[form], CRASH)))) == ANSWER


def wrapped(rows):
    return "\n".join(row[n : n + 80] for row in rows for n in range(0, len(row), 80))


UNCLEAR = {
    "utf-16le": "\n".join(CRASH).encode("utf-16-le"),
    "utf-16be": "\n".join(CRASH).encode("utf-16-be"),
    "wrapped": wrapped(CRASH).encode(),
    "newest-first": "\n".join(CRASH[::-1]).encode(),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_an_unclear_file_names_the_format_that_reads_it(triage, tmp_path, capsys, name):
    (path := tmp_path / "1.log").write_bytes(UNCLEAR[name])
    assert main(["triage", str(path)]) == 2
    assert f"give --format {name}={path} if so" in capsys.readouterr().err
    found = triage(
        "Another program's log is left as it is.\n", UNCLEAR[name], formats=[f"{name}={path}"]
    )
    assert answer_of(found) == ANSWER


def test_a_doubt_can_be_denied(triage):
    crash = "\n".join([*CRASH, ""])
    appended = CRASH[0].encode() + f"\n{crash}".encode("utf-16-le")
    assert answer_of(triage(appended, formats=["utf-8"])) == ANSWER
    assert answer_of(triage(UNCLEAR["wrapped"], formats=["unwrapped"])) != ANSWER
    assert answer_of(triage(UNCLEAR["newest-first"], formats=["oldest-first"])) != ANSWER


def test_formats_combine(triage):
    content = wrapped(CRASH[::-1]).encode("utf-16-le")
    assert answer_of(triage(content, formats=["utf-16le", "wrapped", "newest-first"])) == ANSWER


def test_a_bad_format_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["triage", "a", "--format=xml"])
    assert "'xml' is none of utf-8" in capsys.readouterr().err
    assert main(["triage", "a", "--format=wrapped=b"]) == 2
    assert "b, which is not among the files" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b'[{"a": "b"}]', "no record of it has a field such as message"),
        (b'[\n{"message": "a"},\n{"mess', "an export that cannot be read"),
        (b"\x1f\x8b\x08\x00", "an archive that is cut off"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, capsys, content, text):
    (tmp_path / "it").write_bytes(content)
    assert main(["triage", str(tmp_path / "it")]) == 2
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "variables"),
    [
        ("RayChannelTimeoutError: System error", [True, False]),
        ("TimeoutError: RPC call to execute_model timed out.", [False, True]),
    ],
)
def test_a_timeout_names_its_own_variable(triage, message, variables):
    advice = " ".join(triage(error(message))["next_steps"])
    assert [
        name in advice for name in ("RAY_CGRAPH_get_timeout", "VLLM_EXECUTE_MODEL")
    ] == variables


def test_a_signal_has_the_frame_of_its_own_thread_and_the_rank_that_died(triage):
    other = "Thread 0x1 (most recent call first):\n" + '  File "/vllm/a.py", line 1 in waits\n' * 20
    own = 'Current thread 0x2 (most recent call first):\n  File "/vllm/b.py", line 1 in divides\n'
    found = triage(f"Fatal Python error: Floating point exception\n\n{other}\n{own}{death(3)}")
    assert (found["vllm_frame"], found["rank"]) == ("vllm/b.py in divides", 3)
