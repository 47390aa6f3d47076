"""Lists what to install for a vLLM release. ci/stack runs it, so it imports nothing of ours."""

from __future__ import annotations

import sys

# These releases leave FlashInfer optional, and break on a newer transformers.
_OLDEST = ["flashinfer-python==0.3.1", "transformers<4.57"]
_BESIDE = {
    "0.10.2": _OLDEST,
    "0.11.0": _OLDEST,
    "0.17.1": ["flashinfer-cubin==0.6.4"],  # trtllm-gen's kernels, which it would download
}


def for_release(version: str) -> list[str]:
    return [f"vllm=={version}", *_BESIDE.get(version, ["flashinfer-python"])]


if __name__ == "__main__":
    print(*for_release(sys.argv[1]), sep="\n")
