"""Reads from an exception's frames in which process and at which stage it was raised."""

from __future__ import annotations

import re

from pytest_vllm_guard.triage.tracebacks import Raised

ENGINE_PROCESS = re.compile("EngineCore|Worker")
_ENGINE_LOOPS = {
    *("run_engine_core", "run_busy_loop", "worker_busy_loop", "worker_main", "_execute_worker_rpc"),
    *("run_mp_engine", "run_engine_loop", "engine_step", "_run_worker_process"),
}
"""An exception that passes one of these functions has ended the engine."""
_OF_A_START = re.compile(
    r" in (from_engine_args|from_vllm_config|create_\w+_config|build_async_engine_client\w*"
    r"|validate_parsed_serve_args|init_app_state|wait_for_engine_startup|wait_for_ready"
    r"|_init_executor|init_device|load_model|_initialize_kv_caches|determine_available_memory"
    r"|determine_num_available_blocks|profile_run|initialize_from_config|compile_or_warm_up_model"
    r"|capture_model|warmup_kernels|kernel_warmup)$"
    r"|(engine/core|entrypoints/llm)\.py in _*init_*$| in <module>\Z"
    r"|(bin/vllm|cli/main\.py|api_server\.py) in (<module>|main)\n\S+ in <module>$",
    re.MULTILINE,
)
_OF_A_STEP = {
    *("run_busy_loop", "run_engine_loop", "process_input_sockets", "step", "step_with_batch_queue"),
    *("execute_model", "sample_tokens", "output_handler", "generate"),
}
_OF_A_TEARDOWN = re.compile(r" in (_?shutdown\w*|close|cleanup\w*|destroy_\w+|__del__)$", re.M)
_PLUMBING = re.compile(r"(^|/)(asyncio|uvloop|uvicorn|zmq|multiprocessing)/|shm_broadcast\.py")
_REQUEST_FILES = ("starlette/", "fastapi/", "uvicorn/protocols/", "vllm/entrypoints/")
_HANDLERS = re.compile(
    r"^(starlette/|vllm/entrypoints/\S*serving|vllm/\S*tool_parser)\S* in (?!_*init)", re.M
)
_REFUSES = re.compile(r"(Value|NotImplemented|Assertion|VLLMValidation|ArgumentType)Error\b")
_IS_PYTHONS_OWN = re.compile(
    r"values to unpack|invalid literal|is not in list|empty sequence|argument is empty|zip\(\)"
)


def is_of_a_start(raised: Raised) -> bool | None:
    """This is False for a step of a running engine, and None if the frames do not show."""
    if _OF_A_START.search(raised.stack):
        return True
    return False if any(function in _OF_A_STEP for _, function in raised.frames) else None


def has_ended_its_process(raised: Raised) -> bool:
    """Python prints an uncaught error with no level, from the program's first frame on."""
    if any(function in _ENGINE_LOOPS for _, function in raised.frames):
        return True
    file, function = raised.frames[0] if raised.frames else ("", "")
    is_a_program = file.startswith(("/", "vllm/entrypoints/")) or file.endswith("bin/vllm")
    is_a_program &= function == "<module>"
    return raised.line.level is None and (is_a_program or function == "_run_module_as_main")


def is_vllms(raised: Raised) -> bool:
    """A plugin's package counts too, such as vllm_ascend."""
    return bool(re.search(r"^vllm|bin/vllm in ", raised.stack, re.M)) or is_the_engines(raised)


def is_of_a_workers_step(raised: Raised) -> bool:
    return "Worker" in (raised.line.process or "") and " in execute_model" in raised.stack


def is_the_engines(raised: Raised) -> bool:
    return bool(ENGINE_PROCESS.match(raised.line.process or ""))


def is_a_requests(raised: Raised) -> bool:
    if is_the_engines(raised) or has_ended_its_process(raised):
        return False
    is_in_a_handler = any(file.startswith(_REQUEST_FILES) for file, _ in raised.frames)
    return is_in_a_handler or (raised.line.process or "").lower().startswith("apiserver")


def is_in_a_handler(raised: Raised) -> bool:
    """Says whether the frames alone show that it was raised for a request."""
    is_the_servers = not (is_the_engines(raised) or has_ended_its_process(raised))
    return is_the_servers and bool(_HANDLERS.search(raised.stack))


def is_of_a_teardown(raised: Raised) -> bool:
    """Says whether a process was cleaning up, or waiting for one that may have gone."""
    if is_of_a_start(raised):
        return False
    return bool(_OF_A_TEARDOWN.search(raised.stack) or _PLUMBING.search(raised.where))


def is_a_refusal(raised: Raised) -> bool:
    """Says whether vLLM's own code raised it on purpose, as opposed to tripping over something."""
    if not raised.where.startswith("vllm/"):
        return False
    if raised.statement.startswith(("raise ", "assert ")):
        return True
    return bool(_REFUSES.match(raised.message)) and not _IS_PYTHONS_OWN.search(raised.message)
