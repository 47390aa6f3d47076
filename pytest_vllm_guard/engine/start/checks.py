"""Runs in a process of its own, where vLLM judges a command line stage by stage, as at a start."""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.secrets import hide_in_text, hide_secrets, is_secret
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.input_screen import screen
from pytest_vllm_guard.engine.judgements import MISSING, Deployment, Judgement
from pytest_vllm_guard.engine.start import memory, packages
from pytest_vllm_guard.engine.start.hollow_errors import without_weights
from pytest_vllm_guard.engine.start.refusals import describe, is_unreachable
from pytest_vllm_guard.engine.start.vllm_warnings import Warnings
from pytest_vllm_guard.hardware import shared_memory
from pytest_vllm_guard.hardware.driver import cuda_memory_bytes, driver_problem
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.machine import inspect_machine
from pytest_vllm_guard.seams.signatures import recognising
from pytest_vllm_guard.simulator.environment import count_variables
from pytest_vllm_guard.simulator.ranks.cluster import ignore_this_machines_memory

if TYPE_CHECKING:
    from pytest_vllm_guard.engine.start.missing_files import Lacks

_NO_CONFIG = "give a folder that has its config.json with --model"
_BESIDE_A_LOST_CARD = "reset it, or give the container only the other cards"
_OWN_LIBRARY_PATH = (
    "The command's own libraries may have a newer driver; to check with that, export its "
    "LD_LIBRARY_PATH here, or add --trust-code for its VLLM_CUDA_COMPATIBILITY_PATH"
)
_MOST_GPUS = 4096


class _Stop(Exception):
    """Nothing more can be found out."""


class _Start:
    def __init__(self, command: ServeCommand, gpu: GpuTarget, output: Path) -> None:
        self._command, self._gpu, self._output = command, gpu, output
        self._found = Deployment(str(command), gpu.gpu_class, notes=list(command.assumptions))
        self._machine = inspect_machine()
        self._gpu_bytes = gpu.memory_mib << 20
        self._lacks: Lacks | None = None
        self._warnings = Warnings()
        self._parsed: dict[str, str] = {}
        self._as_given: dict[str, Any] = {}
        self._names_a_model = True
        self._found.judgements += [
            Judgement(MISSING + name, "not_checked", text) for name, text in command.missing.items()
        ]

    def run(self) -> None:
        self._warnings.listen()
        with contextlib.suppress(_Stop):
            self._check_driver()
            options = self._parse()
            config = None
            with contextlib.suppress(_Stop):
                self._count_gpus(options)
                config = self._configure(options)
            self._try_the_servers_inputs(options, config)
            if config is not None:
                self._build(config)
        self._save()

    def _save(self, *pending: Judgement) -> None:
        """Saves the findings so far. `pending` is reported too if this process dies now."""
        self._found.warnings = self._warnings.found
        found = msgspec.to_builtins(self._found)
        lacking = self._lacks.found.items() if self._lacks else ()
        missing = [Judgement(subject, "not_checked", text) for subject, text in lacking]
        found["judgements"] += msgspec.to_builtins([*missing, *pending])
        for each in found["judgements"]:  # the file outlasts a run that is killed
            each |= {key: hide_in_text(each[key]) for key in ("subject", "text")}
        found["notes"] = list(map(hide_in_text, found["notes"]))
        self._output.write_bytes(msgspec.json.encode(found))

    def _judge(self, subject: str, problem: str | None) -> None:
        outcome: Any = "failed" if problem else "passed"
        self._found.judgements.append(Judgement(subject, outcome, problem or ""))

    @contextlib.contextmanager
    def _stage(self, subject: str, refusals: Any = Exception) -> Iterator[None]:
        """An exception among `refusals` is vLLM's verdict. Any other is a gap of ours."""
        self._save(Judgement(subject, "not_checked", "vLLM's process ended"))
        try:
            with recognising():
                yield
        except Exception as error:
            traceback.print_exc()
            text = describe(error)
            if absent := packages.asked_for(error):
                self._found.judgements.append(
                    Judgement(subject, "not_checked", f"{absent}: {text}")
                )
            elif isinstance(error, refusals) and not isinstance(error, HarnessError | NotChecked):
                self._judge(subject, text)
            else:
                self._found.judgements.append(Judgement(subject, "not_checked", text))
            raise _Stop from error

    def _check_driver(self) -> None:
        with self._stage("torch", refusals=()):
            import torch

            if not torch.version.cuda:
                raise NotChecked("this torch is not built for CUDA; install vLLM's CUDA wheel")
        if self._gpu.simulated:
            ignore_this_machines_memory()
            self._found.notes.append("The driver and the host's memory were not checked.")
            return
        self._check_lost_cards()
        problem = driver_problem(torch.version.cuda)
        if problem and _has_its_own_libraries(self._command):
            text = f"{problem}. {_OWN_LIBRARY_PATH}"
            self._found.judgements.append(Judgement("driver", "not_checked", text))
        else:
            self._judge("driver", problem)
        if problem:
            self._found.notes.append("To check the rest without this driver, add --guard-gpu=sim.")
            raise _Stop
        self._gpu_bytes = cuda_memory_bytes() or self._gpu_bytes
        named = inspect_machine(setting=self._command.cards).gpu
        if named and named.name != self._gpu.name:
            self._gpu_bytes = named.memory_mib << 20
            self._found.notes.append(f"The memory is that of the {named.name} that it chooses.")

    def _check_lost_cards(self) -> None:
        """vLLM's own start asks NVML about every card, whichever are visible."""
        if not self._machine.lost:
            return
        self._found.notes.append(f"{self._machine.describe_lost()}; {_BESIDE_A_LOST_CARD}.")
        with self._stage("GPUs", refusals=()):
            try:
                from vllm.platforms import current_platform

                getattr(current_platform, "log_warnings", lambda: None)()
            except Exception as error:
                if not type(error).__name__.startswith("NVMLError"):  # vLLM has its own binding
                    raise
                refusal = f"vLLM does not start beside a card that NVML cannot read ({error})"
            else:
                return
        self._judge("GPUs", refusal)
        raise _Stop

    def _parse(self) -> argparse.Namespace:
        with self._stage("vLLM's import", refusals=()):
            from pytest_vllm_guard.engine.start import missing_files, vllm_serve

            parser = vllm_serve.ServeParser()
            self._found.known_variables = vllm_serve.known_variables()
            self._found.flag_defaults = parser.flag_defaults()
            self._check_variables()
        arguments, absent = missing_files.without_absent_config(self._command.local_arguments)
        with self._stage("command line"):
            try:
                options = parser.parse(arguments)
                options.model = self._command.local(options.model)
            finally:
                self._found.judgements += parser.judgements
            self._parsed, self._found.unexercised = parser.parsed, list(parser.parsed)
            self._as_given = copy.deepcopy(vars(options))
            self._names_a_model = parser.names_a_model(options)
            self._check_module(options)
            if absent:  # any setting may be in it, so only the other flags can be judged
                raise NotChecked(f"{absent}, its --config, is not on this machine; copy it there")
            self._lacks = missing_files.Lacks(options)
            self._lacks.validate(parser)
        self._judge("command line", None)
        return options

    def _check_module(self, options: argparse.Namespace) -> None:
        if not (module := self._command.module):
            return
        flags = {word.partition("=")[0] for word in self._command.arguments}
        if not importlib.util.find_spec(module):
            raise ValueError(f"this vLLM has no module {module}; run `vllm serve`")
        if options.model_tag and not flags & {"--model", "--config"}:
            raise ValueError(
                f"{module} ignores a model that has no --model in front, and serves vLLM's default "
                "one; add --model, or run `vllm serve`"
            )

    def _check_variables(self) -> None:
        from pytest_vllm_guard.engine.start.vllm_serve import variable_problem

        command, found = self._command, self._found
        for name in sorted(name for name in os.environ if name.startswith("VLLM_")):
            problem = variable_problem(name, list(found.flag_defaults))
            if name not in command.variables:
                found.notes += [f"{name}, of this shell: {problem}."] if problem else []
            elif name in found.known_variables or name not in command.own_variables:
                self._judge(name, problem)
                given = [f"{name}={command.variables[name]}"]
                is_shown = not problem and not is_secret(name) and hide_secrets(given) == given
                if is_shown and os.environ[name] == command.variables[name]:
                    found.variables[name] = command.variables[name]
            if problem:  # so that the rest can be checked
                del os.environ[name]
        for name in {*command.unknown_variables} - {*found.known_variables, *command.own_variables}:
            if name.startswith("VLLM_"):  # with no value, the name can still be judged
                self._judge(name, variable_problem(name, list(found.flag_defaults)))

    def _count_gpus(self, options: argparse.Namespace) -> None:
        from pytest_vllm_guard.engine.start.vllm_serve import gpus_wanted

        total, here = gpus_wanted(options)
        self._found.settings["gpus"] = total
        listed, given = self._command.cards, self._command.gpus
        entries = re.findall(r"[^,\s]+", listed or "")
        # Only the bounds of this machine go away on a simulated one.
        bounds = [(given.size, f"{given.source} gives it")] if given else []
        bounds += [] if listed is None else [(len(entries), "CUDA_VISIBLE_DEVICES lists")]
        if not self._gpu.simulated:
            chosen = inspect_machine(setting=listed).gpu if listed else self._gpu
            owner = f"of the cards {listed} this machine has" if listed else "this machine has"
            bounds.append((chosen.count if chosen else 0, owner))
        available, owner = min(bounds, key=lambda each: each[0], default=(total, ""))
        if lost := [index for index, _ in self._machine.lost if str(index) in entries[:here]]:
            self._judge("GPUs", f"CUDA_VISIBLE_DEVICES lists GPU {lost[0]}, which is lost")
            raise _Stop
        if self._gpu.simulated:
            os.environ.update(count_variables(min(total, _MOST_GPUS)))
        lacks = here is not None and here > available
        self._judge("GPUs", f"it needs {here}, and {owner} {available}" if lacks else None)
        if here is None and total > 1:
            self._found.notes.append("Under Ray, the GPUs of its cluster were not counted.")
        if here is not None and not self._gpu.simulated and here > bounds[-1][0]:
            self._found.notes.append("To simulate as many GPUs as it needs, add --guard-gpu=sim.")
            raise _Stop

    def _configure(self, options: argparse.Namespace) -> Any:
        from pytest_vllm_guard.engine.start import vllm_serve

        if self._command.model:
            self._found.notes.append(f"{self._command.model} stood in for {options.model}.")
            options.model = self._command.model
        with self._stage("configuration"), _finding_the_model(options.model):
            assert self._lacks
            if not (self._names_a_model or self._command.model):
                raise NotChecked(
                    f"the command names no model, so vLLM's default, {options.model}, would be "
                    f"judged in its place; add the model, or {_NO_CONFIG}"
                )
            config = self._lacks.configure()
            self._found.settings |= vllm_serve.settings_of(config) | self._lacks.settings
        self._judge("configuration", None)
        self._pass_flags(options)
        with contextlib.suppress(_Stop), self._stage("packages", refusals=()):
            self._lacks.found |= {MISSING + k: v for k, v in packages.absent_for(config).items()}
        with contextlib.suppress(_Stop), self._stage("metrics", refusals=()):
            self._found.metrics = vllm_serve.metric_names(config)
        with contextlib.suppress(_Stop), self._stage(shared_memory.SUBJECT, refusals=()):
            self._check_shared_memory(shared_memory.largest_segment(config))
        return config

    def _pass_flags(self, options: argparse.Namespace) -> None:
        """A flag passes if the engine's configuration was made with its value."""
        from pytest_vllm_guard.engine.start.vllm_serve import engines_options

        with contextlib.suppress(_Stop), self._stage("flags", refusals=()):
            used = {n for n in engines_options() if vars(options).get(n) == self._as_given.get(n)}
            self._found.unexercised = [flag for flag, n in self._parsed.items() if n not in used]
            for flag in (flag for flag, name in self._parsed.items() if name in used):
                self._judge(flag, None)

    def _try_the_servers_inputs(self, options: argparse.Namespace, config: Any) -> None:
        with self._stage("API server", refusals=()):
            from pytest_vllm_guard.engine.start import server_inputs

            trials = list(server_inputs.trials(options, config))
        for subject, trial in trials:
            with contextlib.suppress(_Stop), self._stage(subject, server_inputs.Refused):
                trial()

    def _check_shared_memory(self, segment: shared_memory.Segment | None) -> None:
        if segment is None:
            return
        subject, given = shared_memory.SUBJECT, self._command.shared_memory
        here = None if self._gpu.simulated else segment.shortage()
        has_its_own = bool(given or self._command.image)
        its = segment.shortage(given.size, given.source) if given else None if has_its_own else here
        if not segment.is_enforced and its:
            self._found.notes.append(f"It would start, and may crash under load: {its}.")
        elif segment.is_enforced and here and not its:
            text = f"this machine could not run it as its container does: {here}"
            self._found.judgements.append(Judgement(subject, "not_checked", text))
        elif not given and (has_its_own or self._gpu.simulated):
            self._found.notes.append(f"{segment}, which was not checked.")
        elif segment.is_enforced:
            self._judge(subject, its)

    def _build(self, config: Any) -> None:
        assert self._lacks
        found, stages = self._found, []
        with self._stage("model", refusals=()):
            from pytest_vllm_guard.engine.start import vllm_model
        with contextlib.suppress(_Stop):
            with (
                self._stage("model", (ValueError, NotImplementedError)),
                without_weights(self._lacks),
            ):
                found.settings["streaming_input"] = vllm_model.takes_streams(config)
                stages = vllm_model.build_stages(config)
            self._judge("model", None)
        # Even a model that was built only in part has chosen its backend.
        if not vllm_model.attention_layers(config):
            return
        with self._stage("attention", ValueError if stages else ()):
            found.layers = vllm_model.layer_kinds(config)
            found.settings |= vllm_model.cache_settings(config)
        if special := dict.fromkeys(kind.name for kind in found.layers if not kind.can_be_swept):
            found.notes.append(f"No sweep checks the kernels of: {', '.join(special)}.")
        if not stages:
            return
        with self._stage(memory.SUBJECT, refusals=()):
            shares = [
                memory.Share(
                    each.weight_bytes, functools.partial(vllm_model.kv_bytes, config, each)
                )
                for each in stages
            ]
            settings = found.settings | vllm_model.memory_settings(config)
            unknowns = vllm_model.memory_unknowns(config, stages)
            if settings["speculation"] and "ngram" not in settings["speculation"]:
                unknowns.append("the weights and cache of its drafter")
            found.memory, verdict = memory.judge_memory(self._gpu_bytes, shares, settings, unknowns)
            found.judgements.append(verdict)
        if unknowns:
            found.notes.append(
                f"The estimate leaves out {' and '.join(unknowns)}, so it cannot know the size of "
                "the KV cache. `vllm-guard rehearse` finds that with vLLM's own profiling."
            )


def _has_its_own_libraries(command: ServeCommand) -> bool:
    """We never load from a script's LD_LIBRARY_PATH, since that could run its code."""
    if "VLLM_CUDA_COMPATIBILITY_PATH" in command.variables and not command.trusts_code:
        return True
    its, ours = (
        set(variables.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        for variables in (command.variables, os.environ)
    )
    return bool(its - ours - {""})


@contextlib.contextmanager
def _finding_the_model(model: str) -> Iterator[None]:
    if model.startswith(("/", ".", "~")) and not Path(model).exists():
        raise NotChecked(f"{model} is not on this machine; {_NO_CONFIG}")
    try:
        yield
    except Exception as error:
        if not Path(model).exists() and is_unreachable(error):
            raise NotChecked(
                f"{model} is no folder here, and the hub did not give its config.json; check its "
                f"name and HF_TOKEN, or {_NO_CONFIG}"
            ) from error
        raise


def main() -> None:
    command, gpu = msgspec.json.decode(sys.stdin.read(), type=tuple[ServeCommand, GpuTarget])
    screen(command)  # an error's text is cut short here, so its secrets must go first
    _Start(command, gpu, Path(sys.argv[1])).run()
    sys.stderr.flush()
    os._exit(0)  # unloading vLLM takes seconds
