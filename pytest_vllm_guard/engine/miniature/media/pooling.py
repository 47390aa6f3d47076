"""Asks a pooling model for embeddings, classes and scores."""

from __future__ import annotations

import functools
import itertools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.engines import Action
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked
from pytest_vllm_guard.engine.miniature import architectures, fitting, shrinking, widths
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.engine.miniature.comparison import Answer, Logprobs
from pytest_vllm_guard.engine.miniature.media import processors
from pytest_vllm_guard.engine.miniature.media.base import Judged, Media, folder_beside, text_of_size
from pytest_vllm_guard.engine.miniature.media.player import MediaPlayer
from pytest_vllm_guard.engine.miniature.media.poolers import Modules, Pooler
from pytest_vllm_guard.engine.miniature.reference import Reference
from pytest_vllm_guard.engine.miniature.tokenizer import Tokenizer
from pytest_vllm_guard.engine.workloads.workload import Part
from pytest_vllm_guard.live.kinds import vectors

_HEAD = re.compile(r"(For(CausalLM|SequenceClassification)|LMHeadModel)$")
_PATHS = {"embed": "/v1/embeddings", "classify": "/classify"}
_SPECIAL_TOKENS = 8  # a tokenizer adds at most so many


class Pooling(Media):
    generates_from_text = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not architectures.is_known(self.config):
            raise NotChecked("transformers lacks this pooling model, so it has no reference")
        model, own, given = self._model, self.config, self._options.pooler_config
        self._names, name = own["architectures"], own["architectures"][0]
        self.markers = own.get("classifier_from_token") or []
        task = getattr(given, "task", None) or _task_of(name, model.convert_type)
        if task not in (*_PATHS, "token_embed", "token_classify"):
            raise NotChecked(f"the reference cannot pool for the task {task}")
        if task == "classify" and _HEAD.search(name):  # the checkpoint has one head or the other
            head = "ForCausalLM" if self.markers else "ForSequenceClassification"
            self.config = own | {"architectures": [_HEAD.sub(head, name)]}
        self._modules = Modules.read(functools.partial(fitting.file_of, model))
        self._pooler = Pooler(task, own, self._modules, given, model.pooler_config)

    def fit(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[str]:
        small = json.loads((checkpoint.folder / "config.json").read_text())
        width = widths.size_of(shrinking.text_of(small), widths.WIDTHS) or 0

        def write(folder: Path) -> None:
            (folder / "config.json").write_text(json.dumps(small | {"architectures": self._names}))
            processors.copy_tokenizer(tokenizer.folder, folder, self.config, None)
            self._modules.write(folder, width)

        inputs = self._names, self._modules, tokenizer.folder
        self._serve_from(folder_beside(checkpoint, inputs, write))
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer.folder)
        self._template = seams.get("start.load_template")(self._options.chat_template)
        if (given := self._options.pooler_config) and (given.dimensions or 0) > width:
            given.dimensions = width
        self._config = self._lacks.configure().model_config
        return super().fit(checkpoint, tokenizer)

    def serve(self, player: MediaPlayer, draws: random.Random) -> Judged:
        self._draws, self._server = draws, player.server
        self._numbers = itertools.count()
        self._asked: dict[str, list[tuple[str, ...]]] = {}
        """For each number or row of its reply, a request has a text, or a query and a document."""
        player.play_parts(self._parts())
        answers = [
            each
            for part, call in player.played
            for each in self._answers(part, call.name, *call.replies)
        ]
        # Rounding moves a likeness of two embeddings far less than it moves their values.
        for is_likeness in (False, True):
            if alike := [each for each in answers if ("other" in each.inputs) == is_likeness]:
                yield "pooling", alike

    def _parts(self) -> Iterator[Part]:
        limits, draws, task = self._server.limits, self._draws, self._pooler.task
        room = limits.length - _SPECIAL_TOKENS
        room //= 2 if self._template else 1
        sizes = [1, 2, 9, 30, limits.chunk // 3, min(limits.chunk + 9, room)]
        first = self._texts([20])
        yield Part("a text that repeats", [[self._plain(first)], [self._plain(first)]])
        crowd = [self._plain(self._texts(draws.sample(sizes, 4)), each) for each in (False, True)]
        yield Part("texts that share steps", [[*crowd, Action("step"), self._plain(first * 2)]])
        (shared,) = self._texts([room // 2])
        alike = [f"{shared} {each}" for each in self._texts([1, 5, room // 4])]
        yield Part("texts with one prefix", [[self._plain(alike[:1])], [self._plain(alike)]])
        yield Part("the longest context", [[self._plain(self._texts([room]))]])
        if task == "classify":  # it has few numbers for a text, and limits need many
            yield Part(
                "many short texts", [[self._plain(self._texts(draws.choices(range(2, 20), k=40)))]]
            )
        labels = getattr(self._config.hf_config, "num_labels", 0)
        if task == "embed" or (task == "classify" and labels == 1):
            lengths = [draws.choice((1, 4, 9, 30, room // 2)) for _ in range(24)]
            queries, documents = self._texts([3, 12]), self._texts(lengths)
            waves = [[self._scores("/v1/score", queries[0], documents[:12])]]
            waves += [[self._scores("/v1/rerank", queries[1], documents[12:])]]
            yield Part("scores and a reranking", waves)

    def _texts(self, sizes: list[int]) -> list[str]:
        return [text_of_size(self._tokenizer, size, self._draws) for size in sizes]

    def _post(self, path: str, body: Any, texts: list[tuple[str, ...]], count: int) -> Action:
        self._asked[name := f"texts{next(self._numbers)}"] = texts
        return Action("post", (name, path, body | {"model": self._server.model}, count))

    def _plain(self, texts: list[str], is_packed: bool = False) -> Action:
        task, body = self._pooler.task, dict[str, Any](input=texts)
        body |= {"encoding_format": "base64"} if is_packed and task == "embed" else {}
        body |= {} if task in _PATHS else {"task": task}
        return self._post(_PATHS.get(task, "/pooling"), body, [(t,) for t in texts], len(texts))

    def _scores(self, path: str, query: str, documents: list[str]) -> Action:
        """How many requests an embedding model makes of them differs between releases."""
        count = len(documents) if self._pooler.task == "classify" else 0
        pairs: list[tuple[str, ...]] = [(query, each) for each in documents]
        return self._post(path, vectors.scoring(path, query, documents), pairs, count)

    def _answers(self, part: str, name: str, reply: Any) -> Iterator[Answer]:
        asked = self._asked[name]
        encoded = [self._encoded(*each) for each in asked]
        counted, ours = reply["usage"], sum(len(each["input_ids"]) for each in encoded)
        theirs = counted.get("prompt_tokens", counted["total_tokens"])
        if theirs != ours and "other" not in encoded[0]:
            raise NotChecked(f"vLLM made {theirs} tokens of texts in which we count {ours}")
        outputs = vectors.outputs_in(reply, len(asked))
        for number, (inputs, rows) in enumerate(zip(encoded, outputs, strict=True)):
            tables = [dict(enumerate(row)) for row in rows]
            inputs["is_pair"] = len(asked[number]) == 2
            inputs["shape"] = len(rows), len(rows[0])
            tokens = inputs.pop("input_ids")
            yield Answer(part, f"{name}.{number}", tokens, tables, inputs, is_pooled=True)

    def _encoded(self, text: str, document: str | None = None) -> dict[str, Any]:
        """A cross-encoder reads both texts at once, and an embedding model reads each alone."""
        if document is not None and self._pooler.task == "embed":
            return self._encoded(text) | {"other": self._encoded(document)["input_ids"]}
        if document is not None and self._template:
            turns = [{"role": "query", "content": text}, {"role": "document", "content": document}]
            render = self._tokenizer.apply_chat_template
            text, document = render(turns, chat_template=self._template, tokenize=False), None
        elif document is not None and not self._config.use_sep_token:
            text, document = text + document, None
        encoded = self._tokenizer(text, document)
        types = encoded.get("token_type_ids") or ()
        has_types = any(types) and self.config.get("type_vocab_size", 0) > 1
        inputs = {"token_type_ids": torch.tensor([types], device="cpu")} if has_types else {}
        return {"input_ids": encoded["input_ids"], **inputs}

    def expected_by(self, reference: Reference) -> Logprobs:
        def expected(
            tokens: list[int], _: int, shape: Any, other: Any = None, **inputs: Any
        ) -> Any:
            both = self._outputs(reference, tokens, inputs)
            if other:
                pairs = zip(both, self._outputs(reference, other, {}), strict=True)
                both = [torch.cosine_similarity(*pair)[None] for pair in pairs]
            if both[0].shape != shape:
                message = f"an output has the shape {shape}, and not {tuple(both[0].shape)}"
                raise CheckFailed("answers", message, "shape")
            return both

        if self.config.get("is_causal") is False:
            starts = (reference.outputs([20, last], headless=True)[0][0] for last in (21, 22))
            if torch.equal(*starts):
                raise NotChecked(
                    "this transformers cannot make a decoder's attention bidirectional"
                )
        return expected

    def _outputs(self, reference: Reference, tokens: list[int], inputs: Any) -> list[Any]:
        pooler, head = self._pooler, self._linear_head(reference.model)
        is_scored = inputs.pop("is_pair", False) or not seams.find("media.activation_of_classes")
        is_embedding = pooler.task.endswith("embed")
        both = reference.outputs(tokens, headless=is_embedding or head is not None, **inputs)
        if is_embedding:
            return [pooler.embedding(each) for each in both]
        if head is not None:
            return [pooler.scores(pooler.pooled(each) @ head.T, is_scored) for each in both]
        return [pooler.scores(torch.atleast_2d(each), is_scored) for each in both]

    def _linear_head(self, model: Any) -> torch.Tensor | None:
        """A decoder's classifier follows any pooling. Some are made of its logits for words."""
        if self.markers:
            rows = model.get_output_embeddings().weight
            rows = rows[self._tokenizer.convert_tokens_to_ids(self.markers)]
            is_difference = len(rows) == 2 and self.config.get("method") != "no_post_processing"
            return rows[1:] - rows[:1] if is_difference else rows
        score: Any = getattr(model, "score", None)
        return score.weight if isinstance(score, torch.nn.Linear) and score.bias is None else None


def _task_of(architecture: str, conversion: str) -> str:
    if architecture.endswith("ForTokenClassification"):
        return "token_classify"
    is_classifier = architecture.endswith("ForSequenceClassification") or conversion == "classify"
    return "classify" if is_classifier and conversion != "embed" else "embed"
