"""Finds the first release on which a deployment's failure appears, or goes away."""

from __future__ import annotations

import argparse
import contextlib
import signal
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from filelock import FileLock, Timeout
from packaging.version import Version

from pytest_vllm_guard.cli import arguments, rehearse
from pytest_vllm_guard.cli.parser import Parser
from pytest_vllm_guard.core import numbers, text
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import writable
from pytest_vllm_guard.deployment import fingerprints
from pytest_vllm_guard.deployment.description import ServeCommand
from pytest_vllm_guard.deployment.launchers import FORMS
from pytest_vllm_guard.engine.acts import Acts, Only
from pytest_vllm_guard.hardware.targets import choose_gpu
from pytest_vllm_guard.known_bugs import KnownBug, catalogue
from pytest_vllm_guard.report.record import RunRecord
from pytest_vllm_guard.upgrade import bisected, git_bisection, index, stacks
from pytest_vllm_guard.upgrade.bisection import Bisection
from pytest_vllm_guard.upgrade.borrowing import DEFAULT_GB, Lender
from pytest_vllm_guard.upgrade.installer import STACK_GB, Release
from pytest_vllm_guard.upgrade.steps import say

_USAGE = """%(prog)s --from A --to B [options] (FILE | -- vllm serve MODEL ...)
       %(prog)s --bug ID [--from A] [--to B] [options]
       git bisect run %(prog)s --failure RECORD [--fixed] [options] (FILE | -- vllm serve ...)"""


def _parser() -> argparse.ArgumentParser:
    parser = Parser("vllm-guard bisect", _USAGE, __doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--from", dest="old", metavar="A", help="one end, as a version or the path of a Python")
    add("--to", dest="new", metavar="B", help="the other end")
    arguments.add_deployment_options(parser)
    rehearse.add_options_of_the_acts(parser)
    add("-k", dest="keyword", metavar="TEXT", help="of several failures, seek one with this text")
    add("--bug", metavar="ID", help="bisect a known bug's test, in place of a deployment")
    add("--guess", metavar="VERSION", help="try this release first, and then the one before it")
    add(
        "--disk",
        type=numbers.above_zero,
        default=DEFAULT_GB,
        metavar="GB",
        help="the most that its releases may take (default: %(default)g)",
    )
    add("--out", type=Path, metavar="FOLDER", help="for its runs (default: vllm-guard-bisect)")
    add("--restart", action="store_true", help="take no result from an earlier run")
    add("--failure", type=Path, metavar="RECORD", help="for git: the failure, from `--json`")
    add("--fixed", action="store_true", help="for git: the old commits fail, and the new ones pass")
    return parser


def main(words: list[str]) -> int:
    ours = words[: words.index("--")] if "--" in words else words
    if any(each.partition("=")[0] == "--failure" for each in ours):
        return _for_git(words)
    options = arguments.parse_words(_parser(), words)
    if options.fixed:
        raise SetupError("--fixed goes with --failure; of releases, the ends tell the direction")
    if options.disk < STACK_GB:
        raise SetupError(f"one release needs about {STACK_GB} GB; give --disk at least that")
    bug = _bug_of(options)
    command = None if bug else _command_of(options)
    gpu = choose_gpu(
        options.guard_gpu, options.gpu or (bisected.gpu_class_of(bug) if bug else None)
    )
    old, new, given = _ends_of(options, bug)
    say(f"listing the releases between {old} and {new.version}")
    between = index.releases_between(old.package, old.version, new.version)
    if options.guess not in (None, *between, new.version):
        raise SetupError(f"--guess must be one of {', '.join([*between, new.version])}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    folder = (options.out or Path("vllm-guard-bisect")).absolute()
    with _holding(folder), contextlib.closing(Lender(options.disk)) as lender:
        runs = bisected.Runs(folder, gpu, lender, given, options.restart)
        subject = bisected.OfAKnownBug(runs, bug) if bug else _subject(options, command, runs)
        releases = [old, *(Release(old.package, each) for each in between), new]
        bisection = Bisection(releases, subject.ends(old, new), options.guess)
        for line in (*subject.heading(), *bisection.lines()):
            say(line)
        bisection.run(subject.attempt)
        # Removing the releases may take minutes, so the answer comes first.
        status, answer = bisection.answer()
        heading = [f"GPU: {gpu}", *subject.heading()]
        tried = (f"  {line}" for line in bisection.lines())
        text.show_lines([*heading, *tried, f"Records and logs: {folder}", answer])
    return status


def _bug_of(options: argparse.Namespace) -> KnownBug | None:
    if options.bug is None:
        return None
    if options.bug not in catalogue():
        raise SetupError(
            f"--bug: {options.bug!r} is no known bug; docs/known-bugs.md has their ids"
        )
    if options.served or options.file or options.config or options.model:
        raise SetupError("give either --bug or a deployment")
    return catalogue()[options.bug]


def _command_of(options: argparse.Namespace) -> ServeCommand:
    if not (command := arguments.read_command(options, is_passed_on=not options.failure)):
        raise SetupError(f"there is nothing to bisect; give --bug, or, after `--`, {FORMS}")
    return command


def _ends_of(
    options: argparse.Namespace, bug: KnownBug | None
) -> tuple[Release, Release, dict[Release, stacks.Stack]]:
    """The older one comes first. The last has the stack of each end that is a Python."""
    package = bug.package if bug else "vllm"
    named = {"--from": options.old or (bug and bug.seen_in)}
    named["--to"] = options.new or (bug and bug.fixed_in)
    ends, given = [], {}
    for option, value in named.items():
        if not value:
            raise SetupError(f"give {option}, as a version or the path of a Python")
        if isinstance(source := stacks.parse(option, value), Path):
            stack = stacks.stack_at(source, package)
            given[Release(package, source := stack.version)] = stack
        ends.append(Release(package, source))
    old, new = sorted(ends, key=lambda each: Version(each.version))
    if Version(old.version) == Version(new.version):
        raise SetupError(f"both ends are {old}; give two releases")
    return old, new, given


def _subject(
    options: argparse.Namespace, command: ServeCommand | None, runs: bisected.Runs
) -> bisected.OfADeployment:
    assert command
    settings = [f"--ranks={options.ranks}", f"--timeout={options.timeout}"]
    words = [*settings, *arguments.deployment_words(options)]
    inputs = settings, fingerprints.without_downloads(fingerprints.of_command(command))
    acts = [options.only] if options.only else get_args(Only)
    return bisected.OfADeployment(runs, words, inputs, acts, options.keyword)


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[None]:
    try:
        with FileLock(writable(folder / ".vllm-guard.lock"), timeout=0):
            yield
    except Timeout:
        raise SetupError(f"another run is writing to {folder}; wait, or choose --out") from None
    except KeyboardInterrupt:
        say("Interrupted. The same command goes on from here.")
        raise


def _for_git(words: list[str]) -> int:
    """git would take the usual status of an error for a verdict on the commit."""
    try:
        return _judge_this_commit(arguments.parse_words(_parser(), words))
    except SetupError as error:
        say(f"vllm-guard bisect: {error}")
    except SystemExit as exit_:
        if not exit_.code:
            raise
    except Exception:
        traceback.print_exc()
    return git_bisection.ABORT


def _judge_this_commit(options: argparse.Namespace) -> int:
    if options.old or options.new or options.bug:
        raise SetupError("--failure judges the installed vLLM; omit --from, --to and --bug")
    record = RunRecord.read(options.failure)
    if not (failures := bisected.chosen_among(record, options.keyword)):
        raise SetupError(
            f"{options.failure} has no such failure of a deployment; write one on a commit that "
            "fails, with: vllm-guard rehearse --json PATH ..."
        )
    gpu = choose_gpu(options.guard_gpu, options.gpu or failures[0].result.gpu)
    acts = Acts(
        _command_of(options), gpu, 0, text.say, timeout=options.timeout, ranks=options.ranks
    )
    attempt = git_bisection.attempt_here(failures[0], acts)
    text.show_lines([f"The failure: {failures[0]}", f"This commit, on the {gpu}: {attempt}"])
    return git_bisection.status_of(attempt.outcome, options.fixed)
