"""Fetching vLLM's source, from a package index of our own on loopback."""

import functools
import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.simulator.sources import csrc_folder, download

ARCHIVE, WHEEL = "vllm-1.2.tar.gz", "vllm-1.2-py3-none-any.whl"
METADATA = "Metadata-Version: 2.2\nName: vllm\nVersion: 1.2\n"


@pytest.fixture
def index(tmp_path, monkeypatch):
    (folder := tmp_path / "simple/vllm").mkdir(parents=True)
    with tarfile.open(folder / ARCHIVE, "w:gz") as packed:
        for name, text in {"csrc/torch_bindings.cpp": "kernels", "PKG-INFO": METADATA}.items():
            member = tarfile.TarInfo(f"vllm-1.2/{name}")
            member.size = len(text)
            packed.addfile(member, io.BytesIO(text.encode()))
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("vllm-1.2.dist-info/METADATA", METADATA)
    sums = {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in folder.iterdir()}
    links = (f'<a href="{name}#sha256={checksum}">{name}</a>' for name, checksum in sums.items())
    (folder / "index.html").write_text("\n".join(links))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}/simple")
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
        for module in (download, csrc_folder):
            monkeypatch.setattr(module, "versions", lambda: {"vllm": "1.2+cu130"})
        yield folder
        server.shutdown()


def test_it_is_fetched_once(index, monkeypatch):
    assert (download.fetch_csrc() / "torch_bindings.cpp").read_text() == "kernels"
    monkeypatch.setenv("UV_OFFLINE", "1")
    assert download.fetch_csrc().is_dir()


def test_a_changed_archive_is_refused(index):
    (index / ARCHIVE).write_bytes((index / ARCHIVE).read_bytes() + b"\0")
    with pytest.raises(SetupError, match="does not have the checksum"):
        download.fetch_csrc()


def test_nothing_is_fetched_while_downloads_are_off(index, monkeypatch):
    """uv would still answer from its own cache, with an address that we could then fetch."""
    download._look_up("1.2", index)
    monkeypatch.setenv("UV_OFFLINE", "1")
    with pytest.raises(SetupError, match="UV_OFFLINE"):
        download.fetch_csrc()
