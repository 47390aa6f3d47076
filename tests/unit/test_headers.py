"""Hollow copies of a folder's checkpoint. tests/long has the hub, and vLLM's loader."""

import struct

import pytest

from pytest_vllm_guard.engine.weights.headers import Folder, LostHeaders, NoHeaders, copy_hollow
from tests.support.shards import INDEX, header_of, index_of, shard_of, write_files

TENSORS = {"up.weight": ("BF16", [64, 64])}
SHARD = shard_of(TENSORS)
HEADER, SIZE = header_of(TENSORS)
ONE, TWO = "model-1.safetensors", "model-2.safetensors"
POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def copy(tmp_path):
    def run(files, load_format="auto"):
        source = Folder(write_files(tmp_path / "model", files))
        notes = copy_hollow(source, load_format, tmp_path / "hollow")
        return {path.name: path for path in (tmp_path / "hollow").rglob("*.*")}, notes

    return run


def test_a_copy_has_the_headers_and_none_of_the_weights(copy):
    files, notes = copy({ONE: SHARD, "mtp/extra.safetensors": SHARD, INDEX: index_of(ONE)})
    assert files[ONE].read_bytes() == files["extra.safetensors"].read_bytes()
    assert files[ONE].read_bytes() == HEADER + bytes(SIZE)
    assert (files[INDEX].read_bytes(), notes) == (index_of(ONE), [])


def test_the_first_bytes_of_a_shard_are_enough_and_its_copy_takes_no_room(copy):
    header, size = header_of({"up.weight": ("BF16", [1 << 14, 1 << 14])})
    files, (note,) = copy({ONE: header})
    assert files[ONE].stat().st_size == len(header) + size
    assert files[ONE].stat().st_blocks * 512 < 1 << 20
    assert f"the data of {ONE} is cut short" in note


def test_only_small_scales_are_filled(copy):
    tensors = {"k_scale": ("F32", []), "bias": ("F32", [2]), "weight_scale": ("F32", [1024])}
    files, _ = copy({ONE: shard_of(tensors)})
    header, size = header_of(tensors)
    assert files[ONE].read_bytes() == header + struct.pack("<f", 0.5) + bytes(size - 4)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"pytorch_model.bin": b"PK", "model.gguf": b"GGUF"}, "has no safetensors weights"),
        ({ONE: POINTER}, f"{ONE} in .* is a Git LFS pointer"),
        ({ONE: SHARD, INDEX: POINTER}, "index.json in .* is a Git LFS pointer"),
        ({ONE: b""}, "does not hold its whole header"),
        ({ONE: bytes(100)}, "does not hold its whole header"),
        ({ONE: HEADER[:-9]}, "does not hold its whole header"),
        ({INDEX: index_of(ONE, TWO)}, f"lacks {ONE} and 1 more, which its index names"),
        ({ONE: SHARD, INDEX: index_of(ONE, TWO)}, f"lacks {TWO}, which"),
        ({ONE: SHARD, INDEX: index_of(ONE, "../a.safetensors")}, "lacks ../a.safetensors"),
    ],
)
def test_what_this_machine_lacks_is_named(copy, files, reason):
    with pytest.raises(NoHeaders, match=reason) as raised:
        copy(files)
    assert raised.type is NoHeaders


@pytest.mark.parametrize(
    ("shard", "reason"),
    [
        (header_of({"w": ("F32", [1 << 70])})[0], "cannot hold or map"),
        (shard_of({"up.input_rotation": ("F32", [4, 4])}), "needs the real values of up"),
    ],
    ids=["size", "values"],
)
def test_headers_that_we_cannot_use_are_lost(copy, shard, reason):
    with pytest.raises(LostHeaders, match=reason):
        copy({ONE: shard})


@pytest.mark.parametrize(
    "start",
    [b"<!DOCTYP", HEADER.replace(b"{", b"?"), HEADER.replace(b"data_", b"date_")],
    ids=["length", "json", "field"],
)
def test_a_damaged_header_is_left_for_vllm_to_refuse(copy, start):
    files, (note,) = copy({ONE: start + b"\xab" * SIZE})
    assert files[ONE].read_bytes() == start + bytes(SIZE)
    assert f"the header of {ONE} is damaged" in note


@pytest.mark.parametrize("index", [b"{", b'{"weight_map": [1]}', index_of(TWO)])
def test_a_damaged_or_stale_index_is_left_for_vllm_to_refuse(copy, index):
    files, _ = copy({ONE: SHARD, INDEX: index})
    assert (files[INDEX].read_bytes(), set(files)) == (index, {ONE, INDEX})


def test_only_the_shards_that_vllm_would_choose_are_needed(copy):
    both = {"consolidated.safetensors": SHARD, ONE: POINTER, INDEX: index_of(ONE)}
    assert "consolidated.safetensors" in copy(both)[0]
    with pytest.raises(NoHeaders, match="Git LFS pointer"):
        copy(both, "hf")
