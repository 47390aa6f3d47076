"""Has vLLM judge a command line, in the stages with which every start begins."""

from __future__ import annotations

import argparse
import contextlib
import copy
import importlib.util
import multiprocessing
import os
import re
import traceback
from collections.abc import Collection, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.secrets import hide_secrets, is_secret
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.variables import LOGGING_VARIABLE
from pytest_vllm_guard.engine.journal import Journal
from pytest_vllm_guard.engine.judgements import ENDED, MISSING, Drafting, Judgement
from pytest_vllm_guard.engine.start import memory, packages
from pytest_vllm_guard.engine.start.hollow_errors import without_weights
from pytest_vllm_guard.engine.start.refusals import describe, is_unreachable
from pytest_vllm_guard.engine.start.vllm_warnings import Warnings
from pytest_vllm_guard.hardware import shared_memory
from pytest_vllm_guard.hardware.driver import cuda_memory_bytes, driver_problem, driver_version
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.machine import inspect_machine
from pytest_vllm_guard.hardware.wheel_ptx import refused_ptx, vllms_libraries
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
_LOGGING_LEFT_OUT = "It was left out, as it names the server's logs and may name code."
_NO_TOKENIZER = "The folder has no tokenizer, so none was tried. The server will need one."
_MOST_GPUS = 4096
# A miniature has a key of its own, and each adapter has a judgement of its own.
_STOOD_IN = ("api_key", "lora_modules")


class _Stop(Exception):
    """Nothing more can be found out."""


class Checks:
    lacks: Lacks

    def __init__(
        self, command: ServeCommand, gpu: GpuTarget, journal: Journal, rehearses: bool
    ) -> None:
        """If it `rehearses`, the engine will build the model, so these stages do not."""
        self._command, self._gpu, self._journal, self._rehearses = command, gpu, journal, rehearses
        self._found = journal.deployment
        self._found.notes += command.assumptions
        self._machine = inspect_machine()
        self._gpu_bytes = gpu.memory_mib << 20
        self._warnings = Warnings()
        self._parsed: dict[str, str] = {}
        self._as_given: dict[str, Any] = {}
        self._names_a_model = True
        for name, text in command.missing.items():
            self._leave_open(MISSING + name, text)

    def run(self) -> Any:
        """Returns vLLM's configuration, or None if it made none."""
        config = None
        with self._warnings.listen(), contextlib.suppress(_Stop):
            self._journal.begin("import")
            self._check_driver()
            options = self._parse()
            of_the_server = copy.copy(options)  # the engine may have to do without a tokenizer
            with contextlib.suppress(_Stop):
                self._count_gpus(options)
                config = self._configure(options)
            self._try_the_servers_inputs(of_the_server, config)
            if config is not None:
                self._describe_the_model(config)
                if not self._rehearses:
                    self._build(config)
        self._save()
        return config

    def _save(self, *pending: Judgement) -> None:
        """`pending` is reported too if this process dies now."""
        self._found.warnings = self._warnings.found
        lacking = self.lacks.found.values() if hasattr(self, "lacks") else ()
        self._journal.provisional = [*lacking, *pending]
        self._journal.save()

    def _leave_open(self, subject: str, reason: str) -> None:
        self._found.judgements.append(Judgement(subject, "not_checked", reason))

    def _judge(self, subject: str, problem: str | None, code: str = "") -> None:
        """`code` names the problem, unless its words are vLLM's."""
        failed = problem and Judgement(subject, "failed", problem, code)
        self._found.judgements.append(failed or Judgement(subject, "passed"))

    @contextlib.contextmanager
    def _stage(self, subject: str, refusals: Any = Exception) -> Iterator[None]:
        """An exception among `refusals` is vLLM's verdict. Any other is a gap of ours."""
        self._save(Judgement(subject, "not_checked", code=ENDED))
        try:
            with recognising():
                yield
        except Exception as error:
            traceback.print_exc()
            text = describe(error)
            if absent := packages.asked_for(error):
                self._leave_open(subject, f"{absent}: {text}")
            elif isinstance(error, refusals) and not isinstance(error, HarnessError | NotChecked):
                self._judge(subject, text)
            else:
                self._leave_open(subject, text)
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
        # A process that has started the driver can fork no worker.
        with (
            self._stage("driver", refusals=()),
            ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child,
        ):
            problem = child.submit(driver_problem, torch.version.cuda).result()
            if not problem:
                self._gpu_bytes = child.submit(cuda_memory_bytes).result() or self._gpu_bytes
                version = child.submit(driver_version).result()
                if note := refused_ptx(vllms_libraries(), version, self._gpu.capability):
                    self._found.notes.append(note)
        if problem and _has_its_own_libraries(self._command):
            self._leave_open("driver", f"{problem}. {_OWN_LIBRARY_PATH}")
        else:
            self._judge("driver", problem, "unusable_driver")
        if problem:
            self._found.notes.append("To check the rest without this driver, add --guard-gpu=sim.")
            raise _Stop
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

                getattr(current_platform, "log_warnings", lambda: None)()  # only CUDA's has it
            except Exception as error:
                if not type(error).__name__.startswith("NVMLError"):  # vLLM has its own binding
                    raise
                refusal = f"vLLM does not start beside a card that NVML cannot read ({error})"
            else:
                return
        self._judge("GPUs", refusal, "lost_gpu")
        raise _Stop

    def _parse(self) -> argparse.Namespace:
        with self._stage("vLLM's import", refusals=()):
            from pytest_vllm_guard.engine.start import missing_files, vllm_serve

            parser = vllm_serve.ServeParser()
            self._found.known_variables = vllm_serve.known_variables()
            self._found.flag_defaults = parser.flag_defaults()
            self._check_variables()
            if self._gpu.simulated:
                seams.replace("start.inspection", lambda function: function())
        self._journal.begin("configuration")
        arguments, absent = missing_files.without_absent_config(self._command.local_arguments)
        with self._stage("command line"):
            try:
                options = parser.parse(arguments)
                options.model = self._command.local(options.model)
            finally:
                self._found.judgements += map(self._allowing_for_a_front_end, parser.judgements)
            self._parsed, self._found.unexercised = parser.parsed, list(parser.parsed)
            self._as_given = copy.deepcopy(vars(options))
            self._names_a_model = parser.names_a_model(options)
            self._check_module(options)
            if absent:  # any setting may be in it, so only the other flags can be judged
                raise NotChecked(f"{absent}, its --config, is not on this machine; copy it there")
            self.lacks = missing_files.Lacks(options)
            self.lacks.validate(parser)
        self._judge("command line", None)
        return options

    def _allowing_for_a_front_end(self, rejection: Judgement) -> Judgement:
        if not (name := self._command.front_end) or rejection.code != "unknown_flag":
            return rejection
        text = f"Unless it is a flag of {name} that we do not know, {rejection.text}"
        return Judgement(rejection.subject, "not_checked", text)

    def _check_module(self, options: argparse.Namespace) -> None:
        if not (module := self._command.module):
            return
        flags = {word.partition("=")[0] for word in self._command.arguments}
        if not importlib.util.find_spec(module):
            raise ValueError(f"this vLLM has no module {module}; run `vllm serve`")
        importlib.import_module(module)  # this is where it warns of its removal
        self._warnings.drop("start.model_flag")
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
            elif name == LOGGING_VARIABLE and command.variables[name] and not problem:
                self._leave_open(name, _LOGGING_LEFT_OUT)
            elif name in found.known_variables or name not in command.own_variables:
                self._judge(name, problem, self._code_of_variable(name))
                given = [f"{name}={command.variables[name]}"]
                is_shown = not problem and not is_secret(name) and hide_secrets(given) == given
                if is_shown and os.environ[name] == command.variables[name]:
                    found.variables[name] = command.variables[name]
            if problem:  # so that the rest can be checked
                del os.environ[name]
        for name in {*command.unknown_variables} - {*found.known_variables, *command.own_variables}:
            if name.startswith("VLLM_"):  # with no value, the name can still be judged
                problem = variable_problem(name, list(found.flag_defaults))
                self._judge(name, problem, self._code_of_variable(name))

    def _code_of_variable(self, name: str) -> str:
        return "bad_value" if name in self._found.known_variables else "unknown_variable"

    def _count_gpus(self, options: argparse.Namespace) -> None:
        from pytest_vllm_guard.engine.start.vllm_serve import gpus_wanted

        total, here = gpus_wanted(options)
        self._found.settings["gpus"] = self._journal.found.world_size = total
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
            self._judge(
                "GPUs", f"CUDA_VISIBLE_DEVICES lists GPU {lost[0]}, which is lost", "lost_gpu"
            )
            raise _Stop
        if self._gpu.simulated:
            os.environ.update(count_variables(min(total, _MOST_GPUS)))
        lacks = here is not None and here > available
        problem = f"it needs {here}, and {owner} {available}" if lacks else None
        self._judge("GPUs", problem, "too_few_gpus")
        if here is None and total > 1:
            self._found.notes.append("Under Ray, the GPUs of its cluster were not counted.")
        if here is not None and not self._gpu.simulated and here > bounds[-1][0]:
            self._found.notes.append("To simulate as many GPUs as it needs, add --guard-gpu=sim.")
            raise _Stop

    def _configure(self, options: argparse.Namespace) -> Any:
        from pytest_vllm_guard.engine.start import nodes, vllm_serve

        if self._command.model:
            self._found.notes.append(f"{self._command.model} stood in for {options.model}.")
            options.model = self._command.model
        with self._stage("configuration"), _finding_the_model(options.model):
            if not (self._names_a_model or self._command.model):
                raise NotChecked(
                    f"the command names no model, so vLLM's default, {options.model}, would be "
                    f"judged in its place; add the model, or {_NO_CONFIG}"
                )
            if self._rehearses:  # vLLM's configuration may not look for it, but its engine does
                self.lacks.drop_tokenizer()
            if (self._rehearses or self._gpu.simulated) and nodes.needs_absent_ray(options):
                self._leave_open(f"{MISSING}Ray", "Ray is not installed, so we went on without it.")
                # The executor that stands in has other needs, which are not the container's fault.
                self._command = replace(self._command, shared_memory=None)
                if self._gpu.simulated:
                    nodes.gather_here(options)
                else:
                    nodes.fit_to_rehearse(options, self._gpu.count, self._journal)
            config = self.lacks.configure()
            self._found.settings |= vllm_serve.settings_of(config) | self.lacks.settings
        self._judge("configuration", None)
        if self.lacks.has_an_untried_tokenizer():
            self._found.notes.append(_NO_TOKENIZER)
        self._pass_flags(options)
        with contextlib.suppress(_Stop), self._stage("packages", refusals=()):
            for name, text in packages.absent_for(config).items():
                self._leave_open(MISSING + name, text)
                self._journal.absent_packages[name] = text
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

    def pass_the_servers_flags(self, but: Collection[str]) -> None:
        """Call it once an API server has answered. A flag passes if that server had its value."""
        now, left = vars(self.lacks.options), self._found.unexercised
        for flag, name in self._parsed.items():
            has_its_value = name in _STOOD_IN or now.get(name) == self._as_given.get(name)
            if flag in left and has_its_value and name not in but:
                left.remove(flag)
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
            self._leave_open(subject, text)
        elif not given and (has_its_own or self._gpu.simulated):
            self._found.notes.append(f"{segment}, which was not checked.")
        elif segment.is_enforced:
            self._judge(subject, its, "too_little_shared_memory")

    def _describe_the_model(self, config: Any) -> None:
        with self._stage("model", refusals=()):
            from pytest_vllm_guard.engine.drivers import descriptions

            if config.model_config.runner_type == "generate":
                self._found.model_key = descriptions.keep(config, self.lacks.options)

    def _build(self, config: Any) -> None:
        found, models = self._found, None
        stages: list[memory.Share] = []
        with self._stage("model", refusals=()):
            from pytest_vllm_guard.engine.start import vllm_model
        with contextlib.suppress(_Stop):
            with (
                self._stage("model", (ValueError, NotImplementedError)),
                without_weights(self.lacks),
            ):
                found.settings["streaming_input"] = vllm_model.takes_streams(config)
                stages, models = vllm_model.build_stages(config)
            self._judge("model", None)
        # Even a model that was built only in part has chosen its backend.
        if not (layers := vllm_model.attention_layers(config)):
            return
        with self._stage("attention", ValueError if stages else ()):
            vllm_model.note_layers(found, vllm_model.layer_kinds(layers, config.model_config))
            vllm_model.choose_the_cache(config)
            found.settings |= vllm_model.cache_settings(config, layers)
        self._describe_swept_parts(config, models, layers)
        if not stages:
            return
        with self._stage(memory.SUBJECT, refusals=()):
            settings = found.settings | vllm_model.memory_settings(config)
            unknowns = vllm_model.memory_unknowns(config, stages, settings["speculation"])
            found.memory, verdict = memory.judge_memory(self._gpu_bytes, stages, settings, unknowns)
            found.judgements.append(verdict)
            if unknowns:
                found.notes.append(
                    f"The estimate leaves out {' and '.join(unknowns)}, so it cannot know the size "
                    "of the KV cache. `vllm-guard rehearse` finds that with vLLM's own profiling."
                )

    def _describe_swept_parts(self, config: Any, models: Any, layers: list[Any]) -> None:
        with contextlib.suppress(_Stop), self._stage("sweep", refusals=()):
            from pytest_vllm_guard.engine.start import swept_parts, vllm_model

            self._found.sampling = swept_parts.sampling_of(config)
            if models is None:  # the stage that failed says why
                return
            self._found.experts = swept_parts.experts_of(models, config)
            if not swept_parts.has_a_drafting_model(config):
                return
            try:
                drafter = vllm_model.build_drafter(config)
            except Exception as error:  # a runner prepares each kind of drafter in its own way
                traceback.print_exc()
                self._found.drafting = Drafting(gap=describe(error))
                return
            own = vllm_model.attention_layers(config)[len(layers) :]
            self._found.drafting = swept_parts.drafting_of(config, own, drafter)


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
