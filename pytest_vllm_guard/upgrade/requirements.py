"""Lists what to install for a release. ci/stack runs it, so it imports nothing of ours."""

from __future__ import annotations

import sys

# These releases leave FlashInfer optional, and break on a newer transformers.
_OLDEST = ["flashinfer-python==0.3.1", "transformers<4.57"]
_BESIDE = {
    "0.10.2": _OLDEST,
    "0.11.0": _OLDEST,
    "0.17.1": ["flashinfer-cubin==0.6.4"],  # trtllm-gen's kernels, which it would download
}
_BESIDE_FLASHINFER = {
    "0.3.1": ["torch==2.8.0"],  # it is built against torch, and needs one of the same age
    "0.6.11": ["flashinfer-cubin==0.6.11"],
}


def for_release(package: str, version: str) -> list[str]:
    if package == "vllm":
        return [f"vllm=={version}", *_BESIDE.get(version, ["flashinfer-python"])]
    # FA3 includes a header of cuRAND, which vLLM's stacks bring along.
    return [f"{package}=={version}", "nvidia-curand", *_BESIDE_FLASHINFER.get(version, [])]


if __name__ == "__main__":
    print(*for_release("vllm", sys.argv[1]), sep="\n")
