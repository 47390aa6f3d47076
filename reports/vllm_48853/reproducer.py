"""The answer repeats a prompt that ends within a character. It needs no GPU."""

import sys

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

every_byte = {f"<0x{byte:02X}>": byte for byte in range(256)}
of_bytes = Tokenizer(models.BPE(every_byte, [], byte_fallback=True))
of_bytes.decoder = decoders.ByteFallback()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=of_bytes)

tokens = list("The prompt. \u65e5!".encode())
prompt, answer = tokens[:-2], tokens[-2:]  # the cut is before the last of a character's 3 bytes
request = EngineCoreRequest("a", prompt, None, SamplingParams(), None, 0.0, None, None, None)
detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)
for token in answer:
    detokenizer.update([token], False)
if (text := detokenizer.get_next_output_text(True, False)) != "\u65e5!":
    sys.exit(f"BUG: an answer of two bytes has the text {text!r}")
