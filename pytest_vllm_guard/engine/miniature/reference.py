"""Computes a miniature in transformers, exactly and with the roundings that a deployment has."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import architectures, routing
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.tuning import is_attention
from pytest_vllm_guard.formats.rounding import TENSOR, Rounder, Rounding

_PRODUCTS = frozenset({"linear", "matmul", "__matmul__", "bmm", "addmm", "baddbmm"})


class Reference:
    """The two results differ by rounding alone, which tells how far an engine may be from exact."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        cache_dtype: str,
        online_quantisation: str | None,
        capability: tuple[int, int] = (10, 0),
    ) -> None:
        if cache_dtype not in ("auto", "float16", "bfloat16") and not cache_dtype.startswith("fp8"):
            raise NotChecked(f"The reference cannot round as a KV cache in {cache_dtype} does.")
        if online_quantisation and "fp8" not in online_quantisation:
            raise NotChecked(f"The reference cannot round as {online_quantisation} does.")
        self.model = architectures.load(checkpoint.plain)
        self._layers = architectures.layers_in(self.model)
        self.layers = len(self._layers)
        self._roundings = _Roundings(
            self.model,
            checkpoint.rounding,
            dtype,
            cache_dtype,
            bool(online_quantisation) and not checkpoint.rounding.inputs,
            capability,
        )

    @classmethod
    def for_engine(
        cls, checkpoint: Checkpoint, config: Any, capability: tuple[int, int]
    ) -> Reference:
        """`config` is vLLM's, for this checkpoint."""
        model = config.model_config
        is_quantised = getattr(model.hf_config, "quantization_config", None)
        online = None if is_quantised else model.quantization
        return cls(checkpoint, model.dtype, config.cache_config.cache_dtype, online, capability)

    def next_logits(self, tokens: list[int]) -> torch.Tensor:
        return architectures.logits_of(self.model, torch.tensor([tokens], device="cpu"))[0, -1]

    def logprobs(
        self, tokens: list[int], first: int, **inputs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the exact and the rounded values. Row 0 is what follows `tokens[first]`."""
        exact, rounded = self.outputs(tokens, **inputs)
        return exact[first:].log_softmax(-1), rounded[first:].log_softmax(-1)

    def outputs(
        self, tokens: list[int], headless: bool = False, **inputs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the exact and the rounded logits, or the last states where there is no head."""
        model = self.model.base_model if headless else self.model
        ids, narrow = torch.tensor([tokens], device="cpu"), self._roundings.narrow
        exact = architectures.logits_of(model, ids, **inputs)[0]
        with self._roundings:
            stored = {name: narrow(value) for name, value in inputs.items()}
            rounded = architectures.logits_of(model, ids, **stored)[0]
        return exact, narrow(rounded)

    def mute(self, layer: int) -> None:
        for weight in self._layers[layer].parameters():
            weight.zero_()


class _Roundings(TorchFunctionMode):  # type: ignore[misc]
    """Rounds where a GPU stores a value, and sums in float32 as it does.

    This is also far quicker than 16-bit arithmetic on most processors.
    """

    def __init__(
        self,
        model: Any,
        rounding: Rounding,
        dtype: torch.dtype,
        cache_dtype: str,
        online: bool,
        capability: tuple[int, int],
    ) -> None:
        super().__init__()
        self._rounding, self._dtype, self._cache_dtype = rounding, dtype, cache_dtype
        self._active = False
        self._attending: int | None = None
        self._products = 0
        layers = architectures.layers_in(model)
        routers = {id(router) for router in routing.routers_in(model).values()}
        quantised = {
            id(each)
            for each in layers.parameters()
            if online and min(each.shape[-2:], default=0) > 1
        } - routers
        self._inputs: dict[int, Rounder | None] = {}
        self._online: set[int] = set()
        for name, weight in model.named_parameters():
            address = weight.untyped_storage().data_ptr()
            self._inputs[address] = rounding.input_of(name, capability)
            if id(weight) in quantised:
                self._online.add(address)
                self._inputs[address] = Rounder("fp8") if capability >= (8, 9) else None
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):  # vLLM fuses no sum into this kind
                module.register_forward_pre_hook(lambda m, args: self._round_result(m, (), args))
        encoders = architectures.encoder_layers_in(model)
        for module in model.modules():
            is_stored = re.search(r"Norm|Rotary|Conv\dd|Embedding", type(module).__name__)
            if is_stored or module in layers or module in encoders:
                module.register_forward_hook(self._round_result)
        for number, layer in enumerate(layers):
            for module in filter(is_attention, layer.modules()):
                module.register_forward_pre_hook(lambda *_, number=number: self._attend(number))
                module.register_forward_hook(lambda *_: self._attend(None))

    def __enter__(self) -> Any:
        self._active = True
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._active = False
        super().__exit__(*failure)

    def narrow(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self.narrow(item) for item in value)
        if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
            return value.to(self._dtype).float()
        return value

    def _round_result(self, module: Any, args: Any, result: Any) -> Any:
        return self.narrow(result) if self._active else None

    def _attend(self, layer: int | None) -> None:
        self._attending, self._products = layer, 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        place = int(name in ("addmm", "baddbmm"))
        # Rotary angles are an outer product, which engines take in float32.
        if name not in _PRODUCTS or len(args) < place + 2 or args[place].shape[-1] == 1:
            return func(*args, **kwargs)
        left, right = self.narrow(args[place]), args[place + 1]
        address = right.untyped_storage().data_ptr()
        stored = address in self._inputs
        if stored:
            left = rounder(left) if (rounder := self._inputs[address]) else left
            right = Rounder("fp8", TENSOR)(right) if address in self._online else right
        elif self._attending is not None and self._cache_dtype.startswith("fp8"):
            left, right = self._with_fp8_cache(left, self.narrow(right), self._attending)
        else:
            right = self.narrow(right)
        result = func(*args[:place], left, right, *args[place + 2 :], **kwargs)
        return self.narrow(result) if stored else result

    def _with_fp8_cache(
        self, left: torch.Tensor, right: torch.Tensor, layer: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attention multiplies queries with keys, and then weights with values.

        Kernels that multiply in FP8 round the queries and the weights too.
        """
        rounder = self._rounding.cache_of(layer)[self._products % 2]
        self._products += 1
        if self._cache_dtype == "fp8_e5m2":
            return left, right.to(torch.float8_e5m2).float()
        return Rounder("fp8")(left), rounder(right)
