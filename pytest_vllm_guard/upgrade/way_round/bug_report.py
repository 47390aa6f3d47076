"""Writes a report of a deployment's failure, under the headings of vLLM's form for bugs."""

from __future__ import annotations

import os
import re
import shlex
import textwrap
from collections.abc import Iterator

from pytest_vllm_guard.report import way_round
from pytest_vllm_guard.report.failures import what_happened
from pytest_vllm_guard.report.manifests import place_in
from pytest_vllm_guard.report.printers import terminal
from pytest_vllm_guard.report.verdict import bug_name, describe_stack
from pytest_vllm_guard.upgrade.attempts import Outcome
from pytest_vllm_guard.upgrade.results_folder import BUG_REPORT_OPENING
from pytest_vllm_guard.upgrade.way_round.breakage import Breakage
from pytest_vllm_guard.upgrade.way_round.options import Option, Options
from pytest_vllm_guard.upgrade.way_round.privacy import Privacy
from pytest_vllm_guard.upgrade.way_round.search import Search

_BEFORE_FILING = (
    "Read it, and then paste its parts into https://github.com/vllm-project/vllm/issues/new/choose."
    "\nHIDDEN stands for a secret, and YOUR_... for a path, host or name. A model's name on the hub"
    " is kept. -->"
)
_LONGEST_TITLE = 160
_LONGEST_STACK = 30_000  # GitHub takes an issue of 65,536 characters
_CARETS = re.compile(r"^ *[~^]+ *\n", re.MULTILINE)
_OF_THE_MODEL = ("architecture", "dtype", "quantization", "kv_cache_dtype", "backend")


def render(search: Search, rehearsing: list[str]) -> str:
    """`rehearsing` has the options of `rehearse` that give this GPU."""
    broken = search.broken
    privacy = Privacy(broken.command, broken.given)
    title = textwrap.shorten(privacy.text(str(broken.finding)), _LONGEST_TITLE, placeholder=" ...")
    parts = [
        f"{BUG_REPORT_OPENING} {_BEFORE_FILING}",
        *_known_bug(broken),
        "### Title",
        _fenced(f"[Bug]: {title}"),
        "### Your current environment",
        *_environment(broken, privacy),
        "### \N{BUG} Describe the bug",
        *_description(search, privacy, rehearsing),
    ]
    return "\n\n".join(parts) + "\n"


def _known_bug(broken: Breakage) -> Iterator[str]:
    if bug := broken.new.known_bugs.get(name := broken.result.known_bug or ""):
        yield "This looks like a known bug, so read its report before you file another:"
        yield _fenced("\n".join([f"{bug_name(name)}: {bug.title}", bug.advice or ""]))
        yield from (f"<{each}>" for each in bug.links)


def _environment(broken: Breakage, privacy: Privacy) -> Iterator[str]:
    gpu, settings = next(iter(broken.new.gpus.values())), broken.deployment.settings
    kind = "SIMULATED" if gpu["simulated"] else "real"
    model = ", ".join(f"{name} {settings[name]}" for name in _OF_THE_MODEL if settings.get(name))
    lines = [
        describe_stack(broken.new),
        f"GPU: {gpu['name']}, {kind}",
        privacy.text(f"Model: {model or 'its configuration was not made'}"),
        *(f"Also set: {each}" for each in privacy.options(_of_the_shell(broken)).all),
        f"Found by pytest-vllm-guard {broken.new.tool_version}",
    ]
    if broken.command.front_end:
        lines.append(f"In production, the engine runs under {broken.command.front_end}")
    yield _fenced("\n".join(lines))
    if gpu["simulated"]:
        yield (
            "No GPU was used. The installed vLLM ran on a simulated one, without the model's real "
            "weights, and this failure has not been seen on hardware."
        )
    else:
        yield "It ran without the model's real weights. Add the output of `vllm collect-env` here."


def _of_the_shell(broken: Breakage) -> Options:
    """vLLM got these variables too, though the deployment does not set them."""
    own = {*broken.command.variables, *broken.command.unset_variables}
    names = sorted({*os.environ} & {*broken.deployment.known_variables} - own)
    return Options(tuple(Option(name, (f"{name}={os.environ[name]}",)) for name in names))


def _description(search: Search, privacy: Privacy, rehearsing: list[str]) -> Iterator[str]:
    broken, command = search.broken, str(privacy.options(search.smallest))
    act = broken.sought.act
    size = (
        "in a miniature of the model, with seeded weights" if act == "miniature" else "at full size"
    )
    yield f"This command fails {size}. {_how_small(search)}"
    yield _fenced(command, "sh")
    if "YOUR_" in command:
        yield "Each `YOUR_...` is a path or name of ours. A model needs only its `config.json`."
    yield "This is the error, with its stack as it was before any flag was taken away:"
    yield _fenced(privacy.text(what_happened(broken.result)))
    if stack := privacy.text(_CARETS.sub("", broken.result.detail or "")):
        half = _LONGEST_STACK // 2
        yield _fenced(f"{stack[:half]}\n[...]\n{stack[-half:]}" if stack[2 * half :] else stack)
    yield from _on_the_old_stack(broken, privacy)
    yield f"**{way_round.TITLE}**"
    place = place_in(broken.new, broken.deployment.gpu_class)
    blocks = way_round.findings_of(search.found, place)
    yield _fenced(privacy.text("\n".join(terminal.lines(blocks))))
    yield "**To repeat it**, install pytest-vllm-guard beside this vLLM, and run:"
    yield _fenced(
        f"{shlex.join(['vllm-guard', 'rehearse', *rehearsing, f'--only={act}'])} -- {command}", "sh"
    )


def _how_small(search: Search) -> str:
    gone = len(search.broken.given.names) - len(search.smallest.names)
    sentences = [f"It was seen to fail so without {gone} of our flags and variables."] * bool(gone)
    if not search.is_smallest:
        sentences.append("It may not need all that it has.")
    elif search.smallest.names:
        sentences.append(
            "Each that is left was once taken away, and this failure was then not seen."
        )
    return " ".join(sentences)


def _on_the_old_stack(broken: Breakage, privacy: Privacy) -> Iterator[str]:
    attempt = broken.sought.judge(broken.old)
    what = {
        Outcome.PASSES: "got past that point",
        Outcome.SAME: "fails in the same way",
        Outcome.OTHER: "fails in another way",
        Outcome.UNKNOWN: "could not be judged",
    }[attempt.outcome]
    yield f"With all its flags, the deployment {what} on this stack:"
    yield _fenced(f"{describe_stack(broken.old)}\n{privacy.text(attempt.why)}")


def _fenced(text: str, language: str = "text") -> str:
    """Nothing in such a block becomes markup, a mention or a link."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.strip()}\n{fence}"
