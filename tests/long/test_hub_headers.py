"""Headers from a hub of our own on loopback, and what vLLM's loader then reads."""

import json
import os
import re
import ssl
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import MIDDLE, NEWEST
from tests.support.shards import INDEX, header_of, index_of, shard_of, write_files

TENSORS = {"up.weight": ("BF16", [64, 64])}
ONE, TWO, COMMIT = "model-1.safetensors", "model-2.safetensors", "c" * 40
STACKS = pytest.mark.parametrize("stack", [MIDDLE, NEWEST])  # with two clients of the hub

COPY = """
import json, pathlib, sys
from pytest_vllm_guard.engine.weights.headers import NoHeaders, copy_hollow
from pytest_vllm_guard.engine.weights.hub import Hub
try:
    print(json.dumps(copy_hollow(Hub("a/b", "v2", "key", []), "auto", pathlib.Path(sys.argv[1]))))
except NoHeaders as why:
    print(json.dumps(f"{type(why).__name__}: {why}"))
"""

PREPARING = """
import json, multiprocessing, pathlib, sys
from types import SimpleNamespace as Record

def model(name):
    return Record(model=name, revision="v2", hf_token="key", quantization="fp8", is_moe=False,
                  multimodal_config=None)

def prepared(name, scratch, draft=None):
    from vllm.config import LoadConfig
    from pytest_vllm_guard.engine.weights.checkpoint import prepare
    from pytest_vllm_guard.engine.journal import Journal
    load = LoadConfig(safetensors_load_strategy="eager")
    speculation = Record(draft_model_config=draft and model(draft))
    config = Record(model_config=model(name), load_config=load, speculative_config=speculation)
    journal = Journal(pathlib.Path("journal.json"), False)
    prepare(config, pathlib.Path(scratch), journal)
    return load, journal.found
"""

PREPARE = f"""{PREPARING}
print(json.dumps(vars(prepared("a/b", sys.argv[1])[1])))
"""

# It reads every byte, as the copy to a real GPU does.
READ = f"""{PREPARING}
import psutil, torch
from vllm.model_executor.model_loader import get_model_loader
name, scratch = sys.argv[2:]
loader = get_model_loader(prepared(name, scratch)[0])
for _, tensor in loader.get_all_weights(model(name), None):
    before = psutil.Process().memory_info().rss
    assert tensor.view(torch.int16).max() == 0
    growth = psutil.Process().memory_info().rss - before
held = sum(file.stat().st_blocks * 512 for file in pathlib.Path(scratch).rglob("*"))
print(json.dumps([growth, held]))
"""

# The loader runs in a new process that has only the pickled options, as a spawned worker does.
LOAD = (
    PREPARING
    + """
def work(load, draft):
    import torch
    from vllm.model_executor.model_loader import get_model_loader
    loader, drafter = get_model_loader(load), torch.nn.Linear(4, 4)
    weights = loader.get_all_weights(model("a/b"), None)
    seen = {name: [str(t.dtype), list(t.shape), t.float().sum().item()] for name, t in weights}
    drafter.weight.data.fill_(7)
    loader.load_weights(drafter, model(draft))
    print(json.dumps([seen, drafter.weight.abs().max().item(), load.safetensors_load_strategy]))

if __name__ == "__main__":
    load, found = prepared("a/b", *sys.argv[1:])
    place, (note,) = found.checkpoint, found.left_out
    assert not found.gaps, found.gaps
    assert place == "the safetensors headers of the hub's a/b", place
    assert note.startswith("The drafter's") and note.endswith("no safetensors weights."), note
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(load, sys.argv[2]))
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""
)


class Answers(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.removeprefix(f"/a/b/resolve/{COMMIT}/")
        hub.times.append(time.monotonic())
        hiccup = hub.hiccups.pop(0) if hub.hiccups else None
        if hiccup == "silence":
            hub.closing.wait(60)
        elif hiccup == "cut":
            self.send(206, b"\x01", length=8)
        elif hiccup:
            self.send(hiccup, b"")
        elif self.headers["Authorization"] != f"Bearer {hub.token}":
            self.send(401, b"")
        elif self.path.startswith("/api/models/a/b/revision/v2"):
            files = [{"rfilename": name, "size": len(data)} for name, data in hub.files.items()]
            self.send(200, json.dumps({"id": "a/b", "sha": COMMIT, "siblings": files}).encode())
        elif name not in hub.files:
            self.send(404, b"")
        elif hub.heeds_ranges:
            part = hub.files[name][: int(self.headers["Range"].removeprefix("bytes=0-")) + 1]
            hub.sent[name] = max(hub.sent.get(name, 0), len(part))
            self.send(206, part)
        else:  # The rest never comes, so a client that wants it would time out.
            self.send(200, hub.files[name], length=1 << 40)
            hub.closing.wait(60)

    def send(self, status, body, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        if status == 429:
            self.send_header("Retry-After", str(self.server.retry_after))
        self.end_headers()
        self.wfile.write(body)

    def setup(self):
        if context := self.server.context:
            self.request = context.wrap_socket(self.request, server_side=True)
        super().setup()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server:
        server.files = {ONE: shard_of(TENSORS), INDEX: index_of(ONE), "pytorch_model.bin": b"PK"}
        server.token, server.sent, server.closing = "key", {}, threading.Event()
        server.heeds_ranges, server.context = True, None
        server.hiccups, server.times, server.retry_after = [], [], 1
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path, write):
    def run_script(stack, source, *arguments, **variables):
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_OFFLINE": "0",
            "PYTHONPATH": str(CHECKOUT),
            **variables,
        }
        command = [python_of(stack), write(source, "script.py"), tmp_path / "hollow", *arguments]
        output = subprocess.check_output(
            command, env=os.environ | variables, cwd=tmp_path, timeout=600
        )
        return json.loads(output.splitlines()[-1])

    return run_script


@STACKS
def test_only_the_headers_of_the_revision_are_asked_for(stack, hub, run, tmp_path):
    header, size = header_of(TENSORS)
    hub.files["../outside.safetensors"] = shard_of(TENSORS)
    assert run(stack, COPY) == []
    assert hub.sent == {ONE: len(header), INDEX: len(index_of(ONE))}
    assert (tmp_path / "hollow" / ONE).read_bytes() == header + bytes(size)


def test_a_mirror_that_ignores_ranges_is_hung_up_on(hub, run, tmp_path):
    header, size = header_of(TENSORS)
    hub.files, hub.heeds_ranges = {ONE: shard_of(TENSORS)}, False
    assert run(NEWEST, COPY) == []
    assert (tmp_path / "hollow" / ONE).read_bytes() == header + bytes(size)


def test_what_the_hub_itself_lacks_is_left_for_vllm_to_refuse(hub, run, tmp_path):
    hub.files = {ONE: shard_of(TENSORS)[:-1], INDEX: index_of(ONE, TWO)}
    assert run(NEWEST, COPY) == []
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "hollow").iterdir()}
    assert sizes == {name: len(data) for name, data in hub.files.items()}


@STACKS
def test_each_kind_of_hiccup_is_outlived(stack, hub, run, tmp_path):
    header, size = header_of(TENSORS)
    hub.hiccups = [429, None, 503, None, "silence", None, "cut", 429]
    assert run(stack, COPY, HF_HUB_DOWNLOAD_TIMEOUT="1") == []
    assert not hub.hiccups
    assert (tmp_path / "hollow" / ONE).read_bytes() == header + bytes(size)


def test_the_hubs_retry_after_is_heeded(hub, run):
    hub.hiccups, hub.retry_after = [None, 429], 4
    assert run(NEWEST, COPY) == []
    assert hub.times[2] - hub.times[1] >= 4


@pytest.mark.parametrize(
    ("stack", "variable"), [(MIDDLE, "REQUESTS_CA_BUNDLE"), (NEWEST, "SSL_CERT_FILE")]
)
def test_the_clients_own_authority_is_trusted(stack, variable, hub, run, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=hub -addext"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*words.split(), "subjectAltName=IP:127.0.0.1", *files], check=True)
    hub.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    hub.context.load_cert_chain(certificate, key)
    endpoint = f"https://127.0.0.1:{hub.server_port}"
    assert run(stack, COPY, HF_ENDPOINT=endpoint, **{variable: str(certificate)}) == []


@STACKS
def test_only_a_hub_that_was_turned_off_loses_no_headers(stack, hub, run):
    assert run(stack, COPY, HF_HUB_OFFLINE="1").startswith("NoHeaders: HF_HUB_OFFLINE is set")
    hub.hiccups = [None, None, "cut", "cut", "cut"]
    assert run(stack, COPY).startswith("LostHeaders: the hub's a/b could not be read")
    hub.token = "another"
    assert re.match(r"LostHeaders: .*\(HTTP 401; set HF_TOKEN", run(stack, COPY))


def test_a_hub_that_stays_down_is_a_gap(hub, run):
    hub.hiccups, hub.retry_after = [None, *[429] * 6], 0
    found = run(NEWEST, PREPARE)
    assert (found["checkpoint"], found["left_out"]) == (None, [])
    assert "the hub's a/b could not be read (HTTP 429)" in found["gaps"][0]


@STACKS
def test_a_retry_logs_no_password(stack, hub, run, capfd):
    hub.hiccups = [503]
    run(stack, COPY, HF_ENDPOINT=f"http://me:hunter2@127.0.0.1:{hub.server_port}")
    log = capfd.readouterr().err
    assert "HTTP Error 503" in log
    assert "hunter2" not in log


@pytest.mark.parametrize("stack", [MIDDLE, NEWEST])
def test_a_spawned_worker_loads_the_hollow_copy_and_a_dummy_drafter(stack, hub, run, tmp_path):
    hub.files = {ONE: shard_of({**TENSORS, "k_scale": ("F32", [])})}
    draft = write_files(tmp_path / "draft", {"pytorch_model.bin": b"PK"})
    seen, largest_of_drafter, strategy = run(stack, LOAD, draft)
    assert seen == {
        "up.weight": ["torch.bfloat16", [64, 64], 0],
        "k_scale": ["torch.float32", [], 0.5],
    }
    assert 0 < largest_of_drafter < 1
    assert strategy == "lazy"


@STACKS
def test_reading_a_copy_in_tmpfs_takes_no_ram(stack, run, tmp_path):
    header, size = header_of({"up.weight": ("BF16", [1 << 14, 1 << 14])})
    model = write_files(tmp_path / "model", {ONE: header})
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        assert max(run(stack, READ, model, scratch)) < size / 16
