"""Each test is the smallest trigger of one known bug."""

import pytest

from pytest_vllm_guard.datatypes.model_configs import EAGLE3, HYBRID_GDN, LLAMA, MLA, model

from . import SUITE_MARKS, setups
from .families import VISION, Family
from .setups import ACCEPTED, HYBRID, MIXED, PLAIN, REJECTED, SYNC, both_ways

pytestmark = SUITE_MARKS
rehearsed = pytest.mark.guard_rehearsal(tier="full", deployment=False)
ONLY_GRAPHS = "-cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY"  # with no torch.compile


def stream(engine, *lengths, **options):
    for length in lengths:
        engine.update("talk", length, **options)


@pytest.mark.known_bug("vllm_42655")
@pytest.mark.guard_engine(setups=both_ways(ACCEPTED))
def test_vllm_42655_two_updates_under_drafts(engine):
    stream(engine, 8, 24, 8, max_tokens=3)


@pytest.mark.known_bug("vllm_wrong_tokens_after_update")
@pytest.mark.guard_engine(setups=both_ways(ACCEPTED))
def test_vllm_wrong_tokens_after_update(engine):
    stream(engine, 5, 17, max_tokens=5)


@pytest.mark.known_bug("vllm_idle_stream_hang")
@pytest.mark.guard_engine(setups=both_ways(ACCEPTED))
def test_vllm_idle_stream_hang(engine):
    stream(engine, 30, max_tokens=5)
    engine.wait()
    engine.step(6)
    engine.close("talk")
    engine.add("plain", 5, max_tokens=8)


@pytest.mark.known_bug("vllm_35755")
@pytest.mark.guard_engine(setups=both_ways(ACCEPTED))
def test_vllm_35755_vllm_57562_placeholders_under_chunked_prefill(engine):
    stream(engine, 9, 17, 17, max_tokens=5)


@pytest.mark.known_bug("vllm_42489")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_42489_an_update_past_the_longest_length(engine):
    stream(engine, 100, max_tokens=1)
    engine.wait()
    engine.add("bystander", 5, max_tokens=12)
    stream(engine, 50, max_tokens=1)


@pytest.mark.known_bug("vllm_37159")
@pytest.mark.guard_engine(setups=both_ways(ACCEPTED))
def test_vllm_37159_one_token_prompts_under_drafts(engine):
    engine.add("a", 1, max_tokens=2)
    engine.add("b", 1, max_tokens=3)
    engine.add("c", 5, max_tokens=2)
    engine.wait()
    for name in "defghi":  # more than a step holds, whenever they arrive
        engine.add(name, 1, max_tokens=9)


@pytest.mark.known_bug("vllm_42492")
@pytest.mark.guard_engine(setups=both_ways(PLAIN))
def test_vllm_42492_an_id_is_reused_after_an_abort(engine):
    for _ in range(3):
        engine.add("a", 5, max_tokens=60)
        engine.step(3)
        engine.abort("a")
        engine.add("a", 40, max_tokens=3)
        engine.wait()


@pytest.mark.known_bug("vllm_57790")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_57790_an_update_turns_logprobs_on(engine):
    engine.add("bystander", 5, max_tokens=40)
    engine.update("talk", 3, max_tokens=2)
    engine.update("talk", 3, max_tokens=2, logprobs=2)


@pytest.mark.known_bug("vllm_57447")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_57447_a_queued_update_turns_logprobs_off(engine):
    engine.update("talk", 3, max_tokens=2, logprobs=2)
    engine.update("talk", 3, max_tokens=2)


@pytest.mark.known_bug("vllm_update_max_tokens")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_update_max_tokens(engine):
    engine.update("talk", 1, max_tokens=1)
    engine.update("talk", 1, max_tokens=2)


@pytest.mark.known_bug("vllm_update_structured_output")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_update_structured_output(engine):
    engine.update("talk", 3, max_tokens=2)
    engine.update("talk", 3, max_tokens=2, regex="(t1[0-9]*)+")


@pytest.mark.known_bug("vllm_49377")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_49377_a_block_is_cached_under_a_dropped_token(engine):
    prompt = engine.prompt("fifteen", 15)
    engine.update("talk", prompt, max_tokens=1)
    engine.wait()
    engine.update("talk", 2, max_tokens=1)
    engine.wait()
    engine.add("reader", [*prompt, engine.tokens("talk")[0], 5], max_tokens=24)


@pytest.mark.known_bug("vllm_42490")
@pytest.mark.guard_engine(setups=both_ways(MIXED))
def test_vllm_42490_two_updates_beside_a_shared_prefix(engine):
    engine.add("a", 2, shared=16, max_tokens=8)
    engine.step(2)
    engine.update("talk", 2, shared=16, max_tokens=2)
    stream(engine, 8, 30, max_tokens=2)


@pytest.mark.known_bug("vllm_52765")
@pytest.mark.guard_engine(setups=both_ways(PLAIN))
def test_vllm_52765_turns_with_a_step_in_flight(engine):
    prompt = engine.prompt("stops", 6)
    options = {"max_tokens": 4, "stop_token_ids": engine.greedy(prompt, 2)[-1:]}
    engine.update("talk", prompt, **options)
    stream(engine, 1, 20, **options)


@pytest.mark.parametrize("options", [{}, {"regex": "(t1[0-9]*)+"}], ids=["free", "structured"])
@pytest.mark.guard_engine(setups=setups.those(lambda setup: setup.kv_blocks))
def test_vllm_48245_vllm_28558_vllm_30916_preemption_with_work_in_flight(engine, options):
    """The two requests outgrow the cache while one has a step or drafts in flight."""
    engine.add("a", 46, max_tokens=30, **options)
    engine.add("b", 78, max_tokens=8, **options)
    engine.wait()
    assert engine.history.totals["preemptions"]


@pytest.mark.known_bug("vllm_stream_cache_deadlock")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_stream_cache_deadlock(engine):
    """Either stream fits in the cache alone. Their second turns do not fit together."""
    for name in ("talk", "chat"):
        engine.update(name, 60, max_tokens=1)
    engine.wait()
    for name in ("talk", "chat"):
        engine.update(name, 50, max_tokens=1)


@pytest.mark.known_bug("vllm_reset_drops_outputs")
@pytest.mark.guard_engine(setups=setups.CORE)
def test_vllm_reset_drops_outputs(engine):
    engine.add("a", 5, max_tokens=10)
    engine.step(3)
    engine.preempt()


@pytest.mark.known_bug("vllm_46243")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_46243_a_stop_token_is_allowed_after_min_tokens(engine):
    engine.add("a", 3, min_tokens=1, stop_token_ids=[7], logit_bias={7: 100})


@pytest.mark.known_bug("vllm_allowed_tokens_with_drafts")
@pytest.mark.guard_engine(setups=[REJECTED])
def test_vllm_allowed_tokens_with_drafts(engine):
    engine.add("a", 5, max_tokens=8, allowed_token_ids=[5, 6, 7])


@pytest.mark.known_bug("vllm_36917")
@pytest.mark.guard_engine(setups=[HYBRID])
def test_vllm_36917_a_last_chunk_of_one_token_beside_drafts(engine):
    engine.add("bystander", 9, max_tokens=24)
    engine.wait(2)
    engine.add("a", engine.setup.token_budget - engine.setup.drafts, max_tokens=4)


@pytest.mark.known_bug("vllm_53051")
@pytest.mark.guard_engine(setups=[HYBRID])
def test_vllm_53051_a_prompt_that_looks_like_a_step_of_drafts(engine):
    engine.add("a", 1 + engine.setup.drafts, max_tokens=10)


@pytest.mark.known_bug("vllm_one_token_state")
@pytest.mark.guard_engine(setups=[HYBRID])
def test_vllm_one_token_state(engine):
    for name, length in (("earlier", 12), ("short", 1)):
        engine.add(name, length, max_tokens=6)
        engine.wait()


@pytest.mark.known_bug("vllm_stream_state")
@pytest.mark.guard_engine(setups=[HYBRID])
def test_vllm_stream_state(engine):
    """The first token stops its turn, and by then the next step is in flight."""
    engine.update("talk", 6, max_tokens=8, allowed_token_ids=[7], stop_token_ids=[7])
    engine.update("talk", 2, max_tokens=8)


@pytest.mark.known_bug("vllm_padded_prompt_state")
@pytest.mark.guard_engine(setups=[HYBRID])
def test_vllm_padded_prompt_state(engine):
    engine.add("bystander", 9, max_tokens=24)
    engine.wait(2)
    engine.add("short", 1, max_tokens=8)


@rehearsed
@pytest.mark.known_bug("vllm_flashinfer_head_256")
def test_vllm_flashinfer_head_256_with_the_default_blocks(rehearse, tmp_path):
    flags = (
        "--enforce-eager --attention-backend FLASHINFER --attention-config.use_trtllm_attention 0"
    )
    rehearse(Family(LLAMA | {"head_dim": 256}, flags).command(tmp_path), only="full")


@rehearsed
@pytest.mark.known_bug("vllm_flashinfer_sm90_window")
def test_vllm_flashinfer_sm90_window(rehearse, tmp_path):
    windowed = model("MistralForCausalLM", "mistral", sliding_window=512, head_dim=128)
    rehearse(
        Family(windowed, "--enforce-eager --attention-backend FLASHINFER").command(tmp_path),
        only="full",
    )


@rehearsed
@pytest.mark.known_bug("vllm_27620")
def test_vllm_27620_granite_with_lora(rehearse, tmp_path):
    granite = model(
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        shared_intermediate_size=2048,
        num_local_experts=0,
        num_experts_per_tok=0,
    )
    rehearse(Family(granite, "--enforce-eager --enable-lora").command(tmp_path), only="full")


@rehearsed
@pytest.mark.known_bug("vllm_34094")
def test_vllm_34094_fewer_states_than_a_graph_has_requests(rehearse, tmp_path):
    flags = f"{ONLY_GRAPHS} --max-model-len 512 --num-gpu-blocks-override 12"
    rehearse(Family(HYBRID_GDN, flags).command(tmp_path), only="full")


@rehearsed
@pytest.mark.known_bug("vllm_35286")
def test_vllm_35286_qwen35_with_lora(rehearse, tmp_path):
    rope = {"rope_type": "default", "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    text = HYBRID_GDN | {"model_type": "qwen3_5_text", "rope_parameters": rope}
    qwen = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": {name: text[name] for name in text if "expert" not in name},
        "vision_config": {"depth": 1, "out_hidden_size": text["hidden_size"]},
    }
    rehearse(
        Family(qwen, f"{ONLY_GRAPHS} --language-model-only --enable-lora").command(tmp_path),
        only="full",
    )


@rehearsed
@pytest.mark.known_bug("vllm_47971")
def test_vllm_47971_an_embedding_that_fills_the_context(rehearse, tmp_path):
    rehearse(
        Family(LLAMA, "--enforce-eager --runner pooling --convert embed").command(tmp_path),
        only="full",
    )


def with_a_wide_drafter(model):
    return Family(
        model | {"hidden_size": 2048, "head_dim": 128},
        "--tensor-parallel-size 2 -cc.cudagraph_mode=NONE",
        speculation={"method": "draft_model", "num_speculative_tokens": 1},
        drafter=model | {"hidden_size": 2560, "head_dim": 128},
        lengths="--max-model-len 512 --max-num-batched-tokens 8192",
    )


@rehearsed
@pytest.mark.known_bug("vllm_52023")
def test_vllm_52023_a_drafter_that_is_wider_than_its_target(rehearse, tmp_path):
    command = with_a_wide_drafter(LLAMA).command(tmp_path)
    rehearse(f"VLLM_DISABLE_COMPILE_CACHE=1 {command}", only="full")  # or it meets the next bug


@rehearsed
@pytest.mark.known_bug("vllm_wide_drafter_restart")
def test_vllm_wide_drafter_restart(rehearse, tmp_path):
    """The first start fills the compile cache. vLLM 0.36.0 keeps no such cache for Llama."""
    qwen = LLAMA | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    command = with_a_wide_drafter(qwen).command(tmp_path)
    for _ in range(2):
        rehearse(command, only="full")


@rehearsed
@pytest.mark.known_bug("vllm_43263")
def test_vllm_43263_mla_with_4_bit_weights(rehearse, tmp_path):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": ["lm_head", "re:.*mlp.gate$"],
        "config_groups": {"linear": {"targets": ["Linear"], "weights": weights}},
    }
    quantized = MLA | {"quantization_config": quantization}
    rehearse(Family(quantized, "--enforce-eager").command(tmp_path), only="full")


def hybrid_with_drafts(scheduling):
    flags = f"--enforce-eager --enable-prefix-caching {scheduling}"
    return Family(HYBRID_GDN, flags, speculation={"method": "mtp", "num_speculative_tokens": 2})


@rehearsed
@pytest.mark.known_bug("vllm_43559")
def test_vllm_43559_a_hit_on_a_state_from_mid_block(rehearse, tmp_path):
    rehearse(hybrid_with_drafts("--no-async-scheduling").command(tmp_path), only="miniature")


@rehearsed
@pytest.mark.known_bug("vllm_51571_race")
def test_vllm_51571_race_as_rows_move_after_accepted_drafts(rehearse, tmp_path):
    """With two rows, each request that arrives takes the place of another."""
    family = hybrid_with_drafts("--async-scheduling --max-num-seqs 2")
    rehearse(family.command(tmp_path), only="miniature")


@rehearsed
@pytest.mark.known_bug("vllm_49118")
def test_vllm_49118_an_abort_under_offloading(rehearse, tmp_path):
    flags = "--enforce-eager --kv-offloading-size 4 --disable-hybrid-kv-cache-manager"
    rehearse(Family(LLAMA, flags).command(tmp_path), only="miniature")


@rehearsed
@pytest.mark.known_bug("vllm_nixl_host_chunks")
def test_vllm_nixl_host_chunks_that_end_in_mid_block(rehearse, tmp_path):
    transfer = (
        '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_buffer_device": "cpu"}'
    )
    flags = f"--enforce-eager --block-size 64 --kv-transfer-config '{transfer}'"
    rehearse(Family(LLAMA, flags).command(tmp_path), only="miniature")


def serve_requests(rehearse, folder, tool_parser=None, flags=""):
    """Every miniature gets the kinds of request that meet these bugs."""
    tools = f"--enable-auto-tool-choice --tool-call-parser {tool_parser}" if tool_parser else ""
    rehearse(Family(LLAMA, f"--enforce-eager {tools} {flags}").command(folder), only="miniature")


@rehearsed
@pytest.mark.known_bug("vllm_48853")
def test_vllm_48853_a_prompt_that_ends_within_a_character(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path)


@rehearsed
@pytest.mark.known_bug("vllm_42474")
def test_vllm_42474_a_max_tokens_beyond_the_context(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path)


@rehearsed
@pytest.mark.known_bug("vllm_56556")
def test_vllm_56556_a_schema_of_two_parts(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path)


@rehearsed
@pytest.mark.known_bug("vllm_42403")
def test_vllm_42403_a_stop_token_within_json(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path)


@rehearsed
@pytest.mark.known_bug("vllm_53269")
def test_vllm_53269_a_streamed_call_that_is_cut_short(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path, "hermes")


@rehearsed
@pytest.mark.known_bug("vllm_39929")
def test_vllm_39929_a_strict_tool_beside_a_format(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path, "hermes")


@rehearsed
@pytest.mark.known_bug("vllm_format_masks_calls")
def test_vllm_format_masks_calls(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path, "hermes")


@rehearsed
@pytest.mark.known_bug("vllm_llama_streams_no_json")
def test_vllm_llama_streams_no_json(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path, "llama3_json")


@rehearsed
@pytest.mark.known_bug("vllm_38551")
def test_vllm_38551_a_drafter_reads_an_image_that_is_not_encoded(rehearse, tmp_path):
    drafter = EAGLE3 | {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    speculation = {"method": "eagle3", "num_speculative_tokens": 2}
    family = Family(VISION | {"num_hidden_layers": 4}, "--enforce-eager", speculation, drafter)
    rehearse(family.command(tmp_path), only="miniature")


@rehearsed
@pytest.mark.known_bug("vllm_51641")
def test_vllm_51641_a_stop_string_after_reasoning(rehearse, tmp_path):
    serve_requests(rehearse, tmp_path, flags="--reasoning-parser deepseek_r1")


@rehearsed
@pytest.mark.known_bug("vllm_40949")
def test_vllm_40949_concurrent_chats_with_tools(rehearse, tmp_path):
    """It is a race between two threads, which a long template makes likelier."""
    template = "{{ 'the river ' * 250 }}{{ messages[-1].content }}"
    serve_requests(rehearse, tmp_path, "hermes", f'--chat-template "{template}"')


@pytest.mark.known_bug("vllm_update_stop_text")
@pytest.mark.guard_engine(setups=both_ways(SYNC))
def test_vllm_update_stop_text(engine):
    stops = {"stop_token_ids": [7], "allowed_token_ids": [7]}
    engine.update("talk", 1, max_tokens=1)
    engine.update("talk", 1, max_tokens=2, include_stop_str_in_output=True, **stops)
