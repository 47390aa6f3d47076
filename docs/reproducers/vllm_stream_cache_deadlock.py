"""Two streams outgrow the KV cache together, and wait for ever. Usage: python THIS MODEL"""

import asyncio
import sys

from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM


async def talk(llm, name, token, answered):
    async def chunks():
        yield StreamingInput({"prompt_token_ids": [token] * 60})
        while len(answered) < 2:
            await asyncio.sleep(0.1)
        yield StreamingInput({"prompt_token_ids": [token] * 50})

    options = SamplingParams(max_tokens=1, ignore_eos=True, output_kind=RequestOutputKind.DELTA)
    async for _ in llm.generate(chunks(), options, name):
        answered.add(name)


async def main(model):
    cache = {"max_model_len": 128, "block_size": 16, "num_gpu_blocks_override": 10}
    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model, enforce_eager=True, **cache))
    answered = set()
    try:
        both = asyncio.gather(talk(llm, "a", 5, answered), talk(llm, "b", 6, answered))
        await asyncio.wait_for(both, 30)
    except asyncio.TimeoutError:
        await llm.check_health()
        return f"BUG: {sorted(answered)} got a first answer and no second; the health check passes"
    finally:
        llm.shutdown()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1])))
