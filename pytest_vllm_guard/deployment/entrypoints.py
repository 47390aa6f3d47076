"""Says what a container runs when that depends on its image, which is never pulled."""

from __future__ import annotations

import re

from pytest_vllm_guard.deployment import launchers, other_programs
from pytest_vllm_guard.deployment.container import VLLMS_IMAGE, Container, Refusal, names_vllm
from pytest_vllm_guard.deployment.front_ends import HUGGING_FACE_SERVER

# A router or a proxy has --host and --port too, but none of these.
_ENGINES_FLAG = re.compile(
    r"(-tp|--(model|dtype|enable.prefix.caching|enforce.eager|gpu.memory.utilization|"
    r"kv.cache.dtype|max.model.len|max.num.seqs|quantization|served.model.name|"
    r"(tensor|pipeline|data).parallel.size|trust.remote.code))(=.*)?",
    re.DOTALL,
)
_OF_ANOTHER_ENGINE = ("--model-path", "--model-id", "--model-repository")
_PROGRAM = re.compile(
    r"(\S*/)?((ba|da|a)?sh|env|exec|python[\d.]*|ray|sleep|tail|tini|uv|vllm)|.*\.(sh|py)"
)


def command_of(container: Container) -> list[str]:
    """Returns no words if the image decides. A guess adds a note to the container."""
    image, arguments = container.image, container.arguments
    if container.entrypoint is not None:
        return [*filter(None, container.entrypoint[:1]), *container.entrypoint[1:], *arguments]
    starts_with_a_program = bool(arguments and _PROGRAM.fullmatch(arguments[0]))
    if VLLMS_IMAGE.search(image):
        if starts_with_a_program:
            container.notes.append(
                f"The image runs `vllm serve` itself, which takes `{arguments[0]}` for the model. "
                "To run another command, replace the entrypoint."
            )
        return ["vllm", "serve", *arguments] if arguments else []
    if re.search(rf"(^|/){HUGGING_FACE_SERVER}[:@-]", image):
        return ["python", "-m", HUGGING_FACE_SERVER, *arguments]
    if starts_with_a_program or launchers.start_of_server(arguments) < len(arguments):
        return arguments
    flags = {word.partition("=")[0] for word in arguments}
    is_likely = any(map(_ENGINES_FLAG.fullmatch, arguments)) or (
        re.search(r"(^|/)vllm([:@.]|$)", image) and arguments
    )
    if not is_likely or flags.intersection(_OF_ANOTHER_ENGINE):
        return []
    container.notes.append(f"{_shown(image)} was taken to run `vllm serve`, as vLLM's image does.")
    return ["vllm", "serve", *arguments[arguments[0] == "serve" :]]


def dead_end(container: Container) -> Refusal:
    place, image = container.place, _shown(container.image)
    if VLLMS_IMAGE.search(container.image):
        return Refusal(f"{place} gives the image no arguments; give the file that adds them")
    if refusal := other_programs.refusal_of(place, [image]):
        return refusal
    text = f"what {place} runs is up to {image}; give that image's Dockerfile or start script"
    return Refusal(text, hints_at_vllm=names_vllm(image))


def _shown(image: str) -> str:
    return re.sub(r"\x00\d+\x00", "...", image)[:200] or "its image"
