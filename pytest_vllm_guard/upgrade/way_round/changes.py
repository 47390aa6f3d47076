"""Proposes small changes to a command that suit its failure, the smallest first."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_vllm_guard.core.secrets import is_secret
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.manifest import COMPARISON, INNER_STAGES, Feature, Rehearsal
from pytest_vllm_guard.engine.start import successors
from pytest_vllm_guard.seams.kernel_roles import Part, role_of
from pytest_vllm_guard.upgrade.way_round.breakage import Breakage
from pytest_vllm_guard.upgrade.way_round.options import Options, name_of


class Size(enum.IntEnum):
    """Says how much a change alters for the user."""

    OLD_DEFAULT = enum.auto()
    KERNEL = enum.auto()
    SETTING = enum.auto()
    LIMIT = enum.auto()
    SPEED = enum.auto()
    FEATURE = enum.auto()


@dataclass(frozen=True)
class Change:
    size: Size
    sets: tuple[str, ...] = ()
    """Each is a variable's assignment, or a flag with a value that has no space."""
    removes: tuple[str, ...] = ()
    drops: str = ""
    part: Part = "other"
    """It gives this part of the model other kernels."""
    renames: tuple[str, ...] = ()
    """What it sets takes the place of these, which the new release rejects."""

    def made_to(self, options: Options) -> Options:
        options = options.without(self.removes)
        for each in self.sets:
            options = options.having(*(each.split(" ", 1) if each[0] == "-" else [each]))
        return options


_FEATURES = {
    "--speculative-config": "speculative decoding",
    "--kv-cache-dtype": "the data type that you chose for the KV cache",
    "--quantization": "the quantisation that you chose",
    "--enable-prefix-caching": "your setting of the prefix cache",
    "--enable-lora": "LoRA adapters",
    "--enable-expert-parallel": "expert parallelism",
    "--kv-transfer-config": "the KV connector",
    "--tensor-parallel-size": "tensor parallelism",
    "--pipeline-parallel-size": "pipeline parallelism",
    "--data-parallel-size": "the further replicas",
}
# Without one of these it would serve another model, or serve anyone.
_ESSENTIAL = re.compile(
    r"--(config(-format)?|hf-.*|(.*-)?revision|tokenizer|trust-remote-code|runner|convert|"
    r"ssl-.*|host|middleware|allowed-.*)"
)
_OF_THE_KV_CACHE = ("--kv-cache-dtype", "--block-size")
_MLA = {9: ("FLASH_ATTN_MLA", "FLASHMLA"), 10: ("FLASHINFER_MLA", "CUTLASS_MLA")}
"""vLLM has these beside TRITON_MLA, by the GPU's major capability."""
_GRAPHS = "--compilation-config.cudagraph_mode"
_LIMITS = ("max_num_batched_tokens", "max_num_seqs", "gpu_memory_utilization")
_TURNS_OFF = {
    "async_scheduling": Change(Size.SPEED, ("--no-async-scheduling",), drops="async scheduling"),
    "prefix_caching": Change(
        Size.FEATURE, ("--no-enable-prefix-caching",), drops="the prefix cache"
    ),
}


def suited_to(broken: Breakage) -> list[Change]:
    """Lists the changes to which the failure itself points."""
    if broken.is_only_rejected:
        return _usable(broken, [*_renamings(broken), Change(Size.SETTING)])
    removals = map(removal_of, filter(_may_go, suspects_of(broken)))
    return _usable(broken, [*_for_its_cause(broken), *_old_defaults(broken), *removals])


def last_resorts(broken: Breakage, needed: list[str]) -> list[Change]:
    """The smallest command that fails has the `needed` flags and variables."""
    if broken.is_only_rejected:
        return []
    changes = [*map(removal_of, filter(_may_go, needed))]
    settings = broken.deployment.settings
    if broken.failure and broken.stage not in ("import", "configuration", "load"):
        changes += _other_runner(broken.deployment)
        changes += _other_kernels("attention", broken)
        # A start always runs the largest step, but other limits would only give other traffic.
        if not (broken.stage.startswith("serve") or broken.stage == COMPARISON):
            changes += _halved(settings, "max_num_batched_tokens")
        elif settings.get("async_scheduling"):
            changes.append(_TURNS_OFF["async_scheduling"])
        changes += _without_graphs(broken)
    return _usable(broken, changes)


def suspects_of(broken: Breakage) -> list[str]:
    """Names the user's own flags and variables to which the failure points."""
    found = [each for each in broken.accepted.names if broken.names(each)]
    if broken.part != "other":
        found += [each for each in broken.accepted.names if removal_of(each).part == broken.part]
    if broken.part == "attention" or broken.stage == "KV cache":
        found += _OF_THE_KV_CACHE
    is_in_a_drafter = any("spec_decode" in each for each in broken.frames)
    shares_the_cache = broken.deployment.drafting and broken.stage == "KV cache"
    if is_in_a_drafter or shares_the_cache or _goes_without("drafts", broken):
        found.append("--speculative-config")
    return [each for each in dict.fromkeys(found) if each in broken.accepted.names]


def is_a_feature(name: str) -> bool:
    return name in _FEATURES


def removal_of(name: str) -> Change:
    size = Size.FEATURE if is_a_feature(name) else Size.SETTING
    part = role_of(name.replace("-", "_")).part
    return Change(size, removes=(name,), drops=_FEATURES.get(name, f"what {name} sets"), part=part)


def _may_go(name: str) -> bool:
    return not (_ESSENTIAL.fullmatch(name) or is_secret(name))


def _usable(broken: Breakage, changes: list[Change]) -> list[Change]:
    """Keeps those whose flags and variables the new release has, in the order of their size."""
    known = {*broken.deployment.flag_defaults, *broken.deployment.known_variables}
    usable = (c for c in changes if all(re.split("[ .=]", each)[0] in known for each in c.sets))
    return sorted(usable, key=lambda each: each.size)


def _renamings(broken: Breakage) -> Iterator[Change]:
    """Gives the values of what was rejected to the flags or variables of the same meaning."""
    known, sets = [*broken.deployment.flag_defaults, *broken.deployment.known_variables], {}
    for option in (each for each in broken.given.all if each.name in broken.rejected):
        same = successors.namesake(option.spelling, known)
        if same and same != option.spelling and len(option.values) <= 1:
            sets[option.name] = (" " if name_of(same) else "=").join([same, *option.values])
    if sets:
        yield Change(Size.OLD_DEFAULT, tuple(sets.values()), renames=tuple(sets))


def _for_its_cause(broken: Breakage) -> Iterator[Change]:
    result, settings = broken.result, broken.deployment.settings
    if result.family == "kv_cache_too_small" or broken.finding.code == "does_not_fit":
        yield from _more_for_the_kv_cache(broken)
    elif result.family == "cuda_oom":
        yield from _less_memory(broken)
    else:
        yield from _other_kernels(broken.part, broken)
        if result.family == "flashinfer_workspace_overflow":
            yield from _halved(settings, "max_num_batched_tokens", "max_num_seqs")
        is_compiled = broken.part == "generated" or any("_dynamo/" in e for e in broken.frames)
        is_diagnosed = _goes_without("graphs", broken) or _goes_without("compilation", broken)
        if is_compiled or is_diagnosed or broken.stage in INNER_STAGES:
            yield from _without_graphs(broken)
        if _goes_without("the prefix cache", broken):
            yield _TURNS_OFF["prefix_caching"]
        if _goes_without("batching", broken):
            yield Change(Size.FEATURE, ("--max-num-seqs 1",), drops="batching")


def _goes_without(feature: Feature, broken: Breakage) -> bool:
    return _outcome_without(feature, broken) == "passes"


def _outcome_without(feature: Feature, broken: Breakage) -> str | None:
    small = broken.deployment.miniature
    return small.without.get(feature) if small else None


def _without_graphs(broken: Breakage) -> Iterator[Change]:
    graphs = broken.deployment.settings.get("cuda_graphs", "NONE")
    # A stage before the capture has run no graph.
    is_early = broken.stage in ("profile", "compile")
    if graphs != "NONE" and not is_early and _outcome_without("graphs", broken) != "fails":
        if graphs == "FULL_AND_PIECEWISE":
            yield Change(Size.SPEED, (f"{_GRAPHS}=PIECEWISE",), drops="full CUDA graphs")
        yield Change(Size.SPEED, (f"{_GRAPHS}=NONE",), drops="CUDA graphs")
    yield Change(Size.SPEED, ("--enforce-eager",), drops="torch.compile and CUDA graphs")


def _less_memory(broken: Breakage) -> Iterator[Change]:
    settings = broken.deployment.settings
    # vLLM's share of the GPU decides nothing until the KV cache is sized.
    if broken.stage not in ("load", "profile", "compile"):
        for less in (0.02, 0.05, 0.1):
            if (share := round(settings.get("gpu_memory_utilization", 0) - less, 3)) > 0:
                yield Change(Size.SETTING, (f"--gpu-memory-utilization {share}",))
    if broken.stage != "load":
        yield from _halved(settings, "max_num_batched_tokens", "max_num_seqs")
        yield from _without_graphs(broken)


def _more_for_the_kv_cache(broken: Breakage) -> Iterator[Change]:
    settings, estimate = broken.deployment.settings, broken.deployment.memory
    if (share := settings.get("gpu_memory_utilization", 1)) < 0.95:
        for more in dict.fromkeys((min(round(share + 0.02, 3), 0.95), 0.95)):
            yield Change(Size.SETTING, (f"--gpu-memory-utilization {more}",))
    yield from _halved(settings, "max_num_batched_tokens", "max_num_seqs")
    if longest := settings.get("max_model_len"):
        fitting = estimate.longest_length // 1024 * 1024 if estimate else 0
        for length in sorted({fitting, longest // 2, longest // 4}, reverse=True):
            if 0 < length < longest:
                drops = f"contexts of over {length:,} tokens"
                yield Change(Size.FEATURE, (f"--max-model-len {length}",), drops=drops)


def _halved(settings: dict[str, int], *names: str) -> Iterator[Change]:
    for name in names:
        if half := settings.get(name, 0) // 2:
            yield Change(Size.LIMIT, (f"{_flag(name)} {half}",), drops=f"half of {_flag(name)}")


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def _other_kernels(part: Part, broken: Breakage) -> Iterator[Change]:
    rehearsal = broken.deployment.rehearsal or Rehearsal()
    in_use = " ".join(rehearsal.backends.get(part.lower(), ())).lower()
    choices: dict[Part, list[str]] = {
        "attention": [*_attention_backends(broken)],
        "MoE": [f"--moe-backend {e}" for e in ("triton", "marlin", "cutlass") if e not in in_use],
        "GEMM": [
            *(["VLLM_USE_DEEP_GEMM=0"] if "deepgemm" in in_use else []),
            *(f"--linear-backend {e}" for e in ("cutlass", "marlin", "triton") if e not in in_use),
        ],
        "sampling": ["VLLM_USE_FLASHINFER_SAMPLER=0"],
        "collectives": [
            "--compilation-config.pass_config.fuse_allreduce_rms=false",
            "VLLM_ALLREDUCE_USE_FLASHINFER=0",
            "--disable-custom-all-reduce",
            "VLLM_ALLREDUCE_USE_SYMM_MEM=0",
            "--all2all-backend allgather_reducescatter",
        ],
    }
    return (Change(Size.KERNEL, (each,), part=part) for each in choices.get(part, ()))


def _attention_backends(broken: Breakage) -> Iterator[str]:
    """The old release's backend is the first."""
    now, before = _backends_of(broken.deployment), _backends_of(broken.old.deployment)
    major = next(iter(broken.new.gpus.values()))["capability"][0]
    forms = {each.form for each in broken.deployment.layers if each.head_size}
    others: tuple[str, ...] = ()
    if forms == {"mla"}:
        others = (*_MLA.get(major, ()), "TRITON_MLA")
    elif "" in forms:
        others = ("FLASH_ATTN", "TRITON_ATTN", "FLASHINFER")
    for name in dict.fromkeys((*before, *others)):
        if now != [name]:
            yield f"--attention-backend {name}"
    if any(each.backend == "GDN_ATTN" for each in broken.deployment.layers):
        yield "--gdn-prefill-backend triton"


def _backends_of(deployment: Deployment | None) -> list[str]:
    """A layer that keeps a state has no size of head, and `--attention-backend` is not for it."""
    layers = deployment.layers if deployment else []
    return sorted({each.backend for each in layers if each.head_size})


def _other_runner(deployment: Deployment) -> Iterator[Change]:
    if deployment.sampling and deployment.sampling.runner == "v2":
        yield Change(Size.KERNEL, ("VLLM_USE_V2_MODEL_RUNNER=0",))


def _old_defaults(broken: Breakage) -> Iterator[Change]:
    """Sets what the new release resolves otherwise, if the old one did not fail."""
    old, new = broken.old.deployment, broken.deployment
    if not old or any(each.outcome == "failed" for each in broken.old.results):
        return
    if old.sampling and old.sampling.runner == "v1":
        yield from (replace(each, size=Size.OLD_DEFAULT) for each in _other_runner(new))
    for name, now in new.settings.items():
        if (before := old.settings.get(name)) in (None, now):
            continue
        if name in _LIMITS and before < now:
            yield Change(Size.OLD_DEFAULT, (f"{_flag(name)} {before}",))
        elif name in _TURNS_OFF and now:
            yield replace(_TURNS_OFF[name], size=Size.OLD_DEFAULT)
        elif name == "cuda_graphs":
            yield Change(Size.OLD_DEFAULT, (f"{_GRAPHS}={before}",))
    if len(backends := _backends_of(old)) == 1 and _backends_of(new) not in ([], backends):
        yield Change(Size.OLD_DEFAULT, (f"--attention-backend {backends[0]}",), part="attention")
