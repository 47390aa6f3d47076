"""Says what a kernel is for. Only its name and module tell, which other libraries choose."""

from __future__ import annotations

import functools
import re
from typing import Literal, NamedTuple

Part = Literal["generated", "collectives", "MoE", "attention", "GEMM", "sampling", "other"]
Trait = Literal[
    "attends",
    "planned",
    "trtllm-gen",
    "helps",
    "merges chunks",
    "merges levels",
    "buildable",
    "computed",
]

# These packages serve one part each, whatever they call their kernels.
_MODULES: dict[Part, str] = {"sampling": r"\.sample\.", "MoE": r"\.fused_moe\."}
# Any other kernel belongs to the first part that its name fits.
_PARTS: dict[Part, str] = {
    # torch.compile names a kernel after the operations near it, anew in each release.
    "generated": r"^triton_((poi|red|per|tem|for|unk)_|$)",
    "collectives": r"all_?(reduce|gather|to_?all)|all2all|reduce_?scatter|cross_device|nccl",
    "MoE": r"moe|expert|topk_?(softmax|gating|sigmoid)|grouped_(topk|gemm)|m_grouped",
    "attention": r"attention|attn|fmha|(\b|_)(mla|xqa|mha)|prefill|batch_?decode|^flash::",
    "GEMM": r"gemm|matmul|cublas|scaled_mm|marlin|machete|(\b|_)(add|b)?mm\b|\blinear\b",
    "sampling": r"sampl|top_?[kp]|gumbel|penalt|logprob|logits|rejection",
}
_TRAITS: dict[Trait, str] = {
    # It computes attention itself, so without it the backend's host code has not run.
    "attends": r"(?i:fmha|xqa|(?<!concat_)mla|flash_?att|flash_?fwd|sdpa)",
    # These are FlashInfer's own attention kernels, which vLLM uses where trtllm-gen's do not serve.
    "planned": r"(Prefill|Decode)With\w*KVCache",
    "trtllm-gen": r"^trtllm_gen_fmha",
    # These run around attention and have no plan: merges, the cache write, quantisation.
    "helps": (
        "[mM]erge|[cC]ombine|reshape_and_cache|quant|[rR]eduction|reduce_segments|prepare_varlen"
        "|plan_kernel"
    ),
    "merges chunks": "MergeStates",
    "merges levels": "MergeStateInPlace|merge_attn_states",
    # A rehearsal builds these modules of FlashInfer, as the kernel suite does.
    "buildable": r"^((batch|single)_(prefill|decode|mla|attention)_|xqa_|(cascade|page|fmha_gen)$)",
    # A miniature builds these too, as each takes a minute or so.
    "computed": r"^(norm|rope|sampling|topk|quantization|\w+_and_mul|concat_mla)$",
}
# A report tells of a kernel by the first subject that its part, name or module fits.
SUBJECTS = {
    "FlashInfer's sampler": r"^sampling sampling\.",
    "the top-p sampler": r"^sampling .*(\b|_)top_?p(\b|_)",
    "the judging of drafts": r"^sampling .*rejection",
    "the sampler": r"^sampling ",
    "the model runner": r" vllm\.v1\.worker\.",
    "the recurrent layer": r"gdn|delta_?rule|mamba|causal_conv1d|\.fla\.|linear_attention",
    "attention": r"^attention ",
    "the MoE layer": r"^MoE ",
    "the linear layer": r"^GEMM ",
    "the exchange between ranks": r"^collectives ",
    "quantisation": r"quant",
    "the rest of the model": r"",
}
# Every part calls torch's own kernels, so they tell of none.
_OF_TORCH = re.compile(r"at::|at_cuda_detail::|elementwise_kernel_with_index")
_PATH = re.compile(r"^([a-z_0-9]+(\.|::))+")


class Role(NamedTuple):
    part: Part
    traits: tuple[Trait, ...]


@functools.cache
def role_of(name: str, module: str = "") -> Role:
    """The name is that of a kernel, or of a module that a library would compile."""
    parts = [part for part, modules in _MODULES.items() if re.search(modules, module)]
    parts += [part for part, names in _PARTS.items() if re.search(names, name, re.IGNORECASE)]
    traits = tuple(trait for trait, names in _TRAITS.items() if re.search(names, name))
    return Role(parts[0] if parts else "other", traits)


def subject_of(name: str, module: str, part: str) -> str | None:
    if part == "generated" or _OF_TORCH.match(name):
        return None
    text = f"{part} {name} {module}"
    return next(each for each, names in SUBJECTS.items() if re.search(names, text, re.IGNORECASE))


def bare_name(name: str) -> str:
    """A kernel that has only moved to another module or namespace keeps this.

    cuBLAS picks its kernels unseen, so its calls are all one.
    """
    return "cuBLAS" if name.startswith("cublas") else _PATH.sub("", name)
