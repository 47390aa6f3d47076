"""Finds transformers' own classes for a config, whatever vLLM has registered in their place."""

from __future__ import annotations

import copy
import functools
import inspect
import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.miniature.seeding import normal
from pytest_vllm_guard.engine.miniature.shrinking import text_of

_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")


@contextmanager
def asking_transformers(task: str) -> Iterator[None]:
    """Keeps transformers quiet. It refuses what it cannot do with errors of every class."""
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (NotChecked, OSError):
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        version = transformers.__version__
        raise NotChecked(f"transformers {version} cannot {task} ({reason}).") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def unquantised(config: Config) -> Config:
    dropped = ("quantization_config", "compression_config", "auto_map")
    return {
        key: unquantised(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in dropped
    }


def is_known(config: Config) -> bool:
    names = config.get("architectures") or [""]
    return (
        config.get("model_type") in CONFIG_MAPPING_NAMES and str(names[0]) in transformers.__all__
    )


def complete(config: Config) -> Config:
    """Returns the config with all that its class adds, and imports no model."""
    parsed = _parsed(config)
    with asking_transformers("read the model's config"):
        whole: Config = json.loads(json.dumps(parsed.to_dict(), default=str))
        text_class = type(parsed.get_text_config())
    text, parameters = text_of(whole), inspect.signature(text_class.__init__).parameters
    if "head_dim" not in parameters:
        text.pop("head_dim", None)  # The class works it out, and so may vLLM.
    for name, parameter in parameters.items():
        if name.endswith("_interval") and type(parameter.default) is int:
            text.setdefault(name, parameter.default)  # Older classes keep only the list it makes.
    return whole


def empty_model(config: Config, device: str = "cpu") -> Any:
    """Its weights are those that transformers starts training from."""
    parsed, model_class = _parsed(config), _model_class(config)
    task = asking_transformers("build the miniature")
    with task, torch.device(device), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return model_class(parsed).float()


def load(folder: Path) -> Any:
    """Returns the model in float32, with attention in plain torch."""
    config = json.loads((folder / "config.json").read_text())
    parsed, model_class = _parsed(config), _model_class(config)
    with asking_transformers("load the miniature"):
        model, report = model_class.from_pretrained(
            folder,
            config=parsed,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        if hasattr(model, "set_experts_implementation"):
            model.set_experts_implementation("eager")
    if missing := sorted(report["missing_keys"]):
        raise NotChecked(f"transformers does not find {missing[0]} in the miniature's weights.")
    for weight in model.parameters():
        weight.data = weight.data.clone()  # Weights are told apart by their storage.
    _sharpen_latent_attention(model, text_of(config))
    for module in model.modules():
        if hasattr(module, "num_patches_per_side") and hasattr(module, "position_embedding"):
            module.forward = functools.partial(_with_true_buckets, module.forward)
    return model.eval().requires_grad_(False)


def _sharpen_latent_attention(model: Any, text: Config) -> None:
    """DeepSeek V2 scales its scores for YaRN. Older transformers leaves that out."""
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if text.get("model_type") == "deepseek_v2" and rope.get("mscale_all_dim"):
        gain = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope.get("factor", 1), 1))
        for layer in layers_in(model):
            layer.self_attn.scaling = gain**2 * layer.self_attn.qk_head_dim**-0.5


class _TrueBuckets(TorchFunctionMode):  # type: ignore[misc]
    """Idefics numbers its patches by fractions. transformers 4.57 makes each a millionth too small,
    which gives a patch the position of the one before it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.bucketize:
            args = args[0] + 1e-5, *args[1:]
        return func(*args, **(kwargs or {}))


def _with_true_buckets(forward: Any, *arguments: Any, **options: Any) -> Any:
    with _TrueBuckets():
        return forward(*arguments, **options)


def logits_of(model: Any, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
    """`inputs` are what a processor adds. A model with no head returns its last states."""
    arguments = {"input_ids": tokens}
    if model.config.is_encoder_decoder:
        arguments, inputs = {"decoder_input_ids": tokens}, inputs or _some_sound(model.config)
    with asking_transformers("run the miniature"), torch.no_grad(), ExitStack() as undo:
        if not inputs:  # vLLM then embeds a placeholder as it does any other token
            settings = vars(model.config)
            named = {key: settings[key] for key in settings if _PLACEHOLDER.fullmatch(key)}
            undo.callback(settings.update, named)
            settings.update(dict.fromkeys(named, -1))
        result = model(**arguments, **inputs, **({"use_cache": False} if generates(model) else {}))
    logits: torch.Tensor = result["logits" if "logits" in result else "last_hidden_state"]
    return logits


def _some_sound(config: Any) -> dict[str, torch.Tensor]:
    shape = 1, config.num_mel_bins, 2 * config.max_source_positions
    return {"input_features": normal("sound", 0, *shape) / 2}


def generates(model: Any) -> bool:
    return isinstance(model, transformers.GenerationMixin)


def layers_in(model: Any) -> torch.nn.ModuleList:
    """The decoder's layers are the largest list of modules nearest to the embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    while name:
        name = name.rpartition(".")[0]
        beside = model.get_submodule(name).modules()
        if lists := [module for module in beside if isinstance(module, torch.nn.ModuleList)]:
            return max(lists, key=lambda layers: sum(each.numel() for each in layers.parameters()))
    raise NotChecked(f"{type(model).__name__} has no list of layers.")


def encoder_layers_in(model: Any) -> list[torch.nn.Module]:
    inside = set(layers_in(model).modules())
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return [layer for layers in lists if layers not in inside for layer in layers]


def is_norm(module: torch.nn.Module) -> bool:
    return "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None


def added_to(norm: Any) -> float:
    """Returns 1 for a norm that adds 1 to its weight, as Gemma's do, and 0 for another."""
    if "Gated" in type(norm).__name__:
        return 0.0
    blank = copy.deepcopy(norm)
    blank.weight.zero_()
    sample = torch.arange(float(norm.weight.numel())).reshape(1, 1, *norm.weight.shape)
    return float(not torch.equal(blank(sample), blank(-sample)))


def _floats(saved: Config) -> Config | float:
    """transformers saves an infinity as an object."""
    return float(saved["__float__"]) if list(saved) == ["__float__"] else saved


def _parsed(config: Config) -> Any:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING_NAMES:
        version = transformers.__version__
        raise NotChecked(f"transformers {version} has no model of the type {kind!r:.60}.")
    with asking_transformers("read the model's config"):
        config_class = getattr(transformers, CONFIG_MAPPING_NAMES[kind])
        return config_class.from_dict(
            json.loads(json.dumps(unquantised(config)), object_hook=_floats)
        )


def _model_class(config: Config) -> Any:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else "architecture"
    with asking_transformers(f"import {name}"):
        found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        version = transformers.__version__
        raise NotChecked(f"transformers {version} has no {name:.60}.")
    return found
