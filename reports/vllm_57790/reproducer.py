"""An update that turns logprobs on gets none, and prompt_logprobs raise. It needs no GPU."""

import sys

import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists, LogprobsTensors

front_end = OutputProcessor(None, collect_stats=False)
row = torch.tensor([[7, 7]]), torch.tensor([[-0.5, -0.5]]), torch.tensor([1])


def turn(name, **options):
    """Sends one chunk of a stream, and answers it with what the chunk asked the engine for."""
    params = SamplingParams(max_tokens=1, output_kind=RequestOutputKind.DELTA, **options)
    chunk = EngineCoreRequest(name, [5, 7], None, params, None, 0.0, None, None, None)
    chunk.resumable, chunk.external_req_id = True, name
    front_end.add_request(chunk, None)
    answer = EngineCoreOutput(name, [7], finish_reason=FinishReason.LENGTH)
    if params.prompt_logprobs:
        answer.new_prompt_logprobs_tensors = LogprobsTensors(*row)
    packed = LogprobsLists(*(each.numpy() for each in row), [0]) if params.logprobs else None
    return front_end.process_outputs([answer], packed_logprobs=packed).request_outputs[0]


control = turn("control", logprobs=1, prompt_logprobs=1)
assert control.outputs[0].logprobs
assert control.prompt_logprobs
faults = []
turn("a")
if not turn("a", logprobs=1).outputs[0].logprobs:
    faults.append("the second chunk got no logprobs")
turn("b")
try:
    turn("b", prompt_logprobs=1)
except AssertionError:
    faults.append("the second chunk's prompt_logprobs failed an assertion in the output processor")
sys.exit("BUG: " + "; ".join(faults) if faults else 0)
