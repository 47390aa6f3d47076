"""Fills the caches of windows with stale numbers. `collective_rpc` calls it with a worker."""

from __future__ import annotations

from typing import Any

import torch

# It is finite, since a kernel may load a masked key and multiply its value by zero.
_STALE = 8.0


def fill(worker: Any) -> None:
    """A key from the null block then draws attention. A key of zeros would hardly be noticed."""
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        caches = getattr(layer, "kv_cache", []) if getattr(layer, "sliding_window", None) else []
        for cache in caches if isinstance(caches, list | tuple) else [caches]:
            if cache.is_floating_point():
                with torch.inference_mode():
                    cache.fill_(_STALE)
