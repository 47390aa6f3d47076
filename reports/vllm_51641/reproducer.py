"""With a stop string, a stream's reasoning leaks into its answer. It needs no GPU."""

import sys

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

WORDS = ["Ask.", "<think>", "Let me", " see.", "</think>", "It is", " a house."]
words = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "Ask."))
words.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)


def streamed(stop):
    """Joins the detokenizer and the parser as the chat endpoint does, a token at a time."""
    chat = ChatCompletionRequest(messages=[], model="any", stream=True, stop=stop)
    params = SamplingParams(stop=stop)
    request = EngineCoreRequest("a", [0], None, params, None, 0.0, None, None, None)
    detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
    parser = ParserManager.get_parser(reasoning_parser_name="deepseek_r1")(tokenizer)
    reasoning = content = ""
    for token in range(1, len(WORDS)):
        is_last = token == len(WORDS) - 1
        detokenizer.update([token], False)
        text = detokenizer.get_next_output_text(is_last, delta=True)
        if delta := parser.parse_delta(text, [token], chat, [0], finished=is_last):
            reasoning += delta.reasoning or ""
            content += delta.content or ""
    return reasoning, content


right = ("Let me see.", "It is a house.")
assert streamed([]) == right
for stop in ("NO", "NEVER", "NEVER SAID HERE", "NEVER SAID" * 9):
    if (got := streamed([stop])) != right:
        sys.exit(f"BUG: with the stop string {stop!r}, reasoning and content are {got}")
