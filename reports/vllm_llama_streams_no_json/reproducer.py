"""Llama's tool parser drops a streamed answer that is a JSON object. It needs no GPU."""

import sys

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

WORDS = ["<|python_tag|>", '{"', "city", '": "', "Paris", '"}']
words = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "city"))
words.decoder = decoders.Fuse()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
new_parser = ParserManager.get_parser(tool_parser_name="llama3_json", enable_auto_tools=True)

answer, faults = "".join(WORDS[1:]), []
tool = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
for name, tools in (("with no tools", {}), ("with a tool", {"tools": [tool]})):
    chat = ChatCompletionRequest(messages=[], model="any", **tools)
    assert new_parser(tokenizer, chat.tools).parse(answer, chat, True)[1] == answer
    parser, text = new_parser(tokenizer, chat.tools), ""
    for token in range(1, len(WORDS)):
        is_last = token == len(WORDS) - 1
        if delta := parser.parse_delta(WORDS[token], [token], chat, [2], finished=is_last):
            text += delta.content or ""
    if text != answer:
        faults.append(f"{name}, the answer {answer} is streamed as {text!r}")
sys.exit("BUG: " + "; ".join(faults) if faults else 0)
