"""`vllm-guard triage`, on sample logs in every form. test_server_faults.py has real ones."""

import csv
import gzip
import json
import re
import subprocess
import sys

import pytest

from ci.maintain.suite_runs import CHECKOUT
from pytest_vllm_guard.cli import main

LOGS = CHECKOUT / "tests/support/logs"
EXPECTED = {
    row["file"]: row
    for row in csv.DictReader(
        (LOGS / "expected.tsv").read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE
    )
}
BAR = "Capturing CUDA graphs:  50%|█████     | 1/2 [00:01<00:01,  1.20it/s]"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


def coloured(line):
    line = re.sub(r"^\(.*? pid=\d+\)", "\x1b[1;36m\\g<0>\x1b[0;0m", line)
    return re.sub(r"ERROR|INFO|NVRM|traps", "\x1b[31m\\g<0>\x1b[0m", line)


def as_docker(line):
    escaped = json.dumps({"log": f"{coloured(line)}\n", "stream": "stderr", "time": "2026"})
    return escaped.replace("<", "\\u003c")


FORMS = {
    "plain": str.encode,
    "colour": each_line(coloured),
    "pasted": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf8_with_mark": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip_cut_off": lambda text: gzip.compress(text.encode())[:-9],
    "docker": each_line(as_docker),
    "kubectl": each_line(lambda line: f"[pod/vllm-0/vllm] 2026-01-02T03:04:05.678Z {line}"),
    "containerd": each_line(lambda line: f"2026-01-02T03:04:05.678+00:00 stderr F {line}"),
    "compose": each_line(lambda line: f"vllm-1  | {line}"),
    "journald": each_line(lambda line: f"Jan  2 03:04:05 node-1 vllm[77]: {line}"),
    "journald_json": each_line(lambda line: json.dumps({"_PID": "77", "MESSAGE": line})),
    "ray": each_line(lambda line: f"\x1b[36m(RayWorkerWrapper pid=9, ip=10.0.0.2)\x1b[0m {line}"),
    "progress_bars": each_line(lambda line: f"{BAR}\r{BAR}\r{line}"),
    "rotated": lambda text: b"\0" * 4096 + text.encode(),
    "cut_off": lambda text: text.encode() + "(APIServer pid=1) INFO 01-02 █".encode()[:-1],
}


@pytest.fixture
def triage(tmp_path, capsys):
    def run(*contents, status=None, formats=()):
        paths = [tmp_path / f"{index}.log" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        ended = main(["triage", "--json", *map(str, paths), *(f"--format={n}" for n in formats)])
        found = json.loads(capsys.readouterr().out)
        assert ended == (int(found["family"] != "healthy") if status is None else status)
        return found

    return run


def sample(start):
    (path,) = LOGS.glob(f"{start}*.log")
    return path.read_text()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", EXPECTED)
def test_every_sample_in_every_form(triage, name, form):
    text, expected = (LOGS / name).read_text(), EXPECTED[name]
    if (form, expected["family"]) == ("gzip_cut_off", "healthy"):
        assert "is cut off" in triage(FORMS[form](text), status=3)["notes"][0]
        return
    found = triage(FORMS[form](text))
    assert found["family"] == expected["family"]
    assert found["evidence"].endswith(expected["deciding_line"])
    assert found["line"] == text.splitlines().index(expected["deciding_line"]) + 1
    assert found["next_steps"]


@pytest.mark.parametrize("name", EXPECTED)
def test_every_sample_among_another_ranks_lines(triage, name):
    other = "(Worker_TP5 pid=999) WARNING 01-02 03:04:05 [x.py:1] "
    noise = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "KeyError: 1"]
    lines = (LOGS / name).read_text().splitlines()
    found = triage("".join(f"{line}\n{other}{noise[i % 3]}\n" for i, line in enumerate(lines)))
    assert (found["family"], found["evidence"]) == tuple(list(EXPECTED[name].values())[1:3])


def error(message, process="Worker_TP1 pid=401", frame="vllm/model.py", function="forward"):
    lines = ["Traceback (most recent call last):"]
    lines += [f'  File "/usr/lib/site-packages/{frame}", line 1, in {function}', message]
    return "".join(f"({process}) ERROR 01-02 03:04:05 [x.py:1] {line}\n" for line in lines)


def death(rank, code=""):
    return (
        "(EngineCore pid=271) ERROR 01-02 03:04:05 [multiproc_executor.py:1] Worker proc "
        f"VllmWorker-{rank} died unexpectedly{code}, shutting down executor.\n"
    )


def start(version="0.17.1", first_pid=400):
    lines = [f"(APIServer pid=1) INFO 01-02 03:00:00 [u.py:1] vLLM API server version {version}"]
    lines += [
        f"(Worker_TP{n} pid={first_pid + n}) INFO 01-02 03:00:01 [w.py:1] hi" for n in range(4)
    ]
    return "\n".join([*lines, "(APIServer pid=1) INFO:     Application startup complete.\n"])


def statistics(tokens, running=3, engine=0):
    return (
        f"(APIServer pid=1) INFO 01-02 03:02:00 [loggers.py:1] Engine 00{engine}: Avg prompt "
        f"throughput: 0.0 tokens/s, Avg generation throughput: {tokens:.1f} tokens/s, "
        f"Running: {running} reqs, Waiting: 0 reqs\n"
    )


def segfault(pid, name="VLLM::Worker_TP", time=100):
    return f"[{time}.1] {name}[{pid}]: segfault at 0 ip 7f sp 7f error 4 in libnccl.so.2[7f+1]\n"


MESSAGES = {
    "worker_sigfpe": [death(1, " (exit code: -8)"), "Fatal Python error: Floating-point exception"],
    "worker_segfault": [
        "!!!!!!! Segfault encountered !!!!!!!",
        "*** SIGSEGV received at time=1721904360 on cpu 140 ***",
        "Fatal Python error: Segmentation fault",
        segfault(5),
    ],
    "host_oom_kill": [
        "kernel: Memory cgroup out of memory: Killed process 9 (vllm) total-vm:1kB",
        "      Reason:       OOMKilled",
    ],
    "cuda_oom": [
        "ValueError: Free memory on device cuda:0 (9.1/79.2 GiB) on startup is less than desired",
    ],
    "kv_cache_too_small": ["ValueError: No available memory for the cache blocks. Try increasing"],
    "illegal_memory_access": ["NVRM: Xid (PCI:0000:01:00): 31, pid=9, name=python3, Ch 1"],
    "device_side_assert": ["torch.AcceleratorError: CUDA error: device-side assert triggered"],
    "gpu_hardware": [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "NVRM: Xid (PCI:0000:01:00): 48, pid='<unknown>', name=<unknown>, An uncorrectable",
    ],
    "nccl_watchdog": ["[PG ID 2 Rank 0] ProcessGroupNCCL's watchdog got stuck for 480 seconds"],
    "quantization_mismatch": ["RuntimeError: Quantization scheme is not supported for the current"],
    "driver_mismatch": [
        "RuntimeError: The NVIDIA driver on your system is too old (found version 12020).",
        "Error 803: system has unsupported display driver / cuda driver combination",
        "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
    ],
    "jit_compile_failure": [
        "RuntimeError: Ninja build failed. Ninja output:",
        "nvcc fatal   : Unsupported gpu architecture 'compute_100a'",
        "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist",
    ],
}


@pytest.mark.parametrize(
    ("family", "message"), [(name, each) for name in MESSAGES for each in MESSAGES[name]]
)
def test_wordings_that_no_sample_has(triage, family, message):
    assert triage(message)["family"] == family


OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"
TIMEOUT = error("TimeoutError: RPC call to execute_model timed out.", "EngineCore pid=271")
OLD_OOM_KILL = "[5.1] Out of memory: Killed process 9 (VLLM::EngineCor) total-vm:1kB\n"


@pytest.mark.parametrize(
    ("logs", "family", "quoted"),
    [
        ([TIMEOUT, error(OOM)], "cuda_oom", OOM),
        ([start() + statistics(0) + TIMEOUT + death(1)], "rpc_timeout", "RPC call"),
        ([error("ValueError: odd") + TIMEOUT], "unknown", "ValueError: odd"),
        ([death(1) + error("RuntimeError: Connection closed by peer")], "unknown", "died"),
        ([error("ValueError: odd") + death(1, " (exit code: -11)")], "unknown", "odd"),
        ([sample("max_model"), OLD_OOM_KILL], "max_model_len_too_large", "derived"),
        ([start() + death(1), segfault(9, "chrome")], "unknown", "died"),
        ([start(), segfault(9, "chrome")], "healthy", "complete"),
        ([start(), segfault(402)], "worker_segfault", "libnccl"),
        ([start() + error("ValueError: too long", "APIServer pid=1")], "healthy", "complete"),
        ([start() + error(OOM) + statistics(5) * 3], "healthy", "complete"),
        ([error(OOM) + start().partition("\n")[2]], "healthy", "complete"),
        ([start() + f"INFO 01-02 03:04:05 [l.py:1] Received: {OOM!r}"], "healthy", "complete"),
        ([start() + statistics(0) + statistics(9)], "healthy", "complete"),
        ([start() + statistics(0, running=0)], "healthy", "complete"),
        ([start() + statistics(0, engine=1) + statistics(9) * 4], "silent_stall", "Engine 001"),
        ([start() + error(OOM) + death(1) + start()], "cuda_oom", OOM),
    ],
    ids=[
        "a cause in another file beats its symptom",
        "a timeout beats the stall before it and the death after it",
        "an unknown exception beats its symptom",
        "a death beats its echo",
        "a crash in the teardown is not the cause",
        "an old kernel line does not replace a cause",
        "another program's crash explains nothing",
        "another program's crash is no fault",
        "a log that just stops",
        "a bad request",
        "an error that it got over",
        "an error in a start that succeeded",
        "a prompt that quotes an error",
        "a slow prefill",
        "idle",
        "one engine of two",
        "a crash before a good start",
    ],
)
def test_what_decides(triage, logs, family, quoted):
    found = triage(*logs)
    assert found["family"] == family
    assert quoted in found["evidence"]


@pytest.mark.parametrize(("ranks", "same"), [((2, 2, 2), True), ((2, 0, 3), False)])
def test_kernel_lines_are_joined_by_pid_over_several_crashes(triage, ranks, same):
    server = "".join(start(first_pid=400 + 10 * i) + death(rank) for i, rank in enumerate(ranks))
    kernel = "".join(segfault(400 + 10 * i + rank, time=900 * i) for i, rank in enumerate(ranks))
    found = triage(kernel, server)
    assert [(each["family"], each["process"], each["line"]) for each in found["crashes"]] == [
        ("worker_segfault", f"Worker_TP{rank}", index + 1) for index, rank in enumerate(ranks)
    ]
    assert found["same_rank"] is same


def test_crashes_are_told_apart_without_the_starts_between_them(triage):
    found = triage(sample("unknown_worker") * 3)
    assert ([each["rank"] for each in found["crashes"]], found["same_rank"]) == ([7, 7, 7], True)


def test_the_version_in_a_dying_engines_dump_is_no_new_start(triage):
    dump = "ERROR 01-02 03:04:05 [d.py:1] Dumping input data for V1 LLM engine (v0.10.2) with\n"
    found = triage(error(OOM) + death(1) + dump + sample("unknown_worker"))
    assert (len(found["crashes"]), found["vllm_version"]) == (1, "0.10.2")


def test_vllms_own_json(triage):
    def entry(level, message):
        fields = {"levelname": level, "processName": "Worker_TP3", "process": 403}
        return json.dumps({**fields, "message": message}) + "\n"

    found = triage(
        entry("INFO", "a prompt: no kernel image is available for execution") + entry("ERROR", OOM)
    )
    assert (found["family"], found["rank"], found["line"]) == ("cuda_oom", 3, 2)


def test_a_line_of_many_megabytes(triage):
    prompt = (
        f"INFO 01-02 03:04:05 [l.py:1] {'x' * 3_000_000} no kernel image is available for "
        "execution\n"
    )
    found = triage(prompt + "y" * 3_000_000 + OOM + "z" * 3_000_000)
    assert (found["family"], found["line"]) == ("cuda_oom", 2)


def test_a_quoted_line_has_no_secret_and_no_control_character(triage, tmp_path, capsys):
    said = OOM + " \x1b]0;x\x07 \ud800 https://me:LEAK_1@h/ {'api_key': ['LEAK_2']} HF_TOKEN="
    log = json.dumps({"log": f"{said}LEAK_3 {'.' * 900} --api-key {'LEAK' * 99}"})
    evidence = triage(log)["evidence"]
    (tmp_path / "it").write_text(log)
    assert main(["triage", str(tmp_path / "it")]) == 1
    for shown in (evidence, capsys.readouterr().out):
        assert "https://me:HIDDEN@h/" in shown
        assert "LEAK" not in shown
        assert shown.replace("\n", "").isprintable()


def test_a_number_of_thousands_of_digits(triage):
    digits = "1" * 5000
    found = triage(f"[rank{digits}]: {OOM}\nOut of memory: Killed process {digits} (vllm)\n")
    assert found["family"] == "cuda_oom"


def test_a_known_bug_is_linked_with_its_fix_and_its_test(vllm_guard):
    stack = (
        "Fatal Python error: Floating point exception\n\nCurrent thread 0x7f:\n  File "
        '"/x/site-packages/flashinfer/prefill.py", line 5 in paged_run\n'
    )
    for log in (sample("worker_sigfpe"), stack):
        run = vllm_guard("triage", input=log.encode(), stack="lint")
        assert run.status == 1
        assert run.output.startswith("worker_sigfpe: ")
        assert "standard input:" in run.output
        assert "issues/27194" in run.output
        assert "Fixed in vllm 0.11.0. Its test: vllm-guard run -k vllm_27194" in run.output


def test_the_experiments_come_in_order_and_suit_the_release(triage):
    order = [
        "dmesg",
        "CUDA_LAUNCH_BLOCKING=1",
        "preemptions",
        "DEBUG",
        "--attention-backend",
        "--enforce-eager",
    ]
    steps = triage(start("0.17.1") + death(1))["next_steps"]
    assert all(word in step for word, step in zip(order, steps, strict=True))
    assert "VLLM_ATTENTION_BACKEND" in triage(start("0.10.2") + death(1))["next_steps"][4]


def test_a_log_that_shows_nothing_is_not_healthy(triage):
    assert triage("hello\n", status=3)["family"] == "unknown"
    assert "1.log is empty" in triage(sample("cuda_oom"), "")["notes"][0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x7fELF" + bytes(range(256)) * 9, "is not text"),
        (b"\x1f\x8b\x08" + bytes(range(256)), "cannot read|damaged archive"),
        (None, "No such file"),
    ],
    ids=["empty", "binary", "damaged", "missing"],
)
def test_a_file_that_is_no_log(vllm_guard, tmp_path, content, message):
    if content is not None:
        (tmp_path / "it").write_bytes(content)
    run = vllm_guard("triage", "it")
    assert (run.status, run.output.count("\n")) == (2, 1)
    assert re.search(message, run.output)


def test_triage_and_watch_import_no_torch_where_there_is_one():
    code = (
        "import sys, pytest_vllm_guard.cli.triage, pytest_vllm_guard.cli.watch; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "vllm", "pytest"} & set(loaded)
