"""Knows the programs that put a front end of their own on vLLM's engine, and mix in their flags."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment.description import ServeCommand

_Flags = list[tuple[str, list[str]]]
"""Each flag has its name, with dashes for underscores, and its words as they were written."""

NOT_JUDGED = "{} replaces vLLM's API server. We judge the engine, behind `vllm serve`."
HUGGING_FACE_SERVER, MODELS = "huggingfaceserver", "/mnt/models"

_OF_DYNAMO = re.compile(
    r"--(no-)?((dyn|benchmark|router|tcp-tls|nats-tls|gms|multimodal|embedding|media-output)-.*|"
    r".*-(worker|plane|samples)|connector|custom-(encoder-class|jinja-template)|"
    r"disaggregation-mode|discovery-backend|dump-config-to|(durable-)?kv-events|endpoint(-types)?|"
    r"enable-(local-indexer|multimodal|rl)|engine-request-limit|fpm-trace|frontend-decoding|"
    r"exclude-tools-when-tool-choice-none|health-check-payload|kv-state-endpoint|migration-limit|"
    r"mm-prompt-template|model-express-url|namespace|output-modalities|realtime|route-to-encoder|"
    r"store-kv|use-vllm-tokenizer)"
)
# It replaces vLLM's --model and --revision, whatever they are.
_OF_KSERVE = re.compile(
    r"--((grpc|predictor|return)-.*|access-log-format|backend|configure-logging|event-loop|"
    r"disable-(log-requests|lower-case|special-tokens)|http-port|log-config-file|protocol|revision|"
    r"enable-(docs-url|grpc|latency-logging|predictor-health-check)|max-(asyncio-workers|threads)|"
    r"model(-dir|-id|-name)?|tensor-input-names|timeout-keep-alive|workers)"
)
_RENAMED_BY_KSERVE = {"--max-length": "--max-model-len", "--model-revision": "--revision"}


def _of_dynamo(flags: _Flags) -> Iterator[str]:
    yield from (word for name, words in flags if not _OF_DYNAMO.fullmatch(name) for word in words)
    names = {name.replace("--no-", "--") for name, _ in flags}
    if not names & {"--enable-prefix-caching", "--config"}:  # vLLM would go by the model
        pools = names & {"--embedding-worker", "--classify-worker"}
        yield "--no-enable-prefix-caching" if pools else "--enable-prefix-caching"


def _of_kserve(flags: _Flags) -> Iterator[str]:
    values = {name: _value(words) for name, words in flags}
    if values.get("--backend") == "huggingface":
        raise SetupError("with --backend=huggingface, KServe uses transformers; we judge only vLLM")
    yield f"--model={values.get('--model-id') or values.get('--model-dir') or MODELS}"
    for name, words in flags:
        if name in _RENAMED_BY_KSERVE:
            yield f"{_RENAMED_BY_KSERVE[name]}={_value(words)}"
        elif not _OF_KSERVE.fullmatch(name):
            yield from words


@dataclass(frozen=True)
class FrontEnd:
    name: str
    engines_words: Callable[[_Flags], Iterator[str]]
    remark: str

    def take_out(self, command: ServeCommand) -> None:
        """Leaves the command with the arguments that give `vllm serve` the same engine."""
        command.arguments = list(self.engines_words(_flags_in(command.arguments)))
        command.front_end = self.name
        note = f"{NOT_JUDGED.format(self.name)} Its own flags were left out. {self.remark}"
        command.assumptions.append(note)


BY_MODULE = {
    "dynamo.vllm": FrontEnd(
        "Dynamo",
        _of_dynamo,
        "So were its scheduler, and any connector or KV events that it adds.",
    ),
    HUGGING_FACE_SERVER: FrontEnd(
        "KServe's Hugging Face server",
        _of_kserve,
        "It falls back to transformers for a model that vLLM does not list.",
    ),
}


def fit_to_its_gpus(command: ServeCommand) -> None:
    """KServe's server splits the model over all the GPUs that it sees, whatever its flags say."""
    if command.front_end != BY_MODULE[HUGGING_FACE_SERVER].name or not command.gpus:
        return
    flags, flag = _flags_in(command.arguments), "--tensor-parallel-size"
    kept = [word for name, words in flags if name not in (flag, "-tp") for word in words]
    if command.gpus.size > 1 or kept != command.arguments:
        command.arguments = [*kept, f"{flag}={command.gpus.size}"]
        command.assumptions.append(f"It sets {flag} to the number of its GPUs.")


def _flags_in(arguments: list[str]) -> _Flags:
    """No front end takes a positional argument, so a flag's words last until the next flag."""
    flags: _Flags = [("", [])]
    for word in arguments:
        if re.match(r"--?[A-Za-z]|\0", word):  # a word that is not known may be more flags
            flags.append((word.partition("=")[0].replace("_", "-"), []))
        flags[-1][1].append(word)
    return flags


def _value(words: list[str]) -> str:
    return words[1] if words[1:] else "".join(words).partition("=")[2]
