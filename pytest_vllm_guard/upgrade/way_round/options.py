"""Takes a command apart into its flags and variables, and changes them."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from pytest_vllm_guard.core.files import read_text
from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.limits import LARGEST_FILE

_FLAG = re.compile(r"(-O|--?[A-Za-z][\w-]*)(\.[^=\s]*)?(?:=(.*))?|(-O)(.+)", re.DOTALL)
_SHORT = {
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-tp": "--tensor-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
}
_OF_A_LIST = re.compile(r"(modules|sizes|patterns|domains|processors|params|ids|name|key)$")
# The other variables never reach vLLM here, or only say where the model is.
_VARIABLE = re.compile(r"VLLM_\w+|PYTORCH_(CUDA_)?ALLOC_CONF")


@dataclass(frozen=True)
class Option:
    """A flag with its values, or a variable's assignment."""

    name: str
    """A flag has its long name, with no field and no `no-`. The model has none."""
    words: tuple[str, ...]

    @property
    def is_variable(self) -> bool:
        return self.name[:1].isalpha()

    @property
    def spelling(self) -> str:
        """This is the name as it was written, with any field."""
        return self.words[0].partition("=")[0]

    @property
    def values(self) -> list[str]:
        first, *others = self.words
        if not self.name:
            return [first, *others]
        return [first.partition("=")[2], *others] if "=" in first else others

    def __str__(self) -> str:
        words = hide_secrets(list(self.words))
        if self.is_variable:  # a shell takes no quoted word for an assignment
            return f"{self.name}={shlex.quote(words[0].partition('=')[2])}"
        return shlex.join(words)


@dataclass(frozen=True)
class Options:
    all: tuple[Option, ...]

    @classmethod
    def of(
        cls, command: ServeCommand, taken: Collection[str] = (), known: Collection[str] = ()
    ) -> Options:
        """vLLM's YAML is spelt out. Its parser has the `known` flags, and got those `taken`."""
        flags = _model_first(list(_flags_in(command.arguments)), known)
        config = next((each for each in flags if each.name == "--config"), None)
        if config and (settings := _settings_in(command, config.values)) is not None:
            model = settings.pop("model", None)
            own = [each for each in flags if each.name and each is not config]
            first = [each for each in flags if not each.name]
            if model and not first and all(each.name != "--model" for each in own):
                first = [*_flags_in(["--model", str(model)] if command.module else [str(model)])]
            read = _flags_in([w for item in settings.items() for w in _words_of(*item, taken)])
            flags = [*first, *read, *own]
        variables = (each for each in command.variables.items() if _VARIABLE.fullmatch(each[0]))
        return cls((*(Option(name, (f"{name}={value}",)) for name, value in variables), *flags))

    def in_place_of(self, command: ServeCommand) -> ServeCommand:
        variables = {k: v for k, v in command.variables.items() if not _VARIABLE.fullmatch(k)}
        variables |= {each.name: each.values[0] for each in self.all if each.is_variable}
        arguments = [word for each in self.all if not each.is_variable for word in each.words]
        # Our own shell may have a variable that was taken away.
        unset = [*command.unset_variables, *sorted(command.variables.keys() - variables.keys())]
        return replace(command, arguments=arguments, variables=variables, unset_variables=unset)

    @property
    def names(self) -> list[str]:
        """Lists the flags and variables, but for the model."""
        return list(dict.fromkeys(e.name for e in self.all if e.name not in ("", "--model")))

    def without(self, names: Collection[str]) -> Options:
        return Options(tuple(each for each in self.all if each.name not in names))

    def having(self, *words: str) -> Options:
        """Sets a variable, a flag, or a field of a flag as in `--flag.field=value`."""
        if not words[0].startswith("-"):
            new = Option(words[0].partition("=")[0], words)
            return Options((new, *self.without([new.name]).all))
        [new] = _flags_in(words)
        if "." not in new.spelling:
            return Options((*self.without([new.name]).all, new))
        _, *path = new.spelling.split(".")
        # A field beside a flag's JSON, or beside its other spelling, would replace all of that.
        given = [each for each in self.all if each.name == new.name]
        fields = _fields_of(given)
        if not fields:
            return Options((*self.without([new.name]).all, new))
        _set_field(fields, path, new.values[0])
        return self.having(new.name, json.dumps(fields))

    def is_like(self, other: Options) -> bool:
        return {*self.all} == {*other.all}

    def difference_from(self, earlier: Options) -> tuple[list[str], list[str]]:
        """Returns the names that are gone, and the options that are new or changed."""
        added = [each for each in self.all if each not in earlier.all]
        gone = (each for each in earlier.all if each.name and each.name not in self.names)
        spelt = (each.spelling.partition(".")[0] for each in gone if each.name != "--model")
        return list(dict.fromkeys(spelt)), list(map(str, added))

    def __str__(self) -> str:
        variables = (str(each) for each in self.all if each.is_variable)
        flags = (str(each) for each in self.all if not each.is_variable)
        return " ".join([*variables, "vllm serve", *flags])


def name_of(word: str) -> str:
    """Returns the name by which a flag is known, or nothing if the word is no flag."""
    if not (flag := _FLAG.fullmatch(word)):
        return ""
    name = "-O" if word.startswith("-O") else flag[1].replace("_", "-")
    return re.sub("^--no-", "--", _SHORT.get(name, name))


def name_of_any(word: str) -> str:
    """The word is a flag or the name of a variable."""
    return name_of(word) or word


def _flags_in(words: Sequence[str]) -> Iterator[Option]:
    starts = [index for index, word in enumerate(words) if not index or name_of(word)]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        yield Option(name_of(words[start]), tuple(words[start:end]))


def _model_first(flags: list[Option], known: Collection[str]) -> list[Option]:
    """A model that comes after a flag looks like one more of that flag's values."""
    if any(each.name in ("", "--model") for each in flags):
        return flags
    for index, flag in enumerate(flags):
        is_a_switch = f"--no-{flag.name[2:]}" in known
        if len(flag.values) > (0 if is_a_switch else 1) and not _OF_A_LIST.search(flag.name):
            shorter = replace(flag, words=flag.words[:-1])
            return [Option("", flag.words[-1:]), *flags[:index], shorter, *flags[index + 1 :]]
    return flags


def _settings_in(command: ServeCommand, names: list[str]) -> dict[str, Any] | None:
    if len(names) == 1 and (path := Path(command.folder, command.local(names[0]))).exists():
        with contextlib.suppress(yaml.YAMLError):  # `screen` has applied our limits to it
            if isinstance(settings := yaml.safe_load(read_text(path, LARGEST_FILE)), dict):
                return settings
    return None


def _words_of(key: str, value: object, taken: Collection[str]) -> list[str]:
    if value is False:  # some releases pass over it
        return [f"--no-{key}"] if f"--no-{key}".replace("_", "-") in taken else []
    if isinstance(value, list):
        return [f"--{key}", *map(str, value)] if value else []
    if isinstance(value, dict):
        return [f"--{key}", json.dumps(value, default=str)]
    return [f"--{key}"] if value is True else [f"--{key}", str(value)]


def _fields_of(given: list[Option]) -> dict[str, Any]:
    """Returns what vLLM makes of the uses of one flag: its fields, or else its last JSON."""
    fields: dict[str, Any] = {}
    for each in (each for each in given if "." in each.spelling and each.values):
        path, value = each.spelling.removesuffix("+").split(".")[1:], each.values[0]
        is_a_list = each.spelling.endswith("+")
        _set_field(fields, path, json.dumps(value.split(",")) if is_a_list else value)
    whole = parsed(given[-1].values[0]) if given and given[-1].values else None
    return fields or (whole if isinstance(whole, dict) else {})


def _set_field(fields: dict[str, Any], path: list[str], text: str) -> None:
    for key in path[:-1]:
        if not isinstance(fields.get(key), Mapping):
            fields[key] = {}
        fields = fields[key]
    value, earlier = parsed(text), fields.get(path[-1])
    are_lists = isinstance(earlier, list) and isinstance(value, list)
    fields[path[-1]] = earlier + value if are_lists else value


def parsed(text: str) -> Any:
    """Returns the value of JSON, and any other text as it is."""
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return text
