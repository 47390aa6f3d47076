"""Finds what the image of a Dockerfile runs."""

from __future__ import annotations

import copy
import io
import json
import posixpath
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from pathlib import Path

from dockerfile_parse import DockerfileParser
from dockerfile_parse.util import WordSplitter

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.container import Container, Unknown
from pytest_vllm_guard.deployment.formats.interpolation import interpolate
from pytest_vllm_guard.deployment.limits import OF_MANIFESTS

_HERE_DOCUMENT = re.compile(r"(?<![<\w])<<-?[\"']?([A-Za-z_]\w*)[\"']?")
_QUOTING = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^'"\\]+""", re.DOTALL)


def containers_in(text: str, name: str, folder: Path, unknown: Unknown) -> Iterator[Container]:
    yield image_of(text, name, folder, unknown, {}, "")


def image_of(
    text: str, name: str, context: Path, unknown: Unknown, given: Mapping[str, str], target: str
) -> Container:
    """`given` has the build's arguments. With no target, the image is that of the last stage."""
    text, documents = _without_here_documents(text)
    stages: dict[str, Container] = {}
    inherited = 0
    outer = stage = _Stage(Container(name), context, unknown, given)
    for each in DockerfileParser(fileobj=io.BytesIO(text.encode())).structure:
        instruction, value, line = each["instruction"], each["value"], each["startline"]
        if instruction == "FROM":
            base, *rest = [word for word in outer.words(value) if not word.startswith("--")] or [""]
            image = _copy_of(stages.get(base.lower()) or Container(name, image=base))
            inherited += sum(map(len, (image.variables, image.mounts, image.files, image.notes)))
            OF_MANIFESTS.apply(f"{name}, with what its stages inherit written out,", inherited, 0)
            stage = _Stage(image, context, unknown, {**outer.arguments, **given})
            stages[rest[-1].lower() if rest else ""] = image
        else:
            stage.follow(instruction, value, f"{name}:{line + 1}", documents.get(each["endline"]))
    return stages.get(target.lower(), stage.image) if target else stage.image


def _copy_of(image: Container) -> Container:
    return Container(**{name: copy.copy(value) for name, value in vars(image).items()})


def _without_here_documents(text: str) -> tuple[str, dict[int, str]]:
    """The parser would take their lines for instructions. The keys are the lines that open them."""
    lines, documents = text.split("\n"), {}
    for index, line in enumerate(lines):
        if line.lstrip().startswith("#") or not (opening := _HERE_DOCUMENT.search(line)):
            continue
        later = range(index + 1, len(lines))
        if (end := next((at for at in later if lines[at].strip() == opening[1]), None)) is None:
            break
        documents[index] = "\n".join(lines[index + 1 : end]) + "\n"
        lines[index + 1 : end + 1] = [""] * (end - index)
    return "\n".join(lines), documents


class _Stage:
    def __init__(
        self, image: Container, context: Path, unknown: Unknown, given: Mapping[str, str]
    ) -> None:
        self.image = image
        self.arguments: dict[str, str] = {}
        self._context, self._unknown, self._given = context, unknown, given
        self._has_own_command = False

    def follow(self, instruction: str, value: str, place: str, document: str | None) -> None:
        image = self.image
        if instruction == "ARG":
            for name, equals, default in (each.partition("=") for each in self.words(value)):
                if equals or name in self._given:
                    self.arguments[name] = self._given.get(name, default)
        elif instruction == "ENV":
            self._set(self.words(value), place)
        elif instruction == "WORKDIR":
            image.folder = posixpath.join(image.folder or "/", " ".join(self.words(value)))
        elif instruction in ("COPY", "ADD"):
            self._copy(_listed(value) or self.words(value), document)
        elif instruction in ("CMD", "ENTRYPOINT"):
            self._run(instruction, value, place)

    def words(self, text: str) -> list[str]:
        return [
            "".join(map(self._unquoted, _QUOTING.findall(word)))
            for word in WordSplitter(text).split(dequote=False)
        ]

    def _unquoted(self, part: str) -> str:
        if part[0] in "'\\":
            return part[1:-1] if part[0] == "'" else part[1:]
        if part[0] == '"':
            part = re.sub(r'\\(["\\])', r"\1", part[1:-1].replace("\\$", "$$"))
        return interpolate(part, ChainMap(self.image.variables, self.arguments).get, self._unknown)

    def _set(self, words: list[str], place: str) -> None:
        if words and "=" not in words[0]:
            words = [f"{words[0]}={' '.join(words[1:])}"]
        if not all("=" in each for each in words):
            raise SetupError(f"{place} is not NAME=value; put quotes around a value with spaces")
        self.image.variables.update(each.partition("=")[::2] for each in words)

    def _copy(self, words: list[str], document: str | None) -> None:
        paths = [each for each in words if not each.startswith("--")]
        if len(paths) < 2 or any(each.startswith("--from") or "\0" in each for each in words):
            return
        *sources, last = paths
        target = posixpath.join(self.image.folder or "/", last)
        if document is not None:
            self.image.files[posixpath.normpath(target)] = document
            return
        for source in sources:
            goes_inside = last.endswith(("/", ".")) and not (self._context / source).is_dir()
            name = posixpath.basename(source) if goes_inside else ""
            self.image.mount(source.lstrip("/"), posixpath.join(target, name), self._context)

    def _run(self, instruction: str, value: str, place: str) -> None:
        image, listed = self.image, _listed(value)
        words = ["/bin/sh", "-c", value] if listed is None else listed
        image.place = place
        if listed is None and value.startswith("["):
            image.notes.append(f"{place} is not a JSON list, so Docker gives it to a shell.")
        if listed and "-c" not in listed and any(re.match(r"(\S*=)?\$", each) for each in listed):
            image.notes.append(f"Docker puts no variables into the list at {place}.")
        if instruction == "CMD":
            image.arguments, self._has_own_command = words, True
        else:
            image.entrypoint = words
            image.arguments = image.arguments if self._has_own_command else []


def _listed(value: str) -> list[str] | None:
    try:
        words = json.loads(value) if re.match(r'\[\s*["\]]', value) else None
    except (ValueError, RecursionError):
        return None
    if words is None or not all(isinstance(each, str) and "\0" not in each for each in words):
        return None
    return list(words)
