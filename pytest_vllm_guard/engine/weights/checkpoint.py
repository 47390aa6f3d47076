"""Arranges that vLLM loads a checkpoint's real names, shapes and types, and none of its weights.

vLLM's default loader is pointed at a hollow copy. The model's name stays as it is, and so do its
configuration, its tokenizer and the key of the compile cache.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.download_marker import downloading
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.weights import unfilled
from pytest_vllm_guard.engine.weights.headers import (
    LARGEST_VALUE,
    Folder,
    LostHeaders,
    NoHeaders,
    Source,
    copy_hollow,
)
from pytest_vllm_guard.engine.weights.hub import Hub
from pytest_vllm_guard.simulator.libraries import dummy_weights

_DEFAULT_FORMATS = ("auto", "hf", "safetensors", "mistral")
# These read the same files, but every byte of them.
_STREAMING_FORMATS = ("fastsafetensors", "instanttensor", "runai_streamer")

# The hollow copy of each model and revision. A drafter with None gets dummy weights.
_Copies = dict[tuple[str, str | None], str | None]
_copies: _Copies = {}


def prepare(config: Any, scratch: Path, journal: Journal) -> None:
    """Changes the VllmConfig, and notes where the headers came from, or why there are none."""
    speculation = config.speculative_config
    draft = getattr(speculation, "draft_model_config", None)
    draft_load = getattr(speculation, "draft_load_config", None)
    copies: _Copies = {}
    notes = journal.found.left_out

    def serve(model: Any, load: Any) -> str:
        source = _source_of(model, load)
        if _key(model) not in copies:
            folder = scratch.absolute() / f"checkpoint-{len(copies)}"
            # The hub may ask for minutes of patience, which is no hang.
            with downloading() if source.is_original else contextlib.nullcontext():
                notes.extend(copy_hollow(source, load.load_format, folder))
            copies[_key(model)] = str(folder)
        notes.extend(_read_lazily(load))
        return source.place

    try:
        places = [serve(config.model_config, config.load_config)]
    except NoHeaders as why:
        for load in filter(None, (config.load_config, draft_load)):
            dummy_weights.use_in(load)
        _note_absence("checkpoint", why, journal)
        return
    if draft is not None:
        try:
            places.append(serve(draft, draft_load or config.load_config))
        except NoHeaders as why:
            copies.setdefault(_key(draft), None)
            if draft_load:
                dummy_weights.use_in(draft_load)
            _note_absence("drafter", why, journal)
    load = config.load_config
    load.model_loader_extra_config = _redirect(load.model_loader_extra_config, copies)
    _check_after_loading()
    journal.found.checkpoint = f"the safetensors headers of {' and '.join(dict.fromkeys(places))}"


def _note_absence(subject: str, why: NoHeaders, journal: Journal) -> None:
    if isinstance(why, LostHeaders):
        remedy = "--load-format dummy rehearses without them"
        text = f"dummy weights stood in for the {subject}, because {why}; {remedy}"
        journal.add_gap(text, "headers_unread")
    else:
        journal.leave_out(
            f"The {subject}'s names, shapes and types were not checked, because {why}."
        )


def _key(model: Any) -> tuple[str, str | None]:
    return model.model, model.revision


def _source_of(model: Any, load: Any) -> Source:
    from vllm import envs

    if load.load_format not in _DEFAULT_FORMATS + _STREAMING_FORMATS:
        raise NoHeaders(f"the load format is {load.load_format}")
    try:
        seams.get("weights.files"), seams.get("weights.tensors")
    except seams.BrokenSeam as error:  # the rehearsal can go on with dummy weights
        raise LostHeaders(f"vLLM finds its weights in a way that is new to us ({error})") from None
    if Path(model.model).is_dir():
        return Folder(Path(model.model))
    if envs.VLLM_USE_MODELSCOPE:
        raise NoHeaders("the model comes from ModelScope")
    ignore = load.ignore_patterns or []
    patterns = [ignore] if isinstance(ignore, str) else ignore
    return Hub(model.model, model.revision, model.hf_token, patterns)


def _read_lazily(load: Any) -> list[str]:
    """Turns off whatever would read the holes."""
    notes = []
    if load.load_format in _STREAMING_FORMATS:
        notes.append(f"vLLM's default loader took the place of {load.load_format}.")
        load.load_format, load.model_loader_extra_config = "safetensors", {}
    if load.safetensors_load_strategy != "torchao":
        load.safetensors_load_strategy = "lazy"
    return notes


class _Carrier(dict[str, Any]):
    """The loader's options, unchanged. A worker that unpickles them is redirected too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _redirect, (dict(self), dict(_copies))


def _redirect(options: dict[str, Any], copies: _Copies) -> _Carrier:
    _copies.update(copies)
    _wrap_loader()
    return _Carrier(options)


@functools.cache
def _wrap_loader() -> None:
    seams.around("weights.files", _find_hollow_files)
    seams.around("weights.tensors", _read_no_holes)
    seams.around("weights.loading", _load_hollow_or_dummy)
    seams.around("weights.building", unfilled.building)


def _find_hollow_files(find_files: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(find_files).bind(*args, **kwargs)
    model = call.arguments["model_name_or_path"]
    folder = _copies.get((model, call.arguments["revision"]))
    gap = HarnessError(
        f"vLLM asks for weights of {model} whose headers were not read; "
        "rehearse with --load-format dummy"
    )
    if not folder or not Path(folder).is_dir():
        raise gap
    call.arguments["model_name_or_path"] = folder
    try:
        return find_files(*call.args, **call.kwargs)
    except RuntimeError:
        if call.arguments.get("allow_patterns_overrides") or call.arguments.get("subfolder"):
            raise gap from None  # The model wants files of its own, which are not safetensors.
        raise


def _read_no_holes(read: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    return ((name, _off_the_file(each)) for name, each in read(*args, **kwargs))


def _load_hollow_or_dummy(
    load: Callable[..., Any], self: Any, model: Any, model_config: Any
) -> Any:
    """Not every kind of drafter heeds draft_load_config."""
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    if _copies.get(_key(model_config), "") is not None:
        with unfilled.filling(model, is_pooling=model_config.runner_type == "pooling"):
            return load(self, model, model_config)
    return get_model_loader(LoadConfig(load_format="dummy")).load_weights(model, model_config)


def _off_the_file(tensor: Any) -> Any:
    """A hole that is read takes RAM, which tmpfs never gives back. Untouched memory takes none."""
    if type(tensor) is not torch.Tensor or tensor.nbytes <= LARGEST_VALUE:
        return tensor
    zeros = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
    return torch.frombuffer(zeros, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)


@functools.cache
def _check_after_loading() -> None:
    def starting(start: Callable[..., None], executor: Any, *args: Any, **kwargs: Any) -> None:
        start(executor, *args, **kwargs)
        unfilled.refuse(executor)

    seams.around("weights.loaded", starting)
