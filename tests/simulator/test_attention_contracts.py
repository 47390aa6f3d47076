"""The contracts of attention, norms and the delta rule, called as their launchers' wrappers do.

They cover what upstream's own tests leave out: faults of the caller, padding and a few options.
"""

import inspect
import math

import pytest
import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.contracts import every_contract

WORK = {each.seam.removeprefix("contracts_attention."): each.work for each in every_contract()}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def call(name, result, arguments):
    _, *taken = inspect.signature(WORK[name]).parameters.values()
    WORK[name](result, **{e.name: None for e in taken if e.default is e.empty} | arguments)
    return result


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def third(**changes):
    """The last sequence and the last query are padding, and the table's -1 is never needed."""
    arguments = {
        "q": torch.randn(5, 4, 8),
        "k": torch.randn(6, 4, 2, 8),
        "v": torch.randn(6, 4, 2, 8),
        "cu_seqlens_q": ints(0, 3, 4, 4),
        "seqused_k": ints(7, 2, 0),
        "page_table": ints([4, 2], [1, -1], [-1, -1]),
        "max_seqlen_q": 3,
        "max_seqlen_k": 7,
        "softmax_scale": 0.5,
        "is_causal": True,
        "window_size_left": -1,
        "window_size_right": -1,
        "softcap": 0.0,
        "cp_world_size": 1,
        "cp_rank": 0,
    } | changes
    return *call("third", [torch.full((5, 4, 8), 9.0), torch.zeros(4, 5)], arguments), arguments


def test_sinks_value_queries_and_sums_follow_their_definitions():
    options = {"s_aux": torch.randn(4), "q_v": torch.randn(5, 4, 8), "window_size_left": 2}
    out, sums, given = third(**options, softcap=1.5)
    keys, values = (given[name][[4, 2]].flatten(0, 1) for name in "kv")
    for token, head in [(0, 0), (1, 3), (2, 2)]:
        k, v = (each[token + 2 : token + 5, head // 2] for each in (keys, values))
        scores = (k @ given["q"][token, head] + v @ given["q_v"][token, head]) * 0.5
        scores = torch.cat([(scores / 1.5).tanh() * 1.5, given["s_aux"][head, None]])
        torch.testing.assert_close(out[token, head], scores.softmax(0)[:-1] @ v)
        torch.testing.assert_close(sums[head, token], scores.logsumexp(0))
    assert (out[4] == 9).all()


def test_a_query_that_sees_no_key_gets_zeros():
    out, sums, _ = third(seqused_k=ints(2, 0, 0))
    assert not out[[0, 3]].any()
    assert out[1:3].all()
    assert (sums[:, [0, 3]] == -math.inf).all()


def test_pages_before_the_window_are_not_read():
    assert (
        third(page_table=ints([-1, 2], [1, -1], [-1, -1]), window_size_left=0)[0].isfinite().all()
    )


def test_a_window_is_dropped_if_the_launch_was_told_that_all_keys_fit():
    outputs = []
    for changes in ({}, {"window_size_left": 2, "max_seqlen_k": 3}, {"window_size_left": 2}):
        torch.manual_seed(0)
        outputs.append(third(**changes)[0])
    assert outputs[0].equal(outputs[1])
    assert not outputs[0].equal(outputs[2])


def schedule(*starts, batch_size=3, num_heads=4):
    sizes = {"batch_size": batch_size, "max_seqlen_q": 3, "num_heads": num_heads, "num_heads_k": 2}
    return call("schedule", ints(*[7] * 9), sizes | {"cu_seqlens_q": ints(*starts)})


def test_a_schedule_serves_as_many_queries_or_fewer():
    for starts in [(0, 3, 4, 4), (0, 5, 9, 12)]:
        assert third(scheduler_metadata=schedule(*starts))[0].isfinite().all()


def latent(scheduled):
    _, splits = call("latent_schedule", [ints(0), ints(0, 0)], {"seqlens_k": ints(scheduled)})
    arguments = {"q": torch.randn(1, 1, 2, 8), "kcache": torch.randn(2, 64, 1, 8)}
    arguments |= {"head_size_v": 4, "seqlens_k": ints(65), "block_table": ints([0, 1])}
    arguments |= {"softmax_scale": 1.0, "num_splits": splits}
    call("latent_decode", [torch.empty(1, 1, 2, 4), torch.empty(1, 2, 1)], arguments)


def norm(**changes):
    arguments = {"input": torch.ones(2, 8), "weight": torch.ones(8), "eps": 0.0, "weight_bias": 0.0}
    call("norm", None, arguments | changes)


def prefill(**changes):
    q, k, v = torch.nn.functional.normalize(torch.randn(3, 140, 2, 8), dim=-1)
    pool, gate = torch.randn(6, 2, 8, 8), torch.rand(140, 2) ** 0.1
    gate[5] = 0
    arguments = {"q": q, "k": k, "v": v, "g": gate, "beta": torch.rand(140, 2)}
    arguments |= {"cu_seqlens": ints(0, 130, 130, 140), "output_final_state": True}
    arguments |= {"initial_state": pool, "state_indices": ints(1, 2, 3)} | changes
    if "checkpoint_cu_starts" in changes:
        arguments |= {"state_checkpoints": pool, "checkpoint_every_n_tokens": 64}
    return (
        pool.clone(),
        *call("delta_prefill", [torch.empty(140, 2, 8), pool], arguments),
        arguments,
    )


def test_chunks_of_the_delta_rule_equal_its_steps():
    before, out, after, given = prefill(
        output_state_indices=ints(2, 0, -1),
        prefix_lens=ints(30, 0, 0),
        checkpoint_cu_starts=ints(0, 2, 2),
        checkpoint_state_indices=ints(-1, 5),
    )
    state, wanted = before[1], before.clone()
    for token in range(130):
        q, k, v, g, beta = (given[n][token].reshape(2, -1, 1) for n in ("q", "k", "v", "g", "beta"))
        state = g * state + beta * (v - g * state @ k) @ k.mT
        torch.testing.assert_close(out[token], (state @ q)[..., 0] / 8**0.5)
        if 30 + token + 1 == 128:
            wanted[5] = state
    wanted[2] = state
    torch.testing.assert_close(after, wanted)


def decode(*slots):
    arguments = {"mixed_qkv": torch.randn(2, 32), "state": torch.randn(4, 2, 8, 8)}
    arguments |= {name: torch.randn(2, 2) for name in "ab"}
    arguments |= {name: torch.randn(2) for name in ("A_log", "dt_bias")}
    arguments |= {name: torch.randn(2, 2, 8) for name in ("out", "output_gate")}
    arguments |= {"state_indices": ints(*slots)[:, None], "cu_seqlens": ints(0, 1, 2)}
    arguments |= {"num_accepted_tokens": ints(1, 1), "norm_weight": torch.ones(8), "scale": 1.0}
    call("delta_decode", None, arguments | {"norm_eps": 0.0, "output_gate_activation": "silu"})
    return arguments["out"]


def test_padding_may_share_the_null_slot():
    assert prefill(state_indices=ints(0, 0, 0))[1].isfinite().all()
    assert not decode(0, -1).any()


RAGGED = {"page_table": None, "seqused_k": None, "k": torch.ones(8, 2, 8), "v": torch.ones(8, 2, 8)}
FAULTS = {
    "page 6 of a cache of 6": lambda: third(page_table=ints([4, 6], [1, 1], [1, 1])),
    "page -1 of": lambda: third(seqused_k=ints(7, 5, 0)),
    "9 keys, and its row of the table": lambda: third(seqused_k=ints(9, 2, 0)),
    "keys 7 to 9 of 8": lambda: third(**RAGGED, cu_seqlens_k=ints(0, 7, 9, 9)),
    "tokens 3 to 6 of 5": lambda: third(cu_seqlens_q=ints(0, 3, 6, 6)),
    "made for at most 2": lambda: third(max_seqlen_q=2),
    "rows of q are not aligned": lambda: third(q=torch.ones(5, 4, 9)[..., :8]),
    "made for 2 rows": lambda: third(scheduler_metadata=schedule(0, 1, 2, 3)),
    "made for 3 rows": lambda: third(scheduler_metadata=schedule(0, 3, 4, 4, num_heads=2)),
    "schedule 4 sequences of 3": lambda: schedule(0, 1, 2, 3, batch_size=4),
    "made for other lengths": lambda: latent(scheduled=64),
    "for rows of 8": lambda: norm(weight=torch.ones(4)),
    "weight is torch.float16": lambda: norm(weight=torch.ones(8).half()),
    r"residual is \[1, 8\]": lambda: norm(residual=torch.ones(1, 8)),
    "output are not dense": lambda: norm(out=torch.ones(8, 2).T),
    "input are not dense and aligned": lambda: norm(input=torch.ones(2, 9)[:, 1:]),
    "state 6 of 6": lambda: prefill(state_indices=ints(1, 2, 6)),
    "state -1 of 6": lambda: prefill(state_indices=ints(-1, 2, 3)),
    "tokens 130 to 141 of 140": lambda: prefill(cu_seqlens=ints(0, 130, 130, 141)),
    "race for state 3": lambda: prefill(output_state_indices=ints(3, 2, 4)),
    "checkpoint 1 of 1": lambda: prefill(
        checkpoint_cu_starts=ints(0, 2, 2), checkpoint_state_indices=ints(5)
    ),
    "state 4 of 4": lambda: decode(1, 4),
    "race for state 2": lambda: decode(2, 2),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_of_the_caller_is_reported(words):
    with pytest.raises(CheckFailed, match=words):
        FAULTS[words]()
