"""Lets a run keep the results of its record, if it would have got them in the same way."""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.code_state import (
    state_of_file,
    state_of_ours,
    state_of_sources,
    state_of_stack,
)
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.core.outputs import RECORD, is_stream
from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.isolation.pytest_internals import parse_options
from pytest_vllm_guard.plugin.deployment_selection import is_record
from pytest_vllm_guard.plugin.fixtures import DEPLOYMENT, TARGET
from pytest_vllm_guard.plugin.outputs import Outputs
from pytest_vllm_guard.report.record import RunRecord, as_json
from pytest_vllm_guard.simulator.environment import variables_outside
from pytest_vllm_guard.simulator.sources import SOURCE_VARIABLE

# These choose tests, workers or output. Any other option may change a result, whoever defines it.
_HARMLESS = """
    file_or_dir keyword markexpr deselect ignore ignore_glob maxfail lf failedfirst newfirst
    continue_on_collection_errors collectonly rootdir confcutdir inifilename basetemp cacheclear
    numprocesses maxprocesses dist distload tx plugins
    verbose verbosity quiet capture color code_highlight tbstyle reportchars showlocals showcapture
    fulltrace durations* no_header no_summary disable_warnings log_* cov* no_cov* xmlpath junit*
    guard_json guard_html guard_markdown guard_resume guard_min_checked guard_gpu guard_tier
    guard_reached
"""
_REMEDY = "choose another --guard-json path, or leave out --guard-resume"
_TESTS = "a conftest, or "

SHELL = pytest.StashKey[dict[str, str]]()
"""These are the variables as they were before any conftest imported a library that sets some."""


def deciding_options(config: pytest.Config, arguments: Sequence[str]) -> dict[str, str]:
    """Returns the options that can change a result, of those that differ from their defaults."""
    added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    defaults, given = parse_options(config, []), parse_options(config, [*added, *arguments])
    overrides = [each for each in given["override_ini"] or [] if not each.startswith("cache_dir=")]
    given["override_ini"] = overrides or defaults["override_ini"]
    if config.inipath:
        given["configuration_file"] = hashlib.sha256(config.inipath.read_bytes()).hexdigest()[:12]
    return {
        name: hide_secrets([f"--{name}={value}"])[0].partition("=")[2]
        for name, value in given.items()
        if value != defaults.get(name)
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in _HARMLESS.split())
    }


def record_to_resume(config: pytest.Config) -> RunRecord | None:
    path = Outputs.of(config.option, config.invocation_params.dir).record
    if path is None:
        raise SetupError("--guard-resume needs the record's path; add --guard-json=PATH")
    if is_stream(path):
        raise SetupError(f"--guard-resume cannot read {path} back; {_REMEDY}")
    earlier = RunRecord.read(path) if RECORD.is_of(path) else None  # any other file was refused
    if earlier and earlier.results and earlier.inputs is None:
        raise SetupError(f"--guard-resume: an earlier release of ours wrote the record; {_REMEDY}")
    return earlier


def refuse_other_options(earlier: RunRecord, config: pytest.Config) -> None:
    if (earlier.stack, earlier.tier) != (versions(), config.getoption("guard_tier")):
        raise SetupError(f"--guard-resume: the record is of another stack or tier; {_REMEDY}")
    now = deciding_options(config, config.invocation_params.args)
    was = earlier.options or {}
    for name in sorted({*was, *now}):
        before, after = (repr(each[name]) if name in each else "not given" for each in (was, now))
        if before != after:
            raise SetupError(
                f"--guard-resume: the option {name.replace('_', '-')} was {before} in the "
                f"record's run, and is {after} now; give the same, {_REMEDY}"
            )


def inputs_of(config: pytest.Config) -> dict[str, str]:
    """Fingerprints what decides the results, apart from the options and the tests' own files."""
    from pytest_vllm_guard.deployment import commands, fingerprints

    found = {"pytest-vllm-guard": state_of_ours(), "an installed package": state_of_stack()}
    shell = config.stash.get(SHELL, None)
    found |= fingerprints.of_shell(shell or variables_outside())
    if source := config.getoption("guard_source") or os.environ.get(SOURCE_VARIABLE):
        is_folder = os.path.isdir(source)  # noqa: PTH112  # it may be too long a name
        folder = Path(source, "csrc") if config.getoption("guard_source") else source
        state = state_of_sources(folder) if is_folder else state_of_file(source)
        found["vLLM's source"] = fingerprint(state)
    if served := config.getoption("guard_serve"):
        found |= fingerprints.of_command(ServeCommand(shlex.split(served), str(Path.cwd())))
    if (text := config.getoption("guard_deployment")) and not is_record(text):
        with contextlib.suppress(SetupError):  # a test that needs it will say why
            command = commands.from_text(text, config.getoption("guard_server"))
            found |= fingerprints.of_command(command)
    return found


def inputs_of_test(config: pytest.Config, file: str) -> dict[str, str]:
    """Fingerprints a file of tests, with the conftests above it."""
    files = [Path(file), *(folder / "conftest.py" for folder in Path(file).parents)]
    return {_TESTS + file: fingerprint([state_of_file(config.rootpath / each) for each in files])}


def refuse_other_inputs(earlier: RunRecord, now: dict[str, str], config: pytest.Config) -> None:
    from pytest_vllm_guard.deployment import fingerprints

    if not earlier.results:
        return
    was = earlier.inputs or {}
    for name in filter(lambda each: each.startswith(_TESTS), was):
        now = now | inputs_of_test(config, name.removeprefix(_TESTS))
    if changed := fingerprints.changes(was, now):
        raise SetupError(f"--guard-resume: {changed[0]} has changed since that run; {_REMEDY}")


def deselect_recorded(config: pytest.Config, items: list[pytest.Item]) -> None:
    earlier = record_to_resume(config)
    if earlier is None:
        return
    for item in items:
        _refuse_another_machine_or_deployment(earlier, item)
    done = {result.id for result in earlier.results}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in done])
    items[:] = [item for item in items if item.nodeid not in done]


def _refuse_another_machine_or_deployment(earlier: RunRecord, item: pytest.Item) -> None:
    """The same options can mean something else: another GPU is present, or a script was edited."""
    target, deployment = item.stash.get(TARGET, None), item.stash.get(DEPLOYMENT, None)
    if target is None:
        return
    was = earlier.gpus.get(target.gpu_class)
    if any(gpu["simulated"] != target.simulated for gpu in earlier.gpus.values()) or (
        was and (was["name"], was["count"]) != (target.name, target.count)
    ):
        raise SetupError(f"--guard-resume: the record's run was not on {target}; {_REMEDY}")
    recorded = earlier.deployments.get(deployment.gpu_class) if deployment else None
    if deployment and recorded and _essence(recorded) != _essence(deployment):
        raise SetupError(f"--guard-resume: the deployment has changed since that run; {_REMEDY}")


def _essence(deployment: Deployment) -> str:
    return as_json([deployment.command, deployment.variables, deployment.settings])
