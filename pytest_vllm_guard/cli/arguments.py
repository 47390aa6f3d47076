"""The options that several commands share."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from pytest_vllm_guard.core import numbers
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment import commands, texts
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.input_screen import screen
from pytest_vllm_guard.deployment.other_programs import SIMULATE
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.hardware.targets import GPU_OPTION
from pytest_vllm_guard.report.files import ReportFiles
from pytest_vllm_guard.report.measured.verdicts import Tolerances
from pytest_vllm_guard.simulator.cuda.execution import NO_PTX_VARIABLE

_FILE = (
    "a script, Kubernetes manifests, a compose file, a systemd unit, a Dockerfile, a task of "
    "SkyPilot, or the YAML of Ray Serve or vLLM; - is standard input"
)


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", type=Path, metavar="PATH", help="write the report as one page")
    parser.add_argument(
        "--markdown", type=Path, metavar="PATH", help="write a summary for a pull request"
    )


def cleared_report_files(options: argparse.Namespace, *inputs: str | Path | None) -> ReportFiles:
    """Call this once the words of the command are known to be good, and before any input is read.

    A usage error then deletes nothing, and no earlier report outlives a run that fails.
    """
    files = ReportFiles(options.html, options.markdown)
    read = [Path(each) for each in (*inputs, getattr(options, "prompts", None)) if each]
    with _leaving_no_folders(options):
        files.clear(getattr(options, "json", None), inputs=read)
    return files


@contextlib.contextmanager
def _leaving_no_folders(options: argparse.Namespace) -> Iterator[None]:
    """Trying an output makes its folders, which a command that then fails must not leave behind."""
    paths = filter(None, (options.html, options.markdown, getattr(options, "json", None)))
    absent = {each for path in paths for each in path.parents if not os.path.lexists(each)}
    try:
        yield
    finally:
        for folder in sorted(absent, key=lambda each: -len(each.parts)):
            with contextlib.suppress(OSError):
                folder.rmdir()


def add_ranks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        choices=("few", "all"),
        default="few",
        help="the miniature's ranks: two for each kind of parallelism, or all (default: few)",
    )


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--slower",
        type=numbers.above_zero,
        default=Tolerances.slower_percent,
        metavar="PERCENT",
        help="how much longer a measured server may take (default: %(default)g)",
    )
    parser.add_argument(
        "--drift",
        type=numbers.above_zero,
        default=Tolerances.drift_percent,
        metavar="PERCENT",
        help="how far a machine's speed may move between two measurements (default: %(default)g)",
    )
    parser.add_argument(
        "--floor",
        type=numbers.above_zero,
        default=Tolerances.floor,
        metavar="NATS",
        help="ignore smaller differences between measured answers (default: %(default)g)",
    )


def limits_of(options: argparse.Namespace) -> Tolerances:
    return Tolerances(options.floor, options.slower, options.drift)


def add_gpu_class(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        choices=PROFILES,
        type=lambda name: name.lower().replace("-", "_"),
        metavar="CLASS",
        help=f"one of {', '.join(PROFILES)} (default: the GPU that is present, else b200)",
    )


def add_deployment_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help=_FILE)
    add("--server", metavar="NUMBER|NAME", help="take only this one of several servers")
    parser.set_defaults(role=None)  # roles.py sets it
    add_gpu_class(parser)
    add("--guard-gpu", **GPU_OPTION)
    add("--config", metavar="YAML", help="read vLLM's own YAML in place of a command line")
    add(
        "--model",
        type=Path,
        metavar="FOLDER",
        help="a folder with config.json, to stand in for the model",
    )
    add(
        "--trust-code",
        action="store_true",
        help="run the code that the deployment names, such as its plugins and the model's own",
    )
    add("--guard-emulate", choices=["0"], help="execute no PTX")


def parse_with_command(
    parser: argparse.ArgumentParser, arguments: list[str]
) -> tuple[argparse.Namespace, ReportFiles, ServeCommand | None]:
    options = parse_words(parser, arguments)
    return options, *files_and_command(options)


def files_and_command(options: argparse.Namespace) -> tuple[ReportFiles, ServeCommand | None]:
    """With no deployment, the caller has a usage error, so the outputs are only checked."""
    if not (options.served or options.file or options.config or options.model):
        files = ReportFiles(options.html, options.markdown)
        with _leaving_no_folders(options):
            files.check(options.json)
        return files, None
    files = cleared_report_files(options, options.file, options.config, *options.served[-1:])
    return files, read_command(options)


def parse_words(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parses our options, and takes everything after `--` for the server's command line."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, extra = parser.parse_known_args(arguments[:split])
    words = options.served = arguments[split + 1 :]
    if extra:
        raise SetupError(
            f"{extra[0]!r} is no option of ours; put `--` before the server's command line"
        )
    if sum(map(bool, (words, options.file, options.config))) > 1:
        raise SetupError("give one of a file, --config and a command line after `--`")
    return options


def read_command(options: argparse.Namespace, is_passed_on: bool = False) -> ServeCommand | None:
    """If the deployment `is_passed_on`, later processes can read it too, even from a stream."""
    words = options.served
    if options.guard_emulate:
        os.environ[NO_PTX_VARIABLE] = "1"
    if is_passed_on and len(source := words or [options.file or options.config or ""]) == 1:
        texts.share_stream(source[0])
    command: ServeCommand
    if options.role:
        command = options.role.command()
    elif options.config:
        read = commands.from_file if texts.is_stream(options.config) else commands.from_yaml
        command = read(Path(options.config))
    elif words or options.file:
        with _naming_the_gpu(options.gpu):
            command = commands.from_words(words or [options.file], options.server)
    elif options.model:
        command = ServeCommand([str(options.model)], str(Path.cwd()))
    else:
        return None
    if options.model:
        if not (options.model / "config.json").is_file():
            raise SetupError(
                f"--model: {options.model} has no config.json; give the folder that has it"
            )
        command.model = str(options.model.absolute())
    command.trusts_code = options.trust_code
    screen(command)
    return command


@contextlib.contextmanager
def _naming_the_gpu(gpu_class: str | None) -> Iterator[None]:
    """A reader may offer a command, and does not know which GPU was asked for."""
    try:
        yield
    except SetupError as error:
        if gpu_class:
            error.args = (str(error).replace(SIMULATE, f"{SIMULATE} --gpu {gpu_class}"),)
        raise


def deployment_words(options: argparse.Namespace) -> list[str]:
    """Returns the arguments that gave the deployment, to pass to `check` on another stack."""
    named = [
        f"--{name}={value}"
        for name in ("config", "model", "server", "guard-emulate")
        if (value := getattr(options, name.replace("-", "_")))
    ]
    named += ["--trust-code"] if options.trust_code else []
    served = [options.file] if options.file else options.served
    return [*named, *(["--", *served] if served else [])]
