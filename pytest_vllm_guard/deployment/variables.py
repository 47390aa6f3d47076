"""Decides what becomes of each variable that a deployment sets."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_vllm_guard.core.cache import cache_root
from pytest_vllm_guard.core.secrets import is_secret
from pytest_vllm_guard.deployment import hub_cache
from pytest_vllm_guard.deployment.description import UNKNOWN_VALUE, ServeCommand

OTHER_HUB_VARIABLE = "GUARD_OTHER_HUB"
"""This is set if the deployment's tokens are meant for a hub that we do not ask."""
LOGGING_VARIABLE = "VLLM_LOGGING_CONFIG_PATH"
"""The file that this names is never applied, since its logs belong to the server."""

_ALLOCATOR = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# A script's other variables, such as LD_PRELOAD and PYTHONPATH, could run its code.
_PASSED_ON = ("VLLM_", "HF_", "HUGGING", "TRANSFORMERS_")
_CODE = re.compile(r"VLLM_\w*(_SO|_INCLUDE|_COMPATIBILITY|_FRONTEND|_LIB(RARY)?)_PATH")
_HUB = re.compile(r"(HF|HUGGING|TRANSFORMERS)\w*(ENDPOINT|STAGING)")
_HUB_TOKEN = re.compile(r"(HF|HUGGING)\w*_TOKEN(_PATH)?")
_HUB_CACHES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE")
_HUB_HOME_IN_AN_IMAGE = "/root/.cache/huggingface"
_DEFAULT_HUB = "https://huggingface.co"
# vLLM only reads the adapters in its resolver's folder.
_CACHE = re.compile(r"(?!VLLM_LORA_RESOLVER)\w+_(CACHE(_ROOT|_DIR|_PATH)?|CONFIG_ROOT)")
_SWITCH = re.compile(r"\d*|true|false", re.IGNORECASE)  # as in VLLM_DISABLE_COMPILE_CACHE
_OUTPUT = re.compile(r"\w+_(DUMP\w*|PROFILER|RPC_BASE)_(PATH|DIR)")
_HOST = re.compile(r"VLLM_\w+_(HOST|IP)")
_KEY_OF_OURS = "vllm-guard"


@dataclass
class Variables:
    """The deployment's variables, as they may reach vLLM on this machine."""

    given: dict[str, str] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)
    """Each of these must name a temporary folder."""
    notes: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    """These name code, and there is no consent to run it."""
    hub_cache: Path | None = None
    """This is where the deployment keeps what it has from the hub."""

    @classmethod
    def of(cls, command: ServeCommand) -> Variables:
        found, private = cls(hub_cache=_hub_cache_of(command)), []
        for name, text in command.variables.items():
            if not name.startswith(_PASSED_ON) or name in ("HF_HOME", *_HUB_CACHES):
                continue
            value = command.local(text)
            if _names_code(name, value) and not command.trusts_code:
                found.withheld.append(name)
            elif _CACHE.fullmatch(name) and not _SWITCH.fullmatch(value):
                found.given[name] = str(cache_root() / "private" / name.lower())
                private.append(name)
            elif _OUTPUT.fullmatch(name) and value:
                found.outputs.append(name)
                private.append(name)
            elif _HOST.fullmatch(name):
                found.given[name] = "127.0.0.1"
            elif name == LOGGING_VARIABLE:
                found.given[name] = ""
            elif not _HUB.fullmatch(name):
                found.given[name] = value
        found.given |= {k: v for k, v in command.variables.items() if k in _ALLOCATOR}
        if private:
            found.notes.append(f"Given a private folder here: {', '.join(private)}.")
        found._choose_the_token(command)
        found.notes += _notes_on_the_rest(command)
        return found

    def over(self, outside: Mapping[str, str], command: ServeCommand) -> dict[str, str]:
        """Lays them over the variables of our own shell."""
        unset = {name for name in command.unset_variables if name.startswith(_PASSED_ON)}
        unset -= {name for name in unset if _HUB.fullmatch(name)}  # our token is for our hub
        if _ALLOCATOR & self.given.keys():  # the two names are one setting
            unset.update(_ALLOCATOR)
        variables = {name: value for name, value in outside.items() if name not in unset}
        variables |= self.given
        if self.hub_cache:
            variables["HF_HUB_CACHE"] = str(hub_cache.view_of(self.hub_cache))
            variables["HF_MODULES_CACHE"] = str(cache_root() / "private" / "hf_modules_cache")
        # vLLM saves its variables beside what it compiles, and no request here needs the real key.
        keys = (name for name in variables if name.startswith("VLLM_") and is_secret(name))
        return variables | {name: _KEY_OF_OURS for name in keys if name.endswith("_KEY")}

    def _choose_the_token(self, command: ServeCommand) -> None:
        ours, theirs = (each.get("HF_ENDPOINT") for each in (os.environ, command.variables))
        if theirs and theirs.rstrip("/") != (ours or _DEFAULT_HUB).rstrip("/"):
            self.given = {k: v for k, v in self.given.items() if not _HUB_TOKEN.fullmatch(k)}
            self.given[OTHER_HUB_VARIABLE] = "1"
            self.notes.append(
                "The deployment's HF_ENDPOINT was not contacted, and its token was not used. This "
                "shell's hub was asked instead; to ask the other, export HF_ENDPOINT here."
            )
        elif self.hub_cache and os.path.isfile(saved := self.hub_cache.parent / "token"):  # noqa: PTH113
            self.given.setdefault("HF_TOKEN_PATH", str(saved))


def _names_code(name: str, value: str) -> bool:
    if name == "VLLM_LOGGING_STREAM":  # logging imports whatever this names
        return not value.startswith("ext://sys.")
    return bool(_CODE.fullmatch(name)) and value not in ("", "auto")


def _hub_cache_of(command: ServeCommand) -> Path | None:
    variables = command.variables
    home = variables.get("HF_HOME") or (_HUB_HOME_IN_AN_IMAGE if command.image else None)
    named = next(filter(None, map(variables.get, _HUB_CACHES)), home and f"{home}/hub")
    if not named:
        return None
    is_mounted = any(f"{named}/".startswith(f"{each}/") for each in command.mounts)
    here = command.local(named)
    if command.image and not (is_mounted and os.path.exists(here)):  # noqa: PTH110
        return None
    return Path(command.folder, here)


def _notes_on_the_rest(command: ServeCommand) -> list[str]:
    """Names each other variable that the deployment sets and vLLM does not get here."""
    named = " ".join(command.assumptions)
    kept_back = {name for name in command.variables if not name.startswith(_PASSED_ON)}
    groups = {
        "Set, but not passed to the server, which therefore lacks them": command.left_behind,
        "Left out, as their values are not known": [
            name for name in command.unknown_variables if UNKNOWN_VALUE.format(name) not in named
        ],
        "Not applied here, as they may name the server's files or run its code": sorted(
            kept_back - {*command.own_variables, *_ALLOCATOR, "CUDA_VISIBLE_DEVICES"}
        ),
    }
    return [f"{fate}: {', '.join(names)}." for fate, names in groups.items() if names]
