"""Takes a command line through vLLM without the files that this machine lacks, and names each.

The server's machine may well have them, so a missing one is no fault of the deployment.
"""

from __future__ import annotations

import argparse
import copy
import os
from pathlib import Path
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import MISSING, Judgement
from pytest_vllm_guard.engine.safety import consent
from pytest_vllm_guard.engine.safety.private_places import move_to_private_places
from pytest_vllm_guard.engine.start import vllm_serve
from pytest_vllm_guard.engine.start.refusals import describe, is_unreachable, says
from pytest_vllm_guard.fence.inside import trusts_code

_TOKENIZER_FILES = (
    "tokenizer.json",
    "*.model",
    "*.model.v*",
    "vocab.*",
    "tekken.json",
    "*tiktoken*",
)
_PROCESSOR_FILES = ("*processor_config.json", "tekken.json")
_TOKENIZER, _CODE = "tokenizer", "remote code"
# Each option names a file or a folder. Without it, the options beside it take these values.
_PATH_OPTIONS: dict[str, dict[str, Any]] = {
    "generation_config": {"generation_config": "auto"},
    "hf_config_path": {"hf_config_path": None},
    "reasoning_parser_plugin": {"reasoning_parser_plugin": None, "reasoning_parser": ""},
    "tool_parser_plugin": {
        "tool_parser_plugin": "",
        "tool_call_parser": None,
        "enable_auto_tool_choice": False,
    },
}


class Lacks:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.found: dict[str, Judgement] = {}
        """This has a judgement for each missing thing, by its name."""
        self._absent_code = ""
        self.settings: dict[str, Any] = {}
        """The deployment has these settings, though the configuration had to do without them."""
        for name, without in _PATH_OPTIONS.items():
            if _is_absent(path := getattr(options, name, None)):
                vars(options).update(without)
                flag = f"--{name.replace('_', '-')}"
                self._note(flag, f"{path} is not on this machine, and was left out.")
        self.reasoning_parser: str = options.reasoning_parser
        """The options lose this along with the tokenizer."""
        self.withholds_remote_code = options.trust_remote_code and not trusts_code()
        options.trust_remote_code &= trusts_code()
        withheld = [] if trusts_code() else consent.withhold_code(options)
        self.found |= {f"code {name}": consent.judgement_of(name) for name in withheld}
        self.doubts = [
            f"The code that {name} names was left out; {consent.REMEDY}"
            for name in filter(consent.shapes_the_engine, withheld)
        ]
        """Any failure may follow from one of these."""
        self.moved = move_to_private_places(options)
        """These settings were given a private place."""

    def _note(self, name: str, text: str, code: str = "") -> None:
        self.found[name] = Judgement(MISSING + name, "not_checked", text, code)

    def validate(self, parser: vllm_serve.ServeParser) -> None:
        template = self.options.chat_template
        try:
            parser.validate(self.options)
        except Exception as error:  # its class differs between releases
            if not template or f"({template})" not in str(error):
                raise
            self.options.chat_template = None
            self._note("chat template", f"{template} is not on this machine.")
            parser.validate(self.options)

    def configure(self) -> Any:
        try:
            return self._noting_remote_code(vllm_serve.configure(copy.deepcopy(self.options)))
        except Exception as error:
            self._blame_withheld_code(error)
            if self._drop_code(error) or self._drop_drafter(error):
                return self.configure()
            if not self.drop_tokenizer():
                raise
            first = error
        try:
            return self.configure()
        except Exception as error:
            if describe(error) == describe(first):  # so the tokenizer was not the cause
                del self.found[_TOKENIZER]
            raise

    def drop_tokenizer(self) -> bool:
        options = self.options
        source = options.tokenizer or options.model
        if options.skip_tokenizer_init or self._has_files(source, _TOKENIZER_FILES):
            return False
        options.tokenizer, options.skip_tokenizer_init, options.reasoning_parser = None, True, ""
        self._note(
            _TOKENIZER,
            "No tokenizer could be had, so text, stop strings, structured output and the "
            "reasoning parser were left out.",
            "no_tokenizer",
        )
        return True

    def has_an_untried_tokenizer(self) -> bool:
        """Whether a folder lacks the tokenizer, which the server will load."""
        source = self.options.tokenizer or self.options.model
        if self.options.skip_tokenizer_init or not Path(source).is_dir():
            return False
        return not self._has_files(source, _TOKENIZER_FILES)

    def has_processor(self) -> bool:
        return not self.options.skip_tokenizer_init and self._has_files(
            self.options.model, _PROCESSOR_FILES
        )

    def _blame_withheld_code(self, error: Exception) -> None:
        if self.withholds_remote_code and says(error, "start.asks_for_trust"):
            raise NotChecked(consent.NEEDS_REMOTE_CODE) from error
        if self.doubts:
            raise NotChecked(f"{self.doubts[0]}. Without it: {describe(error)}") from error

    def _noting_remote_code(self, config: Any) -> Any:
        if self.withholds_remote_code and getattr(config.model_config.hf_config, "auto_map", None):
            self._note(
                _CODE,
                "The model's own code was not run, so an installed class read the configuration; "
                f"{consent.REMEDY}.",
                "no_remote_code",
            )
        return config

    def _drop_code(self, error: Exception) -> bool:
        if self._absent_code and says(error, "start.asks_for_trust"):
            del self.found[_CODE]
            raise NotChecked(f"{self._absent_code}; copy the model's .py files there") from error
        file = seams.pattern("start.no_such_code").search(str(error))
        if not (self.options.trust_remote_code and file):
            return False
        self.options.trust_remote_code = False
        self._absent_code = f"The model's folder lacks its {file[1]}"
        text = f"{self._absent_code}, so transformers' own class read the configuration."
        self._note(_CODE, text, "no_remote_code")
        return True

    def _drop_drafter(self, error: Exception) -> bool:
        given = self.options.speculative_config or {}
        drafter = given.get("model") if isinstance(given, dict) else None
        if not isinstance(drafter, str) or os.path.exists(drafter):  # noqa: PTH110
            return False
        is_the_only_absent = os.path.exists(self.options.model)  # noqa: PTH110
        if not (is_unreachable(error) and (is_the_only_absent or drafter in str(error))):
            return False
        self.options.speculative_config = None
        self._note(
            "drafter",
            f"The config.json of {drafter} could not be had, so the rest ran with no speculation.",
            "no_drafter",
        )
        self.settings = {
            "speculation": given.get("method") or "an unknown method",
            "speculative_tokens": given.get("num_speculative_tokens") or 0,
        }
        return True

    def _has_files(self, source: str, patterns: tuple[str, ...]) -> bool:
        """From the hub, it fetches only files that a server would fetch too."""
        if not Path(source).exists():
            from huggingface_hub import snapshot_download

            try:
                source = snapshot_download(
                    source,
                    revision=self.options.tokenizer_revision or self.options.revision,
                    token=self.options.hf_token,
                    allow_patterns=list(patterns),
                )
            except Exception:  # the hub's client has many kinds, and each means the same here
                return False
        return any(any(Path(source).glob(pattern)) for pattern in patterns)


def without_absent_config(arguments: list[str]) -> tuple[list[str], str | None]:
    """Takes out a --config whose file is not here, and returns that file's name too."""
    for index, word in enumerate(arguments):
        flag, equals, value = word.partition("=")
        end = index + (1 if equals else 2)
        if flag == "--config" and end <= len(arguments):
            path = value if equals else arguments[index + 1]
            if not path.startswith("-") and not os.path.exists(path):  # noqa: PTH110
                return arguments[:index] + arguments[end:], path
    return arguments, None


def _is_absent(path: object) -> bool:
    if not isinstance(path, str) or not (path.startswith(("/", ".")) or path.endswith(".py")):
        return False
    return not os.path.exists(path)  # noqa: PTH110  # Path minds a long one
