"""An update's structured output is ignored. Usage: python THIS MODEL"""

import asyncio
import sys

from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM


def options(**more):
    return SamplingParams(temperature=0, max_tokens=1, output_kind=RequestOutputKind.DELTA, **more)


async def chunks():
    yield StreamingInput({"prompt_token_ids": [5, 6, 7]})
    only_t100 = StructuredOutputsParams(regex="t100")
    yield StreamingInput({"prompt_token_ids": [8]}, options(structured_outputs=only_t100))


async def main(model):
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model, enforce_eager=True, max_model_len=128))
    try:
        outputs = [output async for output in llm.generate(chunks(), options(), "a")]
        second = llm.get_tokenizer().decode(outputs[-1].outputs[0].token_ids[-1:])
    finally:
        llm.shutdown()
    return None if "t100".startswith(second) else f"BUG: {second!r} does not start 't100'"


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1])))
