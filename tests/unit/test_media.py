"""Towers and processors are cut alike, and a pooling model's replies are read strictly."""

import pytest

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.miniature import towers
from pytest_vllm_guard.live.kinds import vectors


@pytest.mark.parametrize(
    ("size", "patch", "patches"), [(896, 14, 16), (512, 16, 16), (336, 14, 12), (1540, 14, 10)]
)
def test_an_image_keeps_a_whole_number_of_patches(size, patch, patches):
    tower = {"hidden_size": 768, "num_attention_heads": 12, "image_size": size, "patch_size": patch}
    assert towers.narrowed(tower, 4096, 256)["image_size"] == patches * patch


def test_a_towers_heads_divide_among_the_ranks():
    small = towers.narrowed({"hidden_size": 1280, "num_heads": 16}, 4096, 256, ranks=8)
    assert small == {"hidden_size": 640, "num_heads": 8}


def test_a_processor_follows_its_tower():
    tiled = {"max_image_size": {"longest_edge": 512}, "size": {"longest_edge": 2048}}
    assert towers.for_a_processor({"image_processor": tiled, "image_seq_len": 64}, 2) == {
        "image_processor": {"max_image_size": {"longest_edge": 256}, "size": {"longest_edge": 512}},
        "image_seq_len": 16,
    }
    free = towers.for_a_processor({"patch_size": 14, "merge_size": 2, "max_pixels": 10**7}, 1)
    assert free["max_pixels"] == free["size"]["longest_edge"] == 64 * 28 * 28


def test_outputs_are_put_in_the_order_of_the_request():
    ranked = [{"index": 1, "relevance_score": 0.9}, {"index": 0, "relevance_score": 0.1}]
    assert vectors.outputs_in({"results": ranked}, 2) == [[[0.1]], [[0.9]]]
    assert vectors.outputs_in({"data": [{"index": 0, "embedding": "AACAPw=="}]}, 1) == [[[1.0]]]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ({"results": [{"index": n, "relevance_score": n} for n in (0, 1)]}, "not in the order"),
        ({"data": [{"index": 0, "score": 1}] * 2}, "got those numbered"),
        ({"data": [{"index": 0}]}, "cannot be read"),
    ],
)
def test_a_wrong_reply_is_a_fault(reply, words):
    with pytest.raises(CheckFailed, match=words):
        vectors.outputs_in(reply, 2)
