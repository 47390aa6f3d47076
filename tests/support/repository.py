"""A repository of kernels on loopback, and stand-ins for FlashInfer's optional packages."""

import contextlib
import http.server
import os
import posixpath
import threading
from pathlib import Path
from urllib.parse import urlsplit

from ci.maintain.suite_runs import python_of


def installed(stack, package):
    return next(Path(python_of(stack)).parents[1].glob(f"lib/*/site-packages/{package}"))


class Repository(http.server.ThreadingHTTPServer):
    """`answer(path)` returns a status, the bytes to send, or None to send the folder's file."""

    def __init__(self, folder=None, answer=lambda path: None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.answer, self.requests = folder, answer, []
        self.address = f"127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def variables(self, home):
        """Those of a connected machine, on which FlashInfer keeps its downloads under `home`."""
        return {
            "FLASHINFER_CUBINS_REPOSITORY": f"http://{self.address}/",
            "FLASHINFER_NO_DOWNLOAD": "",
            "VLLM_HAS_FLASHINFER_CUBIN": "0",
            "FLASHINFER_WORKSPACE_BASE": str(home),
            "no_proxy": "127.0.0.1",
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = posixpath.normpath(urlsplit(self.path).path)  # a proxy is sent the whole URL
        answer = self.server.answer(path)
        if answer is None:
            file = self.server.folder / path.lstrip("/")
            answer = file.read_bytes() if file.is_file() else 404
        with contextlib.suppress(ConnectionError):  # a probe reads no further than the headers
            if isinstance(answer, int):
                self.send_error(answer)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, *_):
        pass


def on_the_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.getenv("PYTHONPATH"))))}


def with_a_jit_cache(folder):
    """The variables under which a flashinfer-jit-cache has a cascade module that cannot load."""
    package = folder / "flashinfer_jit_cache"
    (package / "jit_cache/cascade").mkdir(parents=True)
    (package / "jit_cache/cascade/cascade.so").write_text("prebuilt")
    (package / "__init__.py").write_text(_JIT_CACHE)
    return on_the_path(folder)


_JIT_CACHE = """
import importlib.metadata, pathlib, types
__version__ = importlib.metadata.version("flashinfer-python") + "+cu130"
def get_jit_cache_dir(): return pathlib.Path(__file__).with_name("jit_cache")
def get_jit_cache_providers():
    return [types.SimpleNamespace(
        provider_id="sm100a", distribution="flashinfer-jit-cache-sm100a", version=__version__,
        jit_cache_dir=get_jit_cache_dir(), cuda_architectures=["sm100a"], modules=["cascade"])]
"""
