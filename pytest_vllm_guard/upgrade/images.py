"""Tells the version of vLLM from what a deployment installs, or from the tag of its image."""

from __future__ import annotations

import re

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.description import ServeCommand

_REFERENCE = re.compile(r"(?P<repository>[^@]*?)(:(?P<tag>[^/:@]*))?(@.*)?", re.DOTALL)
# These publish images of the same name, and number them in their own way.
_OWN_NUMBERS = re.compile(r"(^|[/._-])(lmcache|nvcr|nvidia)([/._-]|$)")
_OF_VLLM = re.compile(r"(^|[/_-])vllm-openai$")
_RELEASE = re.compile(r"v?(\d+\.\d+\.\d+(?:\.\d+)?(?:rc\d+|\.post\d+)?)(?:[-_](?!dev|rc)[\w.-]+)?")


def release_of(command: ServeCommand | None) -> tuple[str, str]:
    """Returns the version, and what tells it."""
    if command and command.release:
        return command.release, "what the deployment installs"
    image = command.image if command else ""
    return version_in(image), f"the tag of {image}"


def version_in(image: str) -> str:
    reference = _REFERENCE.fullmatch(image)
    assert reference is not None
    repository, tag = reference["repository"], reference["tag"]
    if not image:
        problem = "no image of a deployment tells it"
    elif _OWN_NUMBERS.search(repository) or not _OF_VLLM.search(repository):
        problem = f"{image} is no vllm/vllm-openai, so its tag need not be a version of vLLM"
    elif release := _RELEASE.fullmatch(tag or ""):
        return release[1]
    else:
        problem = f"{image} has no release's number as its tag"
    raise SetupError(f"give --from, the version of vLLM that you run now; {problem}")
