"""Blackwell's tensor memory and tensor cores, on small CUDA kernels."""

import functools
import struct

import numpy as np
import pytest

from tests.support.executor_driver import address_of, compiled, launch

UNWRITTEN = 2**32 - 1


@pytest.fixture(scope="module")
def run():
    return functools.partial(launch, compiled("tensor_kernels.cu", "100a"), block=(128, 1, 1))


def words(*shape):
    return np.zeros(shape, np.uint32)


def layout(shape, strides):
    """Lists the offsets of one of CUTLASS's layouts, whose first axis varies fastest."""
    return (np.indices(shape).T @ strides).flatten()


def test_a_cell_holds_what_was_written_or_else_nan(run):
    out = words(128)
    assert (run("peek", out, 32, 0, 32), out.tolist()) == ("finished", list(range(128)))
    assert (run("peek", out, 32, 31, 32), set(out)) == ("finished", {UNWRITTEN})


@pytest.mark.parametrize(
    ("columns", "offset", "freed", "text"),
    [
        (32, 32, 32, "1 columns at column 32 of tensor memory, of which 32 are allocated"),
        (32, 32 << 16, 32, "of tensor memory does not start the warp's own"),
        (48, 0, 48, "tensor memory does not come in 48 columns"),
        (32, 0, 64, "tensor memory that is not allocated is freed"),
        (64, 0, 32, "block (0, 0, 0) ends with tensor memory that is still allocated"),
    ],
)
def test_misuse_is_a_fault(run, columns, offset, freed, text):
    ending = run("peek", words(128), columns, offset, freed)
    assert (ending.partition(":")[0], text in ending) == ("fault", True)


# These are the layouts of threads and of registers in CUTLASS's copy_traits_sm100.hpp, in words.
@pytest.mark.parametrize("start", [0, 16])
@pytest.mark.parametrize(
    ("name", "threads", "registers"),
    [
        ("16x64b", ((2, 2, 8), (128, 1, 16)), ((8,), (2,))),
        ("16x128b", ((4, 8), (1, 16)), ((2, 4), (128, 4))),
        ("16x256b", ((4, 8), (2, 16)), ((2, 2, 2), (1, 128, 8))),
        ("16x32bx2", ((16, 2), (16, 8)), ((8,), (1,))),
        ("packed", ((4, 8), (2, 16)), ((2, 2, 2), (1, 128, 8))),
    ],
)
def test_each_shape_moves_its_own_cells(run, name, threads, registers, start):
    loaded, stored = words(4, 32, 8), words(4, 32, 32)
    assert run(f"shape_{name}", loaded, stored, start) == "finished"
    cells = (256 * np.arange(128)[:, None] + np.arange(32)).reshape(4, 32, 32)
    rows, width = slice(start, start + 16), 32 if name == "packed" else 16
    block = cells[:, rows, :width]
    whole = block[..., ::2] + (block[..., 1::2] << 16) if name == "packed" else block
    assert (loaded == whole.reshape(4, -1)[:, layout(*threads)[:, None] + layout(*registers)]).all()
    expected = np.full_like(cells, UNWRITTEN)
    expected[:, rows, :width] = block
    assert (stored == expected).all()


def multiplied(run, kernel, rows, blocks=1, waits=True, flags=0):
    """Returns each block's tensor memory, and the product of its rows with all 64 columns."""
    left, right = np.random.default_rng(0).integers(-4, 5, (2, blocks, 128, 16)).astype(np.float16)
    out, description = np.zeros((blocks, 128, 64), np.float32), rows << 20 | 64 << 14 | 16 | flags
    shape = {"grid": (blocks, 1, 1), "cluster": (blocks, 1, 1), "watched": 1}
    assert run(kernel, left, right, out, description, int(waits), **shape) == "finished"
    columns = right[:, : 64 // blocks].reshape(64, 16)
    return out, left[:, : rows // blocks].astype(np.float32) @ columns.T


@pytest.mark.parametrize(
    ("kernel", "blocks", "rows"),
    [
        ("alone", 1, 128),
        ("in_a_pair", 2, 256),
        ("in_a_pair", 2, 128),
        ("copied_in_a_pair", 2, 256),
        ("with_weights_kept", 1, 64),
        ("with_weights_kept", 1, 32),
    ],
)
def test_fewer_rows_than_lanes_fold_their_columns(run, kernel, blocks, rows):
    out, product = multiplied(run, kernel, rows, blocks)
    folded = np.concatenate(np.split(product, 128 * blocks // rows, axis=2), axis=1)
    width = folded.shape[2]
    assert (out[..., :width] == folded).all()
    assert np.isnan(out[..., width:]).all()


def test_one_block_spreads_64_rows_over_the_quarters(run):
    out, product = multiplied(run, "alone", 64, flags=1 << 13)  # it negates the left factor
    quarters = out.reshape(4, 32, 64)
    assert (quarters[:, :16] == -product.reshape(4, 16, 64)).all()
    assert np.isnan(quarters[:, 16:]).all()


def test_earlier_sums_are_scaled_and_disabled_lanes_are_kept(run):
    (out,), (product,) = multiplied(run, "twice_with_a_gap", 128)
    assert (out == np.where(np.arange(128)[:, None] == 33, 1, 1.25) * product).all()


def test_a_product_ends_only_when_it_is_awaited(run):
    out, _ = multiplied(run, "alone", 128, waits=False)
    assert np.isnan(out).all()


def test_a_product_that_we_do_not_model_is_unknown(run):
    arguments = (words(128, 8), words(128, 8), words(128, 64))
    assert "sparse" in run("alone", *arguments, 128 << 20 | 64 << 14 | 16 | 4, 1)
    assert run("alone", *arguments, 96 << 20 | 64 << 14 | 16, 1).startswith("fault: there is no")


def test_bytes_are_transposed_as_cutlass_has_it(run):
    """CUTLASS reorders the rows and the loaded bytes, to match the layout of the store."""
    rows = np.arange(256, dtype=np.uint8)
    registers, threads = np.zeros((32, 8), np.uint8), layout((4, 8), (32, 1))[:, None]
    given = rows.reshape(16, 16)[layout((2, 2, 4), (1, 8, 2))].flatten()
    assert run("turn_bytes", given, registers, block=(32, 1, 1)) == "finished"
    places = threads + layout((2, 2, 2), (16, 8, 128))
    assert (registers[:, [0, 1, 4, 5, 2, 3, 6, 7]] == rows[places]).all()
    assert (given[places] == registers).all()


def loaded_box(run, tensor, kind, size, box, first, counted):
    """The kinds are cuda.h's: 0 for bytes, 13 for packed FP4, and 14 and 15 for padded elements."""
    axes = (size, 0, 0, 0, 0), (1, 0, 0, 0, 0), (box, 0, 0, 0, 0)
    fields = struct.pack("2I8xQ5Q5Q6HB11x", 0x544D4150, 1, address_of(4), *sum(axes, ()), 0, kind)
    arguments = (np.frombuffer(fields, np.uint8), out := np.zeros(128, np.uint8), first, counted)
    ending = run("load_box", *arguments, tensor, block=(32, 1, 1))
    return out if ending == "finished" else ending


@pytest.mark.parametrize(("kind", "box", "filled"), [(13, 256, 16), (14, 128, 8), (15, 128, 12)])
def test_tma_spreads_narrow_elements_and_counts_no_padding(run, kind, box, filled):
    tensor = np.arange(16 * filled, dtype=np.uint8)
    chunks = loaded_box(run, tensor, kind, 2 * box, box, box, 8 * filled).reshape(8, 16)
    assert (chunks[:, :filled] == tensor.reshape(16, filled)[8:]).all()


def test_a_map_may_pass_its_allocation_only_within_16_bytes(run):
    tensor = np.ones(20, np.uint8)
    assert loaded_box(run, tensor, 0, 32, 128, 0, 128).tolist() == [1] * 20 + [255] * 12 + [0] * 96
    assert "offset 32 of an allocation of 20 bytes" in loaded_box(run, tensor, 0, 48, 128, 0, 128)
