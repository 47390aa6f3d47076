"""A miniature's encoders and poolers let faults show, with no server."""

import io
import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image

from engine_tests.families import FAMILIES, VISION
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.datatypes.model_configs import LLAMA
from pytest_vllm_guard.engine.miniature import architectures, checkpoints, tokenizer
from pytest_vllm_guard.engine.miniature.media import processors, sound_files
from pytest_vllm_guard.engine.miniature.media.poolers import Modules, Pooler
from pytest_vllm_guard.engine.miniature.reference import Reference
from pytest_vllm_guard.live.kinds import samples

FIXED_SIZE = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    **{"boi_token_index": 5001, "eoi_token_index": 5002, "image_token_index": 5003},
    "mm_tokens_per_image": 144,
    "text_config": {"model_type": "gemma3_text", "head_dim": 64, "vocab_size": 6000},
    "vision_config": {"model_type": "siglip_vision_model", "image_size": 672, "patch_size": 14},
}
MODELS = {
    "free": (VISION, "<|vision_start|><|image_pad|><|vision_end|>"),
    "fixed": (FIXED_SIZE, "<start_of_image>"),
}


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with changed_variables({"VLLM_GUARD_CACHE": str(tmp_path_factory.mktemp("cache"))}):
        yield


def fitted(config, folder, placeholders):
    checkpoint = checkpoints.build(config, None, None)
    words = tokenizer.build(str(folder), None, config, False)
    model = SimpleNamespace(model=str(folder), revision=None)
    served, _ = processors.folder_for(model, config, checkpoint, words, placeholders)
    assert len(transformers.AutoTokenizer.from_pretrained(served)) == 1024
    reference = Reference(checkpoint, torch.bfloat16, "auto", None)
    return processors.Processor(served, placeholders, {}), reference


def times_the_rounding(processor, reference, modality, one, other):
    """Says how far the other item moves the answer that follows some text."""
    rows = []
    for item in (one, other):
        read, inputs = processor.read(modality, [item])
        tokens = [*range(400, 420), *read, *range(500, 520)]
        inputs = processors.for_a_text(inputs, read, tokens)
        rows.append(reference.logprobs(tokens, len(tokens) - 8, **inputs))
    (exact, rounded), (wrong, _) = rows
    return (wrong - exact).abs().mean() / (rounded - exact).abs().mean()


@pytest.mark.parametrize("kind", MODELS)
def test_a_made_processor_fits_and_another_image_is_far_above_rounding(kind, tmp_path):
    config, placeholder = MODELS[kind]
    processor, reference = fitted(config, tmp_path, {"image": placeholder})
    one, other = (Image.open(io.BytesIO(samples.image(seed, 900, 700))) for seed in (1, 2))
    assert 16 <= len(processor.read("image", [one])[0]) <= 70
    assert times_the_rounding(processor, reference, "image", one, other) > 15


def test_another_sound_is_far_above_rounding(tmp_path):
    FAMILIES["audio"].command(tmp_path)
    processor, reference = fitted(FAMILIES["audio"].config, tmp_path / "model", {})
    one, other = (sound_files.samples_of(samples.sound(seed, 2.5)) for seed in (1, 2))
    assert processor.extractor.chunk_length == 3
    assert times_the_rounding(processor, reference, "audio", one, other) > 15


def modules_with(*names, **modes):
    files = {f"{name}/config.json": modes for name in names}
    files["modules.json"] = [{"path": name, "type": f"a.{name}"} for name in names]
    return Modules.read(files.get)


def pooler(task, modules=None, config=None, **given):
    own = SimpleNamespace(seq_pooling_type="CLS", use_activation=None)
    return Pooler(task, config or {}, modules or Modules(), SimpleNamespace(**given), own)


MEAN = {"pooling_mode_mean_tokens": True, "include_prompt": True}


@pytest.mark.parametrize(
    ("modules", "given", "expected"),
    [
        (Modules(), {}, [0.6, 0.8]),
        (modules_with("Pooling", **MEAN), {}, [0.0, 2.0]),
        (modules_with("Pooling", "Normalize", **MEAN), {}, [0.0, 1.0]),
        (modules_with("Pooling", **MEAN), {"seq_pooling_type": "LAST"}, [-3.0, 0.0]),
        (Modules(), {"use_activation": False}, [3.0, 4.0]),
        (Modules(), {"dimensions": 1}, [1.0]),
    ],
)
def test_a_flag_comes_before_the_files_and_those_before_the_default(modules, given, expected):
    states = torch.tensor([[3.0, 4.0], [-3.0, 0.0]])
    assert pooler("embed", modules, **given).embedding(states).tolist() == [pytest.approx(expected)]


@pytest.mark.parametrize(
    ("config", "logits", "expected"),
    [
        ({}, [0.0], [0.5]),
        ({}, [1.0, 1.0, 1.0, 1.0], [0.25] * 4),
        ({"problem_type": "multi_label_classification"}, [0.0] * 3, [0.5] * 3),
        ({"problem_type": "regression"}, [7.0], [7.0]),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.Identity"}, [7.0], [7.0]),
    ],
)
def test_a_classifier_has_the_activation_that_its_config_names(config, logits, expected):
    assert pooler("classify", config=config).scores(torch.tensor([logits])).tolist() == [expected]


def test_a_pooling_that_the_reference_lacks_is_our_gap():
    with pytest.raises(NotChecked, match="cannot pool"):
        pooler("embed", modules_with("Pooling", pooling_mode_max_tokens=True))
    with pytest.raises(NotChecked, match="lacks sentence-transformers' LSTM"):
        modules_with("LSTM")


def test_a_modules_path_is_never_one_that_a_file_gave(tmp_path):
    files = {"modules.json": [{"path": "../up", "type": "a.Dense"}]}
    (folder := tmp_path / "model").mkdir()
    Modules.read(files.get).write(folder, 4)
    assert list(tmp_path.iterdir()) == [folder]
    assert json.loads((folder / "0_Dense" / "config.json").read_text())["out_features"] == 4


def test_each_patch_of_idefics_has_its_own_position_in_every_transformers():
    tower = {"image_size": 128, "patch_size": 16, "hidden_size": 128, "num_attention_heads": 2}
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3"}
    config |= {"text_config": LLAMA | {"pad_token_id": 2}, "vision_config": tower}
    model = architectures.load(checkpoints.build(config, None, None).plain)
    embeddings, seen = model.model.vision_model.embeddings, []
    embeddings.position_embedding.register_forward_pre_hook(lambda _, ids: seen.append(ids[0]))
    embeddings(torch.zeros(1, 3, 128, 128), torch.ones(1, 8, 8, dtype=torch.bool))
    assert seen[0].tolist() == [list(range(64))]
