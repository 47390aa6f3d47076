"""No option deletes or overwrites a file that is not an earlier output of ours."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest

from pytest_vllm_guard.cli import main
from pytest_vllm_guard.core.cache import build_once, fingerprint
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.live.measurement import Measurement
from pytest_vllm_guard.report.record import Result, RunRecord
from pytest_vllm_guard.upgrade import installer
from tests.support.helpers import CHECKOUT

KEY = fingerprint("a key")


@pytest.fixture(autouse=True)
def record(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    found = RunRecord.begin([], "quick")
    found.results, found.complete = [Result("t.py::test", "passed")], True
    found.write(tmp_path / "run.json")
    return found


@pytest.fixture
def url():
    """The address of a socket of our own, at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("text", ["services: {}", '{"format_version": 1}', "# Notes on vllm-guard"])
@pytest.mark.parametrize("name", ["mine", "link"])
@pytest.mark.parametrize(
    "words",
    [
        "rehearse --json",
        "check serve.sh --json",
        "check serve.sh --markdown",
        "report run.json --html",
        "compare run.json run.json --markdown",
        "measure URL --json",
        "upgrade --from 1.0 --to 2.0 --html",
    ],
)
def test_a_file_of_the_users_is_refused_and_kept(words, name, text, write, tmp_path, capsys, url):
    (tmp_path / "link").symlink_to(write(text, "mine"))
    before = contents(tmp_path)
    assert main([*words.replace("URL", url).split(), name]) == 2
    assert "so it is not overwritten" in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "words",
    [
        "check --json=run.json",
        "check a.sh --config=b.yaml",
        "check a.sh --tensor-parallel-size=2",
        "upgrade --from 1.0 --to newest",
        "upgrade --to 2.0",
        "report run.json --html=run.json",
        "report other.json --html=run.json",
    ],
)
def test_a_usage_error_deletes_nothing(words, tmp_path):
    main(["report", "run.json", "--markdown=r.md"])
    before = contents(tmp_path)
    assert (main([*words.split(), "--markdown=r.md"]), contents(tmp_path)) == (2, before)


def test_an_earlier_output_is_replaced_and_never_outlives_a_failed_run(tmp_path):
    reports = ["--html=r.html", "--markdown=r.md"]
    assert main(["report", "run.json", *reports]) == main(["report", "run.json", *reports]) == 0
    assert main(["check", "gone.sh", "--json=run.json", *reports]) == 2
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    "release", sorted(CHECKOUT.glob("tests/support/releases/*")), ids=lambda p: p.name
)
def test_the_records_of_earlier_releases_are_ours(release, write):
    texts = [path.read_text() for path in release.rglob("*.json")]
    records = [text for text in texts if "tool_version" in text[:99]]
    for text in (each for each in records if not json.loads(each).get("measurement")):
        path = write(text, "old.json")
        assert (main(["check", "gone.sh", "--json=old.json"]), path.exists()) == (2, False)
    assert records


def test_a_baseline_is_kept(record, tmp_path, capsys, url):
    record.measurement = Measurement()
    record.write(tmp_path / "run.json")
    before = contents(tmp_path)
    assert main(["measure", url, "--json=run.json"]) == 2
    assert "may be your baseline" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_an_empty_file_is_written_and_stays_private(tmp_path):
    (path := tmp_path / "private").touch(0o600)
    assert main(["report", "run.json", "--markdown=private"]) == 0
    assert (path.read_text()[:13], path.stat().st_mode & 0o777) == ("## vllm-guard", 0o600)


def test_standard_output_gets_one_record_and_keeps_what_it_had(write, tmp_path):
    write("def test_a(): pass\ndef test_b(): pass")
    with write("before\n", "log").open("r+") as log:
        log.seek(0, os.SEEK_END)
        command = [sys.executable, "-m", "pytest", "--guard-json=/dev/stdout"]
        subprocess.run([*command, "--guard-html=/dev/null"], stdout=log, check=True)
    text = (tmp_path / "log").read_text()
    assert (text[:7], text.count('"format_version"'), "2 passed" in text) == ("before\n", 1, True)


def test_a_named_pipe_is_written(tmp_path):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert main(["report", "run.json", "--markdown=pipe"]) == 0
    assert os.read(reader, 13) == b"## vllm-guard"
    os.close(reader)


def test_clearing_the_cache_takes_only_what_we_made(write, tmp_path, capsys):
    cache = tmp_path / "cache"
    theirs = ["models/llama/config.json", f"models/{KEY * 2}/a", "tools/run.sh", "modules/a"]
    theirs += ["deployments/prod.json", "stacks/vllm-1.0/pyvenv.cfg", f"objects/{KEY * 2}/a.o"]
    theirs += ["private/hf_token", "cpu-platform/vllm/a", "theirs/c"]
    for name in theirs:
        write("home = /\nuv = 1", f"cache/{name}")
    before = contents(cache)
    build_once(f"models/{KEY}", lambda folder: (folder / "weights").write_text("x" * 3_000_000))
    ours = [f"modules/{KEY}/sm90/a", f"modules/triton-{KEY}/a", f"triton/{KEY}"]
    ours += [f"modules/triton-ptx-{KEY}/a"]
    ours += ["stacks/vllm-2.0/.vllm-guard-stack", f"objects/{KEY[::-1] * 2}/{KEY * 2}.o"]
    ours += [f"private/hub-{KEY}/a", "private/vllm_cache_root/a"]
    for name in ours:
        write("", f"cache/{name}")
    assert main(["cache"]) == 0
    assert re.search(r"3 MB +models", capsys.readouterr().out)
    assert main(["cache", "clear", "theirs"]) == 2
    main(["cache", "clear", "models"])
    assert len(contents(cache)) == len(theirs + ours)
    main(["cache", "clear"])
    assert contents(cache) == before


@pytest.mark.parametrize("name", ["stacks/vllm-1.0/notes", "stacks/vllm-1.0/pyvenv.cfg"])
def test_a_folder_of_the_users_is_never_taken_for_a_damaged_stack(write, tmp_path, name):
    write("home = /\nuv = 1", f"cache/{name}")
    before = contents(tmp_path)
    with pytest.raises(SetupError, match="is no stack that we installed"):
        installer.install(installer.Release("vllm", "1.0"), PROFILES["b200"].simulated(), print)
    assert contents(tmp_path) == before
