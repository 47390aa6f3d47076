"""Takes the code that a deployment names out of its options, unless there is consent to run it."""

from __future__ import annotations

import argparse
import importlib.util
import re
from typing import Any

from pytest_vllm_guard.engine.judgements import Judgement
from pytest_vllm_guard.engine.safety.option_tree import Setting, settings_in

REMEDY = "add --trust-code (--guard-trust-code in pytest) if it may run here"
NEEDS_REMOTE_CODE = f"The model needs its own code; {REMEDY}."

_HOLDS_CODE = re.compile(
    r"\w+_(cls|class|plugin|module_path)|model_class_overrides|inductor_passes|logits_processors"
    r"|middleware|pylogging_config_file|log_config_file"
)
_FILE_OF_CODE = re.compile(r"\S+\.(pyc?|so(\.\d+)*)")
_QUALIFIED_NAME = re.compile(r"([A-Za-z_]\w*)(\.\w+)*(\.[A-Z]\w*|[:.]\w+)")
# These hold a name of a class or a function among other kinds of value.
_MAY_HOLD_A_NAME = re.compile(r"(\w+_)?(backend|method|policy|model|store)")
# An I/O processor is chosen among the installed plugins, all of which vLLM loads anyway.
_ONLY_NAMES = ("model", "model_tag", "served_model_name", "hf_overrides", "io_processor_plugin")
_BESIDE_THE_ENGINE = re.compile(r"--(middleware|[\w-]+-parser-plugin|logits-processors|log.*)")
# Without the option, the options beside it take these values.
_WITHOUT: dict[str, dict[str, Any]] = {
    "reasoning_parser_plugin": {"reasoning_parser": ""},
    "tool_parser_plugin": {"tool_call_parser": None, "enable_auto_tool_choice": False},
}
_DEFAULTS = {"worker_cls": "auto", "worker_extension_cls": "", "backend": ""}
# These cannot work without their code, so the whole option goes.
_WHOLE = re.compile(r"\w+_transfer_config|speculative_config")


def withhold_code(options: argparse.Namespace) -> list[str]:
    """Changes the options, and returns the name of each setting that named code."""
    withheld = [each for each in settings_in(options) if _names_code(each)]
    for setting in withheld:
        option = setting.path[0]
        if _WHOLE.fullmatch(option):
            vars(options)[option] = None
        else:
            setting.change(_nothing_for(setting))
        vars(options).update(_WITHOUT.get(setting.key, {}))
    return list(dict.fromkeys(map(str, withheld)))


def shapes_the_engine(name: str) -> bool:
    """Whether the engine might fail only because this setting's code was left out."""
    return not _BESIDE_THE_ENGINE.fullmatch(name)


def judgement_of(name: str) -> Judgement:
    text = f"It names code, which was left out; {REMEDY}."
    return Judgement(f"code of {name}", "not_checked", text)


def _names_code(setting: Setting) -> bool:
    value = setting.value
    texts = [each for each in _texts_in(value) if each and not _is_vllms(each)]
    if setting.path[0] in _ONLY_NAMES:
        return False
    if _HOLDS_CODE.fullmatch(setting.key):
        return any(each != "auto" for each in texts)
    if isinstance(value, dict):
        return False
    may_be_a_name = bool(_MAY_HOLD_A_NAME.fullmatch(setting.key))
    return any(_FILE_OF_CODE.fullmatch(e) or (may_be_a_name and _is_importable(e)) for e in texts)


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, str)]


def _is_vllms(text: str) -> bool:
    return text.startswith("vllm.") and bool(_QUALIFIED_NAME.fullmatch(text))


def _is_importable(text: str) -> bool:
    """Finding a top-level package runs none of it."""
    name = _QUALIFIED_NAME.fullmatch(text)
    return bool(name and importlib.util.find_spec(name[1]))


def _nothing_for(setting: Setting) -> Any:
    if isinstance(setting.value, list | dict):
        return type(setting.value)()
    return _DEFAULTS.get(setting.key, "" if setting.key.endswith("_plugin") else None)
