"""A cut tokenizer must read and write text as the whole one does."""

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from pytest_vllm_guard.engine.miniature import shrinking, tokenizer
from pytest_vllm_guard.engine.miniature.tokenizer import parsers

WORDS = [a + b + c for a in "bdfgklmnprst" for b in ("a", "e", "ou", "ir") for c in "bdfgklmnprst"]
TEXT = " ".join(a + b for a in WORDS[::3] for b in WORDS[::23]) + " the river, é"
TEMPLATE = "{% for m in messages %}<spare_90>{{ m.content }}</s>{% endfor %}"


def whole_of(kind):
    if kind == "BPE":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, letters = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=letters)
        backend.train_from_iterator([TEXT], trainer)
    elif kind == "WordPiece":
        pieces = dict.fromkeys(["<unk>", *TEXT.replace(" ", ""), *TEXT.split()])
        pieces |= dict.fromkeys(f"##{letter}" for letter in TEXT.replace(" ", ""))
        ids = {piece: number for number, piece in enumerate(pieces)}
        backend = Tokenizer(models.WordPiece(ids, unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    else:
        pieces = dict.fromkeys([*"▁" + TEXT.replace(" ", ""), *(f"▁{w}" for w in TEXT.split())])
        scored = [(piece, -1.0) for piece in (*pieces, "<unk>")]
        backend = Tokenizer(models.Unigram(scored, unk_id=len(pieces)))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.add_special_tokens(["<s>", "</s>", *(f"<spare_{n}>" for n in range(2000))])
    backend.add_tokens(["<think>"])
    first = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_GUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


@pytest.mark.parametrize("kind", ["BPE", "WordPiece", "Unigram"])
def test_a_cut_tokenizer_matches_the_shrunken_config(tmp_path, kind):
    whole = whole_of(kind)
    whole.save_pretrained(tmp_path / "whole")
    config = {"bos_token_id": whole.bos_token_id, "eos_token_id": whole.eos_token_id}
    built = tokenizer.build(str(tmp_path / "whole"), None, config, False)
    small = transformers.AutoTokenizer.from_pretrained(built.folder)
    assert built.is_own, built.differs
    assert sorted(small.get_vocab().values()) == list(range(shrinking.VOCABULARY))
    assert (small.bos_token_id, small.eos_token_id) == (0, 1)
    assert built.ids[whole.eos_token_id] == 1
    assert small.chat_template == TEMPLATE
    assert {"<spare_90>", "<think>"} <= small.get_vocab().keys()
    assert "<spare_91>" not in small.get_vocab()
    text = f"<think> {TEXT[-300:-3]}</s>" + (" 𝄞日" if kind == "BPE" else "")
    assert small.decode(small.encode(text)) == whole.decode(whole.encode(text))
    assert len(small.encode("the river")) == len(whole.encode("the river"))


@pytest.mark.parametrize("content", [None, "{"])
def test_a_model_with_no_usable_tokenizer_gets_a_new_one(tmp_path, content):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    config = {"eos_token_id": [70_000, 9], "image_token_id": 80_000}
    built = tokenizer.build(str(tmp_path), None, config, False, markers=["<think>"])
    small = transformers.AutoTokenizer.from_pretrained(built.folder)
    assert not built.is_own
    assert "a small one of our own" in built.differs[0]
    assert small.convert_ids_to_tokens([0, 1, 2]) == ["<|eos_0|>", "<|eos_1|>", "<|image_2|>"]
    assert small.eos_token_id == 0
    assert len(small.encode("<think>")) == 1
    assert small.decode(small.encode("the 𝄞 river")) == "the 𝄞 river"


def test_a_parser_shows_which_tokens_it_needs():
    def parser(words):
        vocabulary = words.get_vocab()
        if "<a>" not in vocabulary or vocabulary.get("</a>") is None:
            raise RuntimeError
        return vocabulary["<b>"]

    assert parsers.markers_of({"tool": parser}) == ["<a>", "</a>", "<b>"]
