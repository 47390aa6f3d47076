"""Has FlashInfer's own tests compile a module only when they call it."""

from __future__ import annotations

from types import ModuleType


def install(core: ModuleType) -> None:
    """They would first build every variant, and link those into the folder of prebuilt modules.

    That folder is in our cache, where such a link would outlive a change of the module's source.
    """
    vars(core)["build_jit_specs"] = lambda *_, **__: None
    for spec in vars(core).values():
        if isinstance(spec, type) and "is_aot" in vars(spec):
            spec.is_aot = False  # type: ignore[attr-defined]
