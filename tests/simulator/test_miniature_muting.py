"""Layers can be silenced in any order, and one that cannot be found is never taken for silent."""

from types import SimpleNamespace

import torch

from pytest_vllm_guard.engine.miniature import muting


def worker_with(name):
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({name: layers})})
    return SimpleNamespace(model_runner=SimpleNamespace(get_model=lambda: model)), layers


def test_a_layer_gets_its_weights_back():
    worker, (first, second) = worker_with("layers")
    weight = first.weight.clone()
    assert muting.silence(worker, {0, 1}) == set()
    assert not first.weight.any()
    assert muting.silence(worker, {1}) == set()
    assert torch.equal(first.weight, weight)
    assert not second.weight.any()


def test_layers_of_another_name_are_not_found():
    assert muting.silence(worker_with("stages")[0], {0}) == {0}
