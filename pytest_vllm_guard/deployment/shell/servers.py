"""Makes a server's command line of expanded words, and says what is in doubt about it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping, Sequence

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.secrets import HIDDEN, hide_secrets, is_secret, remember_secrets
from pytest_vllm_guard.deployment import front_ends
from pytest_vllm_guard.deployment.allotments import give_devices
from pytest_vllm_guard.deployment.container import Container
from pytest_vllm_guard.deployment.description import UNKNOWN_VALUE, ServeCommand
from pytest_vllm_guard.deployment.launchers import recognise
from pytest_vllm_guard.deployment.limits import EXPANDED
from pytest_vllm_guard.deployment.shell.variables import (
    FOLDER,
    JUDGED,
    UNKNOWN,
    Variables,
    is_known,
)

# The values of these flags say where the server is, and nothing about what it runs.
_STAND_INS = {
    **dict.fromkeys(["--host", "--master-addr", "--data-parallel-address", "-dpa"], "127.0.0.1"),
    **dict.fromkeys(["--port", "--master-port", "--data-parallel-rpc-port", "-dpp"], "8000"),
    **dict.fromkeys(["--node-rank", "--data-parallel-rank", "--data-parallel-start-rank"], "0"),
    **dict.fromkeys(["--served-model-name", "--root-path", "--uds", "--download-dir"], "unknown"),
    **dict.fromkeys(["--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs"], "unknown"),
}
# The other variables of vLLM are about this machine, and keep it from reaching out.
_OF_THE_ENGINE = re.compile(
    r"VLLM_(?!GUARD_|LOGGING_|NO_USAGE_STATS|DO_NOT_TRACK|HOST_IP|HAS_FLASHINFER_CUBIN|\w+_ROOT).*"
)


def server_in(
    words: list[str], doubts: Sequence[str], variables: Variables, written: Mapping[str, str]
) -> ServeCommand:
    own = {
        name: each for name, each in variables.table.items() if each.place and name.isidentifier()
    }
    values = {name: each.words[0] for name, each in sorted(own.items()) if each.words}
    variables.spend(len(variables.table), sum(map(len, values.values())))
    remember_secrets(f"{name}={text}" for name, text in values.items() if is_known(text))
    remember_secrets(word if is_known(word) else "" for word in words)
    exported = {
        name: text for name, text in values.items() if own[name].is_exported and name != "PWD"
    }
    command = recognise(words, exported, variables.folder)
    notes = [*variables.notes, *doubts, *variables[FOLDER].doubts, *command.assumptions]
    command.arguments = _with_stand_ins(command.arguments, variables, notes)
    command.arguments = _without_unknown_secrets(command.arguments, variables)
    for name, text in list(command.variables.items()):
        if not is_known(text):
            del command.variables[name]
            command.unknown_variables.append(name)
            if name.startswith(JUDGED) and not is_secret(name):
                notes.append(UNKNOWN_VALUE.format(name))
    for name, each in own.items():
        notes += each.doubts if name.startswith(JUDGED) and not is_secret(name) else ()
    for name in (re.split("[/=]", word)[-1] for word in command.arguments):
        if name.endswith((".yaml", ".yml")) and name in written:
            notes.append(f"{written[name]} may write {name}, which was read as it is now.")
    if any("\N{REPLACEMENT CHARACTER}" in word for word in command.arguments):
        notes.append(f"{variables.place} has bytes that are not UTF-8, which were replaced.")
    command.assumptions = notes
    command.cards = command.variables.get("CUDA_VISIBLE_DEVICES")
    command.own_variables = sorted(
        variables.read & {*command.variables, *command.unknown_variables}
    )
    unexported = values.keys() - command.variables.keys() - {*command.unknown_variables}
    command.left_behind = sorted(
        name for name in unexported - variables.read if name.startswith("VLLM_")
    )
    command.unset_variables = sorted(own.keys() & os.environ.keys() - exported.keys() - {"PWD"})
    return command


def place_in(container: Container, command: ServeCommand, outer_folder: str) -> None:
    """Adds what the container means for the paths and the variables of its server."""
    command.image = UNKNOWN.sub("...", container.image)
    command.release = container.release
    command.arguments += container.added_arguments
    command.mounts, command.missing = dict(container.mounts), container.missing
    inner = command.folder
    named = {name for word in command.arguments for name in re.split(r"[/=\"]", word)}
    for path, text in container.files.items():
        if posixpath.basename(path) in named:
            command.files[path] = text
    command.shared_memory = container.shared_memory
    if container.devices:
        give_devices(command, container.devices)
        front_ends.fit_to_its_gpus(command)
    for path, model in container.downloads.items():
        _take_from_the_hub(command, path, model)
    command.folder = command.local(inner)
    is_in_the_image = (
        command.folder == inner and container.image and not container.inherits_variables
    )
    if is_in_the_image or not os.path.isdir(command.folder):  # noqa: PTH112
        command.folder = outer_folder
        for index, word in enumerate(command.arguments):
            flag, equals, value = word.rpartition("=")
            path = posixpath.normpath(posixpath.join(inner, value))
            if re.search("[./]", value) and (path in command.files or command.local(path) != path):
                command.arguments[index] = flag + equals + path
    if not container.inherits_variables:
        ours = {name for name in os.environ if _OF_THE_ENGINE.fullmatch(name)}
        command.unset_variables = sorted(ours - command.variables.keys())


def _take_from_the_hub(command: ServeCommand, path: str, model: str) -> None:
    name, _, revision = model.partition(":")
    naming = re.compile(rf"(--[\w-]+=)?{re.escape(path)}/?")
    words = [f"{m[1] or ''}{name}" if (m := naming.fullmatch(w)) else w for w in command.arguments]
    if words != command.arguments:
        command.arguments = [*words, f"--revision={revision}"] if revision else words
        command.assumptions.append(f"{model} stood in for {path}, to which it is downloaded.")


def _with_stand_ins(arguments: list[str], variables: Variables, notes: list[str]) -> list[str]:
    words, flag = [], ""
    for word in arguments:
        name, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        flag = name.replace("_", "-") or flag
        if flag in _STAND_INS and not is_known(value):
            word = name + equals + _STAND_INS[flag]
            why = variables.reason(value)
            notes.append(f"{_STAND_INS[flag]} stood in for the value of {flag}, as {why}.")
        elif flag == "--kv-events-config" and value.startswith("{") and not is_known(value):
            word = UNKNOWN.sub("0", word)  # its endpoint and its topic name the pod
            notes.append(f"0 stood in for a part of {flag}, as {variables.reason(value)}.")
        flag = flag if name and not equals else ""  # a later word may as well be more flags
        words.append(word)
    return words


def _without_unknown_secrets(arguments: list[str], variables: Variables) -> list[str]:
    """A secret need not be known. Any other argument must be."""
    shown = hide_secrets([UNKNOWN.sub("x\0", word) for word in arguments])
    for index, word in enumerate(arguments):
        # After a secret flag's first value, a word that is not known may as well be more flags.
        is_first_value = not word.startswith("\0") or re.fullmatch(r"-[^=]*", arguments[index - 1])
        if not (is_known(shown[index]) and is_first_value):
            remedy = f"set the variable here, or {EXPANDED}"
            raise SetupError(f"{variables.place}: {variables.reason(word)}; {remedy}")
    return [UNKNOWN.sub(HIDDEN, word) for word in arguments]
