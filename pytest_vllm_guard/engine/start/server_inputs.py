"""Tries what vLLM's API server loads at its start, since neither `check` nor a rehearsal starts it.

What is here and is refused fails. What is not here, or was not tried, is not checked.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import os
import ssl
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.start import vllm_serve

Trial = tuple[str, Callable[[], None]]
"""This is a subject, and a function that raises Refused or NotChecked."""


class Refused(Exception):
    """The server would refuse this, wherever it ran."""


def trials(options: argparse.Namespace, config: Any) -> Iterator[Trial]:
    """The options must name no code that lacks consent. `config` is None if vLLM gave none."""
    if options.headless:
        return
    for name in dict.fromkeys(options.middleware or ()):
        yield f"--middleware {name}", partial(_try_middleware, name)
    if options.chat_template:
        yield "--chat-template", partial(_try_template, options.chat_template)
    if options.ssl_keyfile or options.ssl_certfile:
        yield "--ssl-certfile", partial(_try_tls, options)
    for kind, (option, _) in vllm_serve.PARSER_PLUGINS.items():
        if getattr(options, option, None):
            yield f"--{option.replace('_', '-')}", partial(_try_plugin, options, kind)
    if options.tool_server:
        yield "--tool-server", _leave_tool_server
    adapters = {each.name: each.path for each in options.lora_modules or ()}
    for name, path in adapters.items():
        yield f"--lora-modules {name}", partial(_try_adapter, path, options, config)
    for name, path in ((options.enable_lora and options.default_mm_loras) or {}).items():
        yield f"--default-mm-loras {name}", partial(_try_adapter, path, options, config)


def _try_middleware(name: str) -> None:
    module, _, attribute = name.rpartition(".")
    if not module:
        raise Refused("it is not of the form MODULE.NAME")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError) as error:
        raise _failed_import(error) from error
    if not (inspect.isclass(found) or inspect.iscoroutinefunction(found)):
        raise Refused("it is neither a class nor an async function")


def _failed_import(error: Exception) -> Exception:
    """The server's machine may have other packages, but it has this vLLM."""
    if isinstance(error, ModuleNotFoundError) and not f"{error.name}.".startswith("vllm."):
        return NotChecked(f"{error.name} cannot be imported here; add it to PYTHONPATH")
    return Refused(f"it cannot be imported: {error}")


def _try_template(given: str) -> None:
    from jinja2 import TemplateSyntaxError

    load, build = seams.get("start.load_template"), seams.get("start.compile_template")
    try:
        build(load(given))
    except UnicodeDecodeError as error:
        raise Refused(f"vLLM cannot read it ({error}); save it as UTF-8") from error
    except TemplateSyntaxError as error:
        problem = f"{error.message} (line {error.lineno})"
        raise Refused(f"it does not compile, so chat requests fail: {problem}") from error


def _try_tls(options: argparse.Namespace) -> None:
    from uvicorn import Config  # type: ignore[import-not-found]

    if not options.ssl_certfile:
        raise Refused("the server needs it beside --ssl-keyfile")
    files = {
        name: getattr(options, name) for name in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
    }
    if absent := [each for each in files.values() if each and not os.access(each, os.R_OK)]:
        raise NotChecked(f"this machine cannot read {' or '.join(absent)}, so TLS was not tried")
    try:
        Config(
            lambda *_: None,
            log_config=None,
            ssl_keyfile_password="none",  # vLLM gives none, and OpenSSL would ask the terminal
            ssl_cert_reqs=options.ssl_cert_reqs,
            **files,
            **({"ssl_ciphers": options.ssl_ciphers} if options.ssl_ciphers else {}),
        ).load()
    except (ssl.SSLError, IsADirectoryError, ValueError) as error:
        raise Refused(
            f"the server cannot set up TLS with its files and options: {error}"
        ) from error


def _try_plugin(options: argparse.Namespace, kind: str) -> None:
    """vLLM only logs a plugin's error. Its start fails if the parser is then unknown."""
    path = getattr(options, vllm_serve.PARSER_PLUGINS[kind][0])
    if not Path(path).is_file():
        raise NotChecked(f"{path} is no file on this machine")
    failure = None
    load = seams.get("start.import_plugin")
    try:
        load(Path(path).stem, path)
    except Exception as error:  # it is the deployment's own code
        failure = _failed_import(error)
    try:
        vllm_serve.require_parser(kind, options)
    except ValueError as error:
        raise (failure or Refused(str(error))) from error


def _leave_tool_server() -> None:
    raise NotChecked("the server connects to its tools at its start, which was not tried")


def _try_adapter(path: str, options: argparse.Namespace, config: Any) -> None:
    if not options.enable_lora:
        raise Refused("the server loads no adapter without --enable-lora, and does not start")
    if not (folder := Path(path).expanduser()).joinpath("adapter_config.json").is_file():
        raise NotChecked(f"{path} is not on this machine, or has no adapter_config.json here")
    if config is not None:
        helper = seams.get("start.adapter")
        try:
            adapter = helper.from_local_dir(str(folder), config.model_config.max_model_len)
            adapter.validate_legal(config.lora_config)
        except ValueError as error:
            raise Refused(f"vLLM refuses {path}: {error}") from error
    raise NotChecked(f"the weights of {path} were not loaded, which only the API server does")
