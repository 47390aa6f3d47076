"""An update's include_stop_str_in_output is ignored. It needs no GPU."""

import sys

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from vllm import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor

words = Tokenizer(models.WordLevel({"ask": 0, "answer": 1, "STOP": 2}, unk_token="ask"))
front_end = OutputProcessor(PreTrainedTokenizerFast(tokenizer_object=words), collect_stats=False)


def turn(name, **options):
    """Sends one chunk of a stream, and returns the text once the engine has answered it."""
    params = SamplingParams(stop_token_ids=[2], **options)
    chunk = EngineCoreRequest(name, [0], None, params, None, 0.0, None, None, None)
    chunk.resumable, chunk.external_req_id = True, name
    front_end.add_request(chunk, None)
    answer = EngineCoreOutput(name, [1, 2], finish_reason=FinishReason.STOP, stop_reason=2)
    return front_end.process_outputs([answer]).request_outputs[0].outputs[0].text


assert turn("control", include_stop_str_in_output=True).endswith("STOP")
assert not turn("talk").endswith("STOP")
if not (text := turn("talk", include_stop_str_in_output=True)).endswith("STOP"):
    sys.exit(f"BUG: the second chunk asked for its stop token's text, and got {text!r}")
