"""`vllm-guard watch`, against a server that plays back metrics. test_server_faults.py has vLLM."""

import http.server
import json
import re
import socket
import ssl
import subprocess
import threading
import time

import pytest

from pytest_vllm_guard.cli import main

QUICK = ["--stall-after=0.6", "--for=1.5"]


def engine(name=0, tokens=5, running=1, waiting=0, usage=0.1, preemptions=0):
    values = {
        "prompt_tokens_total": 100,
        "generation_tokens_total": tokens,
        "num_requests_running": running,
        "num_requests_waiting": waiting,
        "kv_cache_usage_perc": usage,
        "num_preemptions_total": preemptions,
    }
    labels = f'{{engine="{name}",model_name="m"}}'
    return "".join(f"vllm:{metric}{labels} {value}\n" for metric, value in values.items())


@pytest.fixture
def serve():
    """`reply(poll)` gives the text of /metrics, a status, or None to hang."""
    servers = []

    def start(reply, health=200, headers=(), probes=None, tls=None):
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                seen.append((self.path, self.headers["Authorization"]))
                if probe := re.search("_(generate|paused)", self.path):
                    status, text = (probes or {}).get(probe[1], (404, ""))
                    self.send_response(status)
                    self.end_headers()
                    self.wfile.write(text.encode())
                    return
                scrapes = sum(path == "/metrics" for path, _ in seen)
                answer = health if self.path.endswith("/health") else reply(scrapes)
                if answer is None:
                    time.sleep(3)
                    return
                self.send_response(answer if isinstance(answer, int) else 200)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(str(answer).encode())

        seen = []
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        if tls:
            servers[-1].socket = tls.wrap_socket(servers[-1].socket, server_side=True)
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}", seen

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    ("reply", "status", "text"),
    [
        (lambda n: engine(tokens=n), 0, "No stall: engine 0 has 1 running"),
        (lambda n: engine(running=0), 0, "engine 0 is idle"),
        (lambda n: engine(usage=n / 100), 0, "No stall"),
        (lambda n: 502 if n == 4 else engine(tokens=900 + n if n < 4 else n), 0, "No stall"),
        (lambda n: engine(running=0, waiting=2), 0, "runs nothing, while 2 requests wait"),
        (lambda n: engine(tokens=n, usage=0.99, preemptions=n), 0, "is under KV pressure"),
        (lambda n: engine(), 1, "STALLED: engine 0 has 1 running and made no progress"),
        (lambda n: engine(0, tokens=n) + engine(1), 1, "STALLED: engine 1 has"),
        (lambda n: engine(usage=0.5 + n % 2 / 4, preemptions=n), 1, "/health says 200"),
        (lambda n: engine(running=0) if n < 2 else None, 1, "DOWN"),
    ],
    ids=[
        "busy",
        "idle",
        "prefill",
        "restart",
        "queue",
        "pressure",
        "stall",
        "one of two",
        "livelock",
        "frozen",
    ],
)
def test_what_is_a_stall(serve, capsys, reply, status, text):
    url, _ = serve(reply)
    assert main(["watch", url, *QUICK]) == status
    output = capsys.readouterr().out
    assert text in output
    assert output.count("Warning") == ("while" in text or "pressure" in text)


def test_a_watch_too_short_to_tell_says_so(serve):
    url, _ = serve(lambda n: engine())
    assert main(["watch", url, "--for=0.2"]) == 3
    assert main(["watch", url, "--for=0.5", "--stall-after=0.5"]) == 1


def test_an_idle_server_whose_engine_is_dead(serve):
    url, _ = serve(lambda n: engine(running=0), health=503)
    assert main(["watch", url, "--for=0.1"]) == 1


def test_the_key_goes_to_the_address_given_and_to_no_other(serve, monkeypatch, capsys):
    elsewhere, seen_elsewhere = serve(lambda n: engine(running=0))
    url, seen = serve(lambda n: 302, headers=[("Location", f"{elsewhere}/metrics")])
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    monkeypatch.setenv("http_proxy", elsewhere)
    monkeypatch.setenv("no_proxy", "")
    assert main(["watch", f"{url.removeprefix('http://')}/v1/", *QUICK]) == 2
    assert "redirects" in capsys.readouterr().err
    assert (seen, seen_elsewhere) == ([("/metrics", "Bearer s3cret")], [])


@pytest.mark.parametrize(
    ("answer", "text"),
    [(404, "is no vLLM server"), ("<html>", "is no vLLM server"), (401, "VLLM_API_KEY")],
)
def test_an_address_that_is_not_a_usable_vllm(serve, capsys, answer, text):
    url, _ = serve(lambda n: answer)
    assert main(["watch", url]) == 2
    assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "text"),
    [("# " + "x" * (32 << 20), "limit of 32 MiB"), (engine("x" * 20_000), "limit of 16 KiB")],
    ids=["reply", "line"],
)
def test_a_reply_past_a_limit_is_refused_and_not_cut_short(serve, capsys, answer, text):
    url, _ = serve(lambda n: engine(running=0) + answer)
    assert main(["watch", url, "--for=0.01"]) == 2
    assert text in capsys.readouterr().err


def test_what_a_server_says_is_fit_to_show(serve, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "Echoed-0123456789")
    url, _ = serve(lambda n: engine("\x1b]0;title\x07 Echoed-0123456789", running=0))
    assert main(["watch", url, "--for=0.01"]) == 0
    assert capsys.readouterr().out == "No stall: engine  ]0;title  HIDDEN is idle.\n"


def test_an_unreachable_address(capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert main(["watch", f"127.0.0.1:{unused.getsockname()[1]}"]) == 2
    assert "is unreachable: no reply" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        ["file:///x"],
        ["http://"],
        ["127.0.0.1:port"],
        ["me:pw@127.0.0.1"],
        ["127.0.0.1", "--pid=-1"],
    ],
)
def test_bad_usage(words):
    assert main(["watch", *words]) == 2


def not_ready(reason, **more):
    return 503, json.dumps({"reason": reason, **more})


ASLEEP = 'vllm:engine_sleep_state{engine="0",sleep_state="awake"} 0\n'
FOR_ROOM = 'vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} %d\n'


@pytest.mark.parametrize(
    ("metrics", "probes", "status", "text"),
    [
        (engine(running=0), {"generate": not_ready("probe_timeout")}, 1, "has not answered"),
        (engine(running=0), {"generate": not_ready("probe_failed")}, 1, "cannot run its model"),
        (engine(running=0), {"generate": (200, "")}, 0, "is idle"),
        (engine(), {"generate": (200, "")}, 0, "has 1 running"),
        (engine(waiting=1), {"generate": (200, "")}, 1, "STALLED"),
        (engine(), {"generate": not_ready("sleeping")}, 0, "is asleep or paused"),
        (engine(), {"paused": (200, '{"is_paused": true}')}, 0, "is asleep or paused"),
        (engine() + ASLEEP, {}, 0, "is asleep or paused"),
        (
            engine() + engine(1),
            {"generate": not_ready("sleeping", engine_ranks=[0])},
            1,
            ": engine 1",
        ),
        (engine(running=0, waiting=2) + FOR_ROOM % 2, {}, 1, "2 waiting but none running"),
        (engine(running=0, waiting=2, usage=0.99), {}, 1, "2 waiting but none running"),
        (engine(running=0, waiting=2, usage=0.99) + FOR_ROOM % 0, {}, 0, "2 waiting but none"),
    ],
    ids=lambda value: value if isinstance(value, str) and "vllm:" not in value else "",
)
def test_what_the_engines_say_of_themselves(serve, capsys, metrics, probes, status, text):
    url, _ = serve(lambda n: metrics, probes=probes)
    assert main(["watch", url, "--stall-after=0.3", "--for=0.6"]) == status
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (lambda n: 503 if n % 3 == 0 else engine(), 1),
        (lambda n: 503 if n in (1, 5, 6, 7, 8) else engine(tokens=n), 0),
        (lambda n: engine(tokens=0 if n < 2 else "NaN"), 1),
    ],
    ids=["stalled", "busy", "not a number"],
)
def test_a_failed_scrape_neither_resets_the_clock_nor_fails_a_busy_server(serve, reply, status):
    url, _ = serve(reply)
    assert main(["watch", url, "--stall-after=0.8", f"--for={1 + status}"]) == status


def test_a_dead_engine_ends_an_endless_watch(serve):
    url, _ = serve(lambda n: engine(running=0), health=503)
    assert main(["watch", url]) == 1


def test_tls_on_loopback_needs_no_trusted_certificate(serve, tmp_path):
    files = tmp_path / "certificate", tmp_path / "key"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=vllm.example -days 1"
    subprocess.run([*make.split(), "-out", files[0], "-keyout", files[1]], check=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*files)
    url, _ = serve(lambda n: engine(running=0), tls=context)
    assert main(["watch", url.replace("http", "https"), "--for=0.1"]) == 0
