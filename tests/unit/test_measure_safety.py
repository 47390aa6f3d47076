"""`measure` harms no server, and neither it nor `watch` gives a key away."""
# ruff: noqa: F811

import itertools
import json
import ssl
import subprocess

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.live.measure import answers
from tests.support.scripted_server import Scripted, server  # noqa: F401

KEY = "Key-0123456789"


@pytest.mark.parametrize(
    "name",
    [
        "num_requests_running",
        "num_requests_waiting",
        "request_success_total",
        "prompt_tokens_total",
    ],
)
@pytest.mark.parametrize("quiet_readings", [0, 6], ids=["at once", "after a pause"])
def test_a_busy_server_gets_no_request(server, capsys, name, quiet_readings):
    readings = itertools.count(1 - quiet_readings)
    server.figures = lambda: {name: max(next(readings), 0)}
    assert server.measure(status=3).measurement is None
    assert (server.posts, "is busy" in capsys.readouterr().out) == ([], True)


def test_only_the_users_word_loads_a_busy_server(server, capsys):
    server.figures = lambda: {"num_requests_running": 4}
    server.measure("--assume-idle", status=3)
    assert server.posts == []
    assert server.measure("--only=shapes", "--allow-busy", status=3).measurement.other_requests == 4
    assert "had other traffic" in capsys.readouterr().out


@pytest.mark.parametrize("has_metrics", [False, True], ids=["no metrics", "NaN"])
def test_a_server_that_does_not_say_needs_the_users_word(server, capsys, has_metrics):
    server.has_metrics, server.figures = has_metrics, lambda: {"num_requests_running": "NaN"}
    server.measure(status=3)
    assert (server.posts, "--assume-idle" in capsys.readouterr().out) == ([], True)
    server.measure("--only=shapes", "--assume-idle")


def test_the_load_stops_when_other_traffic_begins(server, capsys):
    server.figures = lambda: {"num_requests_running": int(len(server.requests) >= 8)}
    server.measure(status=3)
    assert (len(server.requests), "became busy" in capsys.readouterr().out) == (8, True)


def test_a_gauge_that_lags_behind_our_own_request_is_no_traffic(server):
    lags = {}
    server.figures = lambda: {
        "num_requests_running": next(
            lags.setdefault(len(server.requests), iter([1, 1] if server.requests else [])), 0
        )
    }
    assert server.measure("--only=shapes").measurement.other_requests == 0


def test_neither_server_gets_a_request_if_one_is_busy(server, tmp_path):
    with Scripted(tmp_path) as old:
        server.figures = lambda: {"num_requests_running": 1}
        server.measure("--old", old.url, "--old-json", tmp_path / "old.json", status=3)
        assert old.posts == server.posts == []


def test_few_rows_of_logits_are_ever_wanted_at_once(server, tmp_path, monkeypatch):
    server.context, batches, at_once = 131072, [], answers.at_once
    (tmp_path / "p").write_text("".join(json.dumps("x" * n) + "\n" for n in [100] * 5 + [3000]))

    def noting(send, items):
        start, found = len(server.requests), at_once(send, items)
        batches.append(server.requests[start:])
        return found

    monkeypatch.setattr(answers, "at_once", noting)
    probes = server.measure("--only=answers", "--prompts", tmp_path / "p").measurement.probes
    rows = [
        sum(len(each["prompt"]) for each in batch)
        for batch in (*batches, *([each] for each in server.requests))
        if any("prompt_logprobs" in each or each.get("echo") for each in batch)
    ]
    assert (max(rows), max(each.length for each in probes)) == (253, 32760)
    assert any(len(batch) > 1 and "prompt_logprobs" in batch[0] for batch in batches)
    assert all([len(each) for each in probe.answers.values()] == [2, 2, 2] for probe in probes)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    files = [tmp_path_factory.mktemp("tls") / name for name in ("certificate", "key")]
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=it -days 1"
    make += " -addext subjectAltName=DNS:localhost"
    subprocess.run([*make.split(), "-out", files[0], "-keyout", files[1]], check=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*files)
    return str(files[0]), context


@pytest.mark.parametrize(
    ("address", "is_trusted", "words", "gets_the_key"),
    [
        ("http://127.0.0.1", False, [], True),
        ("http://127.0.0.2", False, [], False),  # it stands for another host
        ("http://127.0.0.2", False, ["--send-key-unverified"], True),
        ("https://localhost", True, [], True),
        ("https://localhost", False, [], False),
        ("https://127.0.0.1", True, [], False),  # the certificate is for another name
        ("https://localhost", False, ["--send-key-unverified"], True),
    ],
)
def test_a_key_goes_only_over_a_verified_connection(
    server, tmp_path, monkeypatch, capsys, certificate, address, is_trusted, words, gets_the_key
):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setenv("SSL_CERT_FILE", certificate[0] if is_trusted else str(tmp_path / "none"))
    scheme, _, host = address.replace("localhost", "127.0.0.1").partition("://")
    with Scripted(tmp_path, host, certificate[1] if scheme == "https" else None) as it:
        it.url, it.key = f"{address}:{it.server_port}", KEY
        assert main(["watch", it.url, "--for=0.01", *words]) == 0
        it.measure("--only=shapes", *words, status=0 if gets_the_key else 2)
    assert it.keys == {f"Bearer {KEY}" if gets_the_key else None}
    assert ("is not verified" in capsys.readouterr().err) != gets_the_key


def test_an_untrusted_certificate_of_another_host_gets_no_request(tmp_path, certificate, capsys):
    with Scripted(tmp_path, "127.0.0.2", certificate[1]) as it:
        it.measure("--send-key-unverified", status=2)
    assert (it.keys, "is not trusted" in capsys.readouterr().err) == (set(), True)


def test_each_server_gets_only_its_own_key(server, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setenv("VLLM_GUARD_OLD_API_KEY", "Old-9876543210")
    with Scripted(tmp_path) as old:
        server.measure("--only=shapes", "--old", old.url, "--old-json", tmp_path / "old.json")
    assert (server.keys, old.keys) == ({f"Bearer {KEY}"}, {"Bearer Old-9876543210"})


def test_no_output_holds_a_secret_that_the_server_repeats(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    server.root = "https://store.example/m?X-Amz-Signature=5ecret5ecret"
    server.change = lambda choice, *_: choice.update({KEY: 1})
    server.trouble = lambda asked, number: ("messages" in asked or number > 9) and (KEY, 400)
    server.measure(f"--html={tmp_path / 'a.html'}", f"--markdown={tmp_path / 'a.md'}", status=3)
    written = "".join([*capsys.readouterr(), *(each.read_text() for each in tmp_path.iterdir())])
    assert (KEY in written, "5ecret" in written, "HIDDEN" in written) == (False, False, True)
