"""Tells a file's format from its content, since a stream has no name and a name may mislead."""

from __future__ import annotations

import enum
import re
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.deployment import other_programs
from pytest_vllm_guard.deployment.launchers import FORMS

GIVE_THE_POD = "give one of its pods, with `kubectl get pod NAME -o yaml | vllm-guard check -`"

_LLM_DS_CHART = "llm-d-modelservice/llm-d-modelservice"
_PYTHON = re.compile(r"#!.*python|(from|import) [\w.]+( import | as |,|$)|\"\"\"", re.MULTILINE)
_SKYPILOT = re.compile(r"""^["']?(run|setup)["']? ?:""", re.MULTILINE)
_RAY_SERVE = re.compile(r"^(applications|model_loading_config) ?:", re.MULTILINE)
_YAML = re.compile(r"""---|%YAML|[{\[]\s*["{]|[ \t]*["']?[\w.-]+["']?:(\s|\Z)""")
_DOCKERFILE = re.compile(r"[ \t]*(FROM|ARG|from|arg)[ \t]+\S")
_SYSTEMD = re.compile(r"^[ \t]*\[Service\][ \t]*$", re.MULTILINE)
_KUBERNETES = re.compile(r"""^[ \t{,-]*["']?apiVersion["']? ?:|"apiVersion" ?:""", re.MULTILINE)
_COMPOSE = re.compile(r"""^["']?services["']? ?:|^[ \t{]*"services" ?:""", re.MULTILINE)
# vLLM's own YAML has none of these keys, and no capitals in any.
_HELM_VALUES = re.compile(
    r"^([a-z]+[A-Z]\w*|image|resources|global|env|service|ingress|vllm|decode|prefill) ?:",
    re.MULTILINE,
)
_HELM_TEMPLATE = re.compile(r"\{\{-? ?(\.Values|\.Release|include |range |if |toYaml )")


class Format(enum.Enum):
    SCRIPT = enum.auto()
    KUBERNETES = enum.auto()
    COMPOSE = enum.auto()
    SYSTEMD = enum.auto()
    DOCKERFILE = enum.auto()
    SKYPILOT = enum.auto()
    RAY_SERVE = enum.auto()
    CONFIG = enum.auto()
    """This is the YAML file of vLLM's --config."""


def format_of(text: str, name: str) -> Format:
    suffix = Path(name).suffix.lower()
    start = next(re.finditer(r"^(?![ \t]*(?:[#;].*)?$)", text, re.MULTILINE), None)
    body = text[start.start() :] if start else ""
    is_python = suffix == ".py" or _PYTHON.match(text) or _PYTHON.match(body)
    if is_python and other_programs.builds_an_engine(text):
        script = "SCRIPT" if name == "the input" else name
        raise SetupError(f"{name} {other_programs.advice_on_a_script(['python', script])}")
    if suffix == ".py":
        raise SetupError(f"{name} is Python, and builds no engine with `LLM(...)`; {FORMS}")
    if text.startswith("#!") or suffix in (".sh", ".bash", ".sbatch", ".slurm"):
        return Format.SCRIPT
    if body.lstrip().startswith("[") and _SYSTEMD.search(body):
        return Format.SYSTEMD
    if _DOCKERFILE.match(body):
        return Format.DOCKERFILE
    if not (suffix in (".yaml", ".yml") or _YAML.match(body) or _HELM_TEMPLATE.match(body)):
        return Format.SCRIPT
    if _SKYPILOT.search(body):
        return Format.SKYPILOT
    if _RAY_SERVE.search(body):
        return Format.RAY_SERVE
    if re.search(r"^modelArtifacts ?:", body, re.MULTILINE):  # it may hold other objects
        raise helm_error(
            name, "holds values for llm-d's chart, which builds the command", _LLM_DS_CHART
        )
    if _KUBERNETES.search(body):
        return Format.KUBERNETES
    if _COMPOSE.search(body):
        return Format.COMPOSE
    if _HELM_VALUES.search(body):
        raise helm_error(name, "holds the values of a Helm chart, and only the chart knows them")
    return Format.CONFIG


def refuse_template(text: str, name: str) -> None:
    """Call this when the text gave no server. A rendered chart may hold templates for others."""
    if _HELM_TEMPLATE.search(text):
        raise helm_error(name, "is a template of a Helm chart")


def helm_error(name: str, problem: str, chart: str = "CHART") -> SetupError:
    render = f"`helm template NAME {chart} -f VALUES | vllm-guard check -`"
    return SetupError(f"{name} {problem}; render it with {render}")
