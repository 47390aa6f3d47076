"""The lines by which a log shows a server's start, progress and end, from vLLM 0.8 on.

Each pattern suits both RE2 and Python. Those that name a cause are in families.toml.
"""

VERSION = r"(?:vLLM (?:API )?server version |LLM engine \(v|  version )(\d{1,9}\.\d{1,9}\.\d{1,9})"
LAUNCH = r"non-default args: |args: Namespace\("
ENGINES_START = "LLM engine (v"
MILESTONE = r"Starting to load model|Model loading took|GPU KV cache size|init engine \(profile"
READY = "Application startup complete"
SERVED = r"POST /\S+ HTTP/1.1\S* 200"
STATISTICS = r"Avg prompt throughput: "
NO_TOKENS = STATISTICS + r"0\.0 tokens/s, Avg generation throughput: 0\.0 tokens/s, Running: [1-9]"
WAITS_FOR_WORKERS = "No available shared memory broadcast block found in"

STOP = (
    r"API server: shutdown triggered|Shutting down FastAPI HTTP server|trigger received signal="
    r"|KeyboardInterrupt|CANCELLED AT \S+ \*\*\*"
)
"""Somebody has asked the server to stop."""
END = r"INFO: +Shutting down"

FATAL = (
    r"EngineCore (?:encountered a fatal error|hit an exception|output handler hit an error)"
    r"|WorkerProc (?:hit an exception|failed)|EngineCore failed to start"
    r"|Engine background task failed|Exception in worker \S+ while processing method"
    r"|Error executing method .*This might cause deadlock|Application startup failed"
)
DEATH = (
    r"died unexpectedly|died(?:,| with) exit code|Engine process \(pid \d+\) died"
    r"|engine core exited unexpectedly"
)
WRAPPER = (
    r"EngineDeadError|output_handler failed|Engine core initialization failed"
    r"|WorkerProc initialization failed|Engine process failed to start|[Gg]ot fatal signal from"
    r"|Engine is already dead|[Ee]ngine has failed, terminating"
    r"|Engine loop (?:has died|is not running)|Background loop has errored|CRITICAL \d"
)
ENDING = (
    r"\b[Kk]illed\b|exited with (?:exit )?code [1-9]|[Ee]xit [Cc]ode: +[1-9]"
    r"|Main process exited, code=|Illegal instruction|Fatal Python error"
)
"""A shell or a supervisor may report a process's end with these words. `IS_ENDING` decides."""
IS_ENDING = (
    r"^\s*Killed\s*$|\b\d+ Killed\b|^(?:\[\d+\][\s+-]+\d* ?|zsh: )[Kk]illed\b|task \d+: Killed"
    r"|exited with (?:exit )?code (?!13[0]|143)[1-9]|^\s*Exit Code: +(?!130|143)[1-9]"
    r"|Main process exited, code=(?!killed, status=(?:15|2)/|exited, status=(?:0|130|143)\b)"
    r"|Illegal instruction|Fatal Python error"
)
IS_SIGKILL = r"code:? (?:-9|137)\b|\b[Kk]illed\b(?!, status)|status=9/|Exit Code: +137"

ECHO = (
    f"{WRAPPER}|^(?:TimeoutError$|SystemExit|CancelledError|EOFError|BrokenPipeError|ZMQError"
    r"|ExceptionGroup|BaseExceptionGroup)|: cancelled$|Executor failed|Worker failed with error"
    r"|Connection (?:closed|reset) by peer"
)
"""The other processes raise these errors once one of them has died."""

ENGINE_LOOPS = {
    *("run_engine_core", "run_busy_loop", "worker_busy_loop", "worker_main"),
    *("run_mp_engine", "run_engine_loop", "engine_step", "_run_worker_process"),
}
"""An exception that passes one of these functions has ended the engine."""
SERVING_LOOPS = {"run_busy_loop", "run_engine_loop", "process_input_sockets"}
REQUEST_FILES = ("starlette/", "fastapi/", "uvicorn/protocols/", "vllm/entrypoints/")
