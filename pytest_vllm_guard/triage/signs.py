"""The lines by which a log shows a server's start, progress and end, from vLLM 0.8 on.

Each pattern suits both RE2 and Python. Those that name a cause are in families.toml.
"""

VERSION = (
    r"(?:vLLM (?:API )?server version |LLM engine \(v|Launching vLLM \(v|  version )"
    r"(\d{1,9}\.\d{1,9}\.\d{1,9})"
)
HEADLESS = r"Launching vLLM \(v\S+ headless|Launching \d+ data parallel engine.s. in headless mode"
LAUNCH = r"non-default args: |args: Namespace\("
IMPORTED = r"Automatically detected platform"
"""Older releases log this first, as does each process that they spawn."""
NEVER_BEGAN = (
    r"(?:vllm|serve|\.py): error: |(?:vllm|python[\d.]*): (?:command )?not found"
    r"|python[\d.]*: (?:No module named .?vllm|Error while finding module|can.t open file)"
    r"|exec (?:format error|failed)|executable file not found"
)
"""A shell, the interpreter or the parser refused the command."""
ENGINES_START = "LLM engine (v"
ENGINE_IS_UP = r"init engine \(profile|Graph capturing finished"
MILESTONE = (
    r"Starting to load model|Loading weights took|Model loading took|torch\.compile t(?:akes|ook)"
    rf"|GPU KV cache size|{ENGINE_IS_UP}"
)
# The second form of each of these is the Rust front end's.
READY = r"Application startup complete|(?:OpenAI|gRPC) server is ready to accept requests"
GENERATED = r"Processed prompts: 100%"
"""A script that uses vLLM as a library has finished a batch."""
SERVED = (
    rf"POST /\S+ HTTP/1.1\S* 200|method=POST (?:uri|path)=\S+ version=\S+ status=200|{GENERATED}"
)
STATISTICS = r"Avg prompt t(?:hrough)?put: "
NO_TOKENS = (
    STATISTICS + r"0\.0 tok(?:en)?s/s, Avg generation t(?:hrough)?put: 0\.0 tok(?:en)?s/s, "
    r"(?:Reqs )?Running: [1-9]"
)
UNWELL = r"GET /health HTTP/1.1\S* 5|/health\S? version=\S+ status=5"
WELL = r"GET /health HTTP/1.1\S* 200|/health\S? version=\S+ status=200"
WATCHDOG = r"\[Watchdog\](?:Dumped stack to .* due to feed timeout|Failed to dump stack)"
"""vLLM also dumps its stacks when it is told to stop."""
LOST_ITS_HEAD = r"maybe TCPStore server has shut down too early"

WAITS_FOR_WORKERS = "No available shared memory broadcast block found in"
WAITS = {
    WAITS_FOR_WORKERS: 60,
    r"Waiting for creating a placement group": 60,
    r"Waiting for READY message from DP Coordinator": 10,
    r"Waiting for \d+ local, \d+ remote core engine proc.s. to connect": 10,
    r"core engine proc.s. to start|Waiting for output from MQLLMEngine": 2,  # a load takes long
    r"\[c10d\] (?:The client socket has|TCP client failed|waitForInput)": 60,
    r"vLLM is using nccl==|Found nccl from |world_size=\d+ rank=\d+ local_rank=": 0,
    r"(?:generating|reading) GPU P2P access cache|Worker ready; awaiting tasks": 0,
    r"Started a local Ray instance|Connected to Ray cluster|DP group leader: ": 0,
}
"""A start waits for other processes after these lines. Each stands for about so many seconds."""
NOTICE = r"INFO \d\d-\d\d "

ENGINES_STOP = (
    r"(?:\[shutdown\] EngineCore: trigger received signal=|Shutdown initiated \(timeout=)"
)
CANCELLED = r"CANCELLED AT \S+ (?:DUE to SIGNAL \w+ )?\*\*\*"
STOP = (
    r"(?:\[shutdown\] )?API server: shutdown triggered|Shutting down FastAPI HTTP server"
    rf"|received shutdown signal \(|Received KeyboardInterrupt|{ENGINES_STOP}|{CANCELLED}"
    r"|KeyboardInterrupt(?::|\s*$|\r|\n|\\n)"
)
"""Somebody has asked the server to stop."""
END = r"INFO: +Shutting down"

AN_EXCEPTION = r"(?:Error|Exception): "
SEE_ABOVE = r"[Cc]heck the logs"
FAILED_START = r"failed to start|initialization failed|Application startup failed"
FATAL = (
    r"EngineCore (?:encountered a fatal error|hit an exception|output handler hit an error)"
    r"|WorkerProc (?:hit an exception|failed)|EngineCore failed to start"
    r"|Engine background task failed|Exception in worker \S+ while processing method"
    r"|Error executing method .*This might cause deadlock|Application startup failed"
)
DEATH = (
    r"died unexpectedly|died(?:,| with) exit code|Engine process \(pid \d+\) died"
    r"|engine core exited unexpectedly|headless engine exited|ActorDiedError: "
)
AT_A_SCRIPTS_EXIT = r"died unexpectedly, shutting down client|died, exit code: -15|unexpectedly;"
"""vLLM also reports these deaths when a script that uses it as a library ends well."""
WRAPPER = (
    r"EngineDeadError|output_handler failed|Engine core initialization failed"
    r"|WorkerProc initialization failed|Engine process failed to start|[Gg]ot fatal signal from"
    r"|Engine is already dead|[Ee]ngine has failed, terminating"
    r"|Engine loop (?:has died|is not running)|Background loop has errored|CRITICAL \d"
    r"|Frontend process failed during|received ENGINE_CORE_DEAD|became permanently unhealthy"
    r"|engine core reported fatal failure|server shut down unexpectedly"
)
ENDING = (
    r"\b[Kk]illed\b|[Ee]xited with (?:exit )?code [1-9]|[Ee]xit [Cc]ode: +[1-9]"
    r"|Main process exited, code=|Illegal instruction|Fatal Python error"
)
"""A shell or a supervisor may report a process's end with these words. `IS_ENDING` decides."""
IS_ENDING = (
    r"^\s*Killed\s*$|\b\d+ Killed\b|^(?:\[\d+\][\s+-]+\d* ?|zsh: )[Kk]illed\b|task \d+: Killed"
    r"|[Ee]xited with (?:exit )?code (?!13[0]|143)[1-9]|^\s*Exit Code: +(?!130|143)[1-9]"
    r"|Main process exited, code=(?!killed, status=(?:15|2)/|exited, status=(?:0|130|143)\b)"
    r"|Illegal instruction|Fatal Python error"
)
IS_SIGKILL = r"code:? (?:-9|137)\b|\b[Kk]illed\b(?!, status)|status=9/|Exit Code: +137"

ECHO = (
    f"{WRAPPER}|^(?:TimeoutError$|SystemExit|CancelledError|EOFError|BrokenPipeError|ZMQError"
    r"|ExceptionGroup|BaseExceptionGroup)|: cancelled$|Executor failed|Worker failed with error"
    r"|Connection (?:closed|reset) by peer|Worker failed to initialize|One or more workers failed"
    rf"|Event loop (?:is closed|stopped)|Socket operation on non-socket|{DEATH}"
)
"""The other processes raise these errors once one of them has died."""
