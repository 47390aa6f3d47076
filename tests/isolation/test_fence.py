"""The fence, around small programs. Every listener is this test's own, on loopback."""

import contextlib
import http.server
import os
import select
import socket
import subprocess
import sys
import textwrap
import threading
import uuid
from pathlib import Path

import pytest

from pytest_vllm_guard.fence.folder import Fence


@pytest.fixture
def fenced(tmp_path):
    """Runs Python's source behind a fence, in the folder `theirs`, which the deployment names."""
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "kept").write_text("production")

    def run(source, trusts_code=False, named=(), **variables):
        (scratch := tmp_path / uuid.uuid4().hex[:4]).mkdir()
        with contextlib.closing(Fence(scratch, [theirs, *named], trusts_code)) as run.fence:
            start = "import os, shutil, socket, subprocess, sys, tempfile\n"
            return subprocess.run(
                [sys.executable, "-c", start + textwrap.dedent(source)],
                env=run.fence.around(os.environ | variables),
                cwd=theirs,
                capture_output=True,
                text=True,
                timeout=60,
            )

    run.theirs = theirs
    return run


def has_mail(listener):
    return bool(select.select([listener], [], [], 0.05)[0])


@pytest.mark.parametrize(
    "write",
    [
        "open('new', 'w')",
        "open('kept', 'w')",
        "open('kept', 'r+')",
        "open('../elsewhere', 'a')",
        "os.open('kept', os.O_RDONLY | os.O_TRUNC)",
        "os.open('new', os.O_CREAT, dir_fd=os.open('.', os.O_RDONLY))",
        "os.makedirs('a/b/c/')",
        "os.truncate('kept', 0)",
        "os.unlink('kept')",
        "shutil.rmtree(os.getcwd())",
        "os.rename('kept', tempfile.gettempdir() + '/taken')",
        "os.replace(tempfile.mkstemp()[1], 'kept')",
        "os.symlink('kept', 'new')",
        "os.link('kept', tempfile.gettempdir() + '/second')",
        "os.chmod('kept', 0)",
        "os.utime('kept', (0, 0))",
        "os.mkfifo('new')",
        "socket.socket(socket.AF_UNIX).bind('new')",
        "os.symlink(os.getcwd(), p := tempfile.gettempdir() + '/l'); open(p + '/new', 'w')",
        "os.symlink(os.getcwd() + '/new', p := tempfile.gettempdir() + '/l'); open(p, 'w')",
        "open(tempfile.gettempdir() + '/../../theirs/new', 'w')",
        "subprocess.run('echo 1 > kept', shell=True, check=True)",
        "subprocess.run(['cp', sys.executable, 'new'], check=True)",
        "subprocess.run(['mktemp', '-p', '.'], check=True)",
        "subprocess.run(['sed', '-i', 's/p/q/', 'kept'], check=True)",
    ],
)
def test_no_write_reaches_a_folder_that_is_not_ours(fenced, write):
    kept = fenced.theirs / "kept"
    before = kept.stat()
    run = fenced(write)
    assert run.returncode == 1
    assert (os.listdir(fenced.theirs), kept.read_text()) == (["kept"], "production")  # noqa: PTH208
    assert (kept.stat().st_mode, kept.stat().st_ctime_ns) == (before.st_mode, before.st_ctime_ns)
    assert f"we refused a write to {fenced.theirs.parent}" in fenced.fence.refused()


def test_ordinary_work_meets_no_refusal(fenced):
    run = fenced("""
        import multiprocessing, multiprocessing.shared_memory as memory
        os.makedirs(os.getcwd(), exist_ok=True)
        assert open("kept").read() == "production"
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as nameless:
            shutil.copy("kept", folder + "/a")
            os.rename(folder + "/a", folder + "/b")
            open(f"/proc/self/fd/{nameless.fileno()}", "w").close()
        open(os.devnull, "w").close()
        open("/dev/stdout", "w").close()
        multiprocessing.Lock()
        segment = memory.SharedMemory(create=True, size=1)
        memory.SharedMemory(segment.name).unlink()
    """)
    assert (run.returncode, fenced.fence.refused()) == (0, None), run.stderr


def test_a_named_folder_is_refused_even_among_our_caches(fenced, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "cache"))
    (cache / "store").mkdir(parents=True)
    source = f"open('{cache}/ours', 'w'); open('{cache}/store/block', 'w')"
    assert fenced(source, named=[cache / "store"]).returncode == 1
    assert ((cache / "ours").exists(), (cache / "store/block").exists()) == (True, False)


def test_a_servers_shared_memory_is_spared_and_ours_is_removed(fenced):
    theirs, ours = (Path("/dev/shm", f"guard-test-{uuid.uuid4().hex}") for _ in range(2))
    theirs.write_text("production")
    try:
        run = fenced(f"""
            import _posixshmem
            open("{ours}", "w").close()
            open("{ours}", "a").close()
            _posixshmem.shm_open("/{theirs.name}", os.O_RDWR | os.O_TRUNC)
        """)
        assert (run.returncode, theirs.read_text(), ours.exists()) == (1, "production", False)
        assert f"a write to {theirs};" in fenced.fence.refused()
    finally:
        theirs.unlink()


@pytest.mark.parametrize(
    ("kind", "contact"),
    [
        (socket.SOCK_STREAM, "socket.create_connection(('127.0.0.1', PORT))"),
        (socket.SOCK_STREAM, "socket.create_connection(('localhost', PORT))"),
        (
            socket.SOCK_STREAM,
            "subprocess.check_call(['bash', '-c', ':>/dev/tcp/127.0.0.1/PORT'])",
        ),
        (socket.SOCK_DGRAM, "socket.socket(type=2).sendto(b'x', ('127.0.0.1', PORT))"),
        (socket.SOCK_DGRAM, "socket.socket(type=2).sendmsg([b'x'], [], 0, ('127.0.0.1', PORT))"),
    ],
)
def test_no_packet_reaches_a_listener_outside(fenced, monkeypatch, kind, contact):
    with socket.socket(type=kind) as listener:
        listener.bind(("127.0.0.1", 0))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        port = listener.getsockname()[1]
        contact = contact.replace("PORT", str(port))
        assert (fenced(contact).returncode, has_mail(listener)) == (1, False)
        assert f"a connection to 127.0.0.1:{port}" in fenced.fence.refused()
        monkeypatch.setenv("VLLM_GUARD_ALLOW", f"127.0.0.1:{port}")
        assert (fenced(contact).returncode, has_mail(listener)) == (0, True)


@pytest.mark.parametrize("is_abstract", [False, True])
def test_a_local_socket_outside_is_refused(fenced, monkeypatch, is_abstract):
    monkeypatch.chdir(fenced.theirs)
    name = f"\0guard-test-{uuid.uuid4().hex}" if is_abstract else "socket"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name)
        listener.listen()
        run = fenced(f"socket.socket(socket.AF_UNIX).connect({name!r})")
        assert (run.returncode, has_mail(listener)) == (1, False)
    assert name.strip("\0") in fenced.fence.refused()


def test_a_name_is_refused_before_it_is_looked_up(fenced):
    assert fenced("socket.getaddrinfo('store.localhost', 1)").returncode == 1
    assert "a connection to store.localhost;" in fenced.fence.refused()


def test_a_port_that_production_has_is_moved_and_stays_private(fenced):
    with socket.create_server(("127.0.0.1", 0)) as production:
        port = production.getsockname()[1]
        run = fenced(f"""
            early = socket.socket().connect_ex(("127.0.0.1", {port}))
            server = socket.create_server(("", {port}))
            assert early and server.getsockname() == ("127.0.0.1", {port})
            call = "import socket; socket.create_connection(('127.0.0.1', {port})).send(b'hello')"
            subprocess.run([sys.executable, "-c", call], check=True)
            assert server.accept()[0].recv(5) == b"hello"
        """)
        assert (run.returncode, has_mail(production)) == (0, False), run.stderr
    assert fenced.fence.refused() is None


def test_a_clients_gate_is_open_for_its_own_repository_alone(fenced, write):
    """This stands for `requests`, which an environment without vLLM lacks."""
    sessions = write(
        """
        import urllib.request
        class Session:
            def send(self, request): return urllib.request.urlopen(request.url).status
        """,
        "site/requests/sessions.py",
    )
    write("", "site/requests/__init__.py")

    class Answers(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with (
        http.server.HTTPServer(("127.0.0.1", 0), Answers) as repository,
        socket.create_server(("127.0.0.1", 0)) as other,
    ):
        threading.Thread(target=repository.serve_forever, daemon=True).start()
        ours, theirs = (
            f"http://127.0.0.1:{e.getsockname()[1]}/" for e in (repository.socket, other)
        )
        run = fenced(
            f"""
            import types, requests.sessions
            for url in ("{ours}cubin", "{theirs}"):
                print(requests.sessions.Session().send(types.SimpleNamespace(url=url)))
            """,
            PYTHONPATH=str(sessions.parents[1]),
            FLASHINFER_CUBINS_REPOSITORY=ours,
            no_proxy="127.0.0.1",
        )
        repository.shutdown()
        assert (run.returncode, run.stdout, has_mail(other)) == (1, "200\n", False)


@pytest.mark.parametrize("trusts_code", [False, True])
def test_code_below_a_named_path_needs_consent(fenced, trusts_code):
    (fenced.theirs / "plugin.py").write_text("print('ran')")
    run = fenced(
        """
        import importlib.util
        spec = importlib.util.spec_from_file_location("plugin", "plugin.py")
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
        """,
        trusts_code,
    )
    assert run.stdout == ("ran\n" if trusts_code else "")
    assert not (fenced.theirs / "__pycache__").exists()
    assert trusts_code == ("plugin.py; add --trust-code" not in (fenced.fence.refused() or ""))
