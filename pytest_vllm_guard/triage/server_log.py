"""Follows one pod's log through each start and end of its server."""

from __future__ import annotations

import re
from collections import deque

from pytest_vllm_guard.triage import signs, tracebacks
from pytest_vllm_guard.triage.families import (
    IN_A_SERVERS_LOG,
    Match,
    match_of_exception,
    match_of_line,
    patterns,
)
from pytest_vllm_guard.triage.faults import Fault, Weight, fault_at
from pytest_vllm_guard.triage.kernel_log import KernelLog
from pytest_vllm_guard.triage.lines import Line
from pytest_vllm_guard.triage.lives import Life
from pytest_vllm_guard.triage.tracebacks import Raised

_ALWAYS = (
    *(signs.VERSION, signs.LAUNCH, signs.READY, signs.NO_TOKENS, signs.END, signs.DEATH),
    *(signs.ENDING, signs.STOP, *patterns("kernel", "kernel_hints")),
)
_UNTIL_EXPLAINED = (
    *(tracebacks.START, tracebacks.FRAME, signs.FATAL, signs.WAITS_FOR_WORKERS),
    *IN_A_SERVERS_LOG,
)
_ECHO = re.compile(signs.ECHO)
_LOAD = re.compile(r"Running: (\d+) reqs|KV cache usage: ([\d.]+)")
_SIGNALS = ("worker_sigfpe", "worker_segfault", "abort")
_ENGINE_PROCESS = re.compile("EngineCore|Worker")
_STACK_LINES = 12
_MOST_PROCESSES = 4096
_MOST_LIVES = 10_000
_MOST_WAITS = 10


class ServerLog:
    """Implements scanning's `Listener`."""

    def __init__(self, kernel: KernelLog, file: str, pod: str) -> None:
        self._life = Life(file, pod)
        self.lives = deque([self._life], _MOST_LIVES)
        self._kernel = kernel
        self._tracebacks = tracebacks.Tracebacks()
        self._stack_of: Fault | None = None
        self._stack_lines = 0
        self._is_another_thread = False

    def wanted(self) -> tuple[str, ...] | None:
        life = self._life
        if self._tracebacks or self._stack_lines:
            return None
        wanted: tuple[str, ...] = _ALWAYS
        decisive = life.decisive()
        is_explained = decisive and decisive.weight == Weight.CAUSE and life.root
        if life.has_ended or not (life.is_dead and is_explained):
            wanted += _UNTIL_EXPLAINED
        if not life.is_dead:
            wanted += (signs.WRAPPER, signs.STATISTICS)
            wanted += (signs.SERVED, signs.MILESTONE) * (not life.ready)
        return wanted

    def meet(self, name: str, pid: int) -> None:
        if len(processes := self._life.processes) < _MOST_PROCESSES:
            # A worker is given its rank's name only once it knows it.
            processes[pid] = max(name, processes.get(pid, ""), key=len)

    def hear(self, line: Line) -> None:
        self._follow_stack(line)
        if raised := self._tracebacks.feed(line):
            self._on_exception(raised)
        if not (raised and raised.line is line) and not self._tracebacks.has(line):
            self._on_message(line)
        if line.process and line.pid:
            self.meet(line.process, line.pid)

    def finish(self) -> list[Line]:
        """Returns the first line of each traceback that could not be read."""
        last_ones, unread = self._tracebacks.finish()
        for raised in last_ones:
            self._on_exception(raised)
        return unread

    def _on_message(self, line: Line) -> None:
        text = line.message
        if line.level == "INFO" and text.startswith("Engine ") and signs.STATISTICS in text:
            self._on_statistics(line)  # by far the commonest line that is wanted
            return
        if line.level is None and self._kernel.take(line):
            return
        self._on_progress(line)
        is_death = re.search(signs.DEATH, text)
        if line.is_routine and not (is_death and text.startswith("[shutdown]")):
            return
        is_fatal = is_death or re.search(signs.FATAL, text)
        life, found = self._life, match_of_line(text)
        is_named = found is not None and found.family.ends_it
        is_ending = line.level is None and not is_named and re.search(signs.IS_ENDING, text)
        if life.stop and life.ready and not (is_ending or is_named):
            return  # processes that are told to stop often take one another's ends for faults
        if is_fatal and life.has_ended and (not is_death or life.of_kind("death")):
            life = self._begin()  # this is the next crash, and the log lacks the start before it
        life.is_dead |= bool(is_fatal)
        if found and (life.is_dead or not (life.ready and found.family.may_be_of_a_request)):
            self._on_family(found, line)
        if is_death or is_ending:
            weight = Weight.ABORT if re.search(r"code:? (-6|134)\b", text) else Weight.UNEXPLAINED
            weight = Weight.WRAPPER if life.is_dead and not is_death else weight
            self._on_end(fault_at("unknown", weight, line, "death"))
        elif is_fatal or line.level == "CRITICAL" or re.search(signs.WRAPPER, text):
            self._on_end(fault_at("unknown", Weight.WRAPPER, line))

    def _on_end(self, fault: Fault) -> None:
        life, suspect = self._life, self._life.suspect
        life.is_dead, life.suspect = True, None
        if suspect and not life.root and fault.kind != "death":
            self._on_engines_exception(suspect, Weight.SUSPECT)
        life.add(fault)

    def _on_family(self, found: Match, line: Line, raised: Raised | None = None) -> None:
        life = self._life
        if found.family.name in _SIGNALS and life.is_dead and life.root:
            return  # a process that is being torn down often crashes
        fault = fault_at(found.family.name, found.weight, line, raised=raised)
        life.add(fault)
        life.is_dead |= found.family.ends_it
        if "Fatal Python error" in line.message:
            self._stack_of, self._stack_lines = fault, _STACK_LINES
            self._is_another_thread = False

    def _follow_stack(self, line: Line) -> None:
        """faulthandler lists each thread, with its innermost frame first."""
        if not (self._stack_of and self._stack_lines):
            return
        self._stack_lines -= 1
        if heading := re.search(r"(Thread|Current thread) 0x", line.message):
            self._is_another_thread = heading[1] == "Thread"
        elif frame := tracebacks.frame_in(line.message):
            self._stack_lines = _STACK_LINES
            if not self._is_another_thread:
                stack = Raised(line, "", [frame])
                self._stack_of.where = self._stack_of.where or stack.where
                self._stack_of.vllms_frame = stack.vllms_frame
                self._stack_lines = 0 if stack.vllms_frame else _STACK_LINES

    def _on_exception(self, raised: Raised) -> None:
        life = self._life
        if raised.message.startswith("KeyboardInterrupt"):
            self._on_stop(raised.line, raised)
        elif life.stop:
            return
        elif _ECHO.search(raised.message) and not match_of_line(raised.message):
            life.echo = life.echo or raised
            self._on_message(raised.line)
            if _is_the_engines(raised) or _has_ended_its_process(raised):
                self._on_end(fault_at("unknown", Weight.WRAPPER, raised.line, raised=raised))
        elif life.is_dead or not life.ready or not _is_a_requests(raised):
            self._on_engines_exception(raised)
            life.is_dead |= _has_ended_its_process(raised)
        elif (found := match_of_line(raised.message)) and not found.family.may_be_of_a_request:
            self._on_family(found, raised.line, raised)
        else:  # a running API server logs tracebacks for bad requests, and carries on
            life.suspect = raised

    def _on_engines_exception(self, raised: Raised, lightest: Weight = Weight.CAUSE) -> None:
        life = self._life
        is_in_a_step = any(function in signs.SERVING_LOOPS for _, function in raised.frames)
        if found := match_of_exception(raised, is_serving=is_in_a_step or life.ready is not None):
            self._on_family(found._replace(weight=max(found.weight, lightest)), raised.line, raised)
        else:
            weight = max(Weight.UNEXPLAINED, lightest)
            life.add(fault_at("unknown", weight, raised.line, "exception", raised))
        life.root = life.root or (raised if lightest == Weight.CAUSE else None)

    def _on_stop(self, line: Line, raised: Raised | None = None) -> None:
        life = self._life
        if life.ready is None and (life.has_begun or raised):
            life.add(fault_at("stopped_during_startup", Weight.UNEXPLAINED, line, raised=raised))
        elif life.ready:  # it was alive until now
            life.recover(Weight.HINT)
        if not life.is_dead:
            life.stop = life.stop or line

    def _on_progress(self, line: Line) -> None:
        text, life = line.message, self._life
        if (version := re.search(signs.VERSION, text)) or re.match(signs.LAUNCH, text):
            self._on_start(line, version[1] if version else None)
        elif signs.READY in text:
            life = self._begin() if life.has_ended or life.stop else life
            life.recover()
            life.ready = line
        elif re.search(signs.STOP, text) and (line.level != "INFO" or not re.search("['\"]", text)):
            self._on_stop(line)
        elif re.search(signs.END, text):
            life.has_ended = life.is_dead
        elif signs.WAITS_FOR_WORKERS in text:
            self._on_wait(line)
        elif signs.STATISTICS in text:
            self._on_statistics(line)
        elif life.ready is None and re.search(signs.SERVED, text):
            self._on_service(line)
        elif life.ready is None and re.match(signs.MILESTONE, text):
            life.recover()

    def _on_start(self, line: Line, version: str | None) -> None:
        life = self._life
        if line.level != "ERROR":  # a dying engine also dumps its version
            # An engine logs its own version midway, perhaps after an error that was handled.
            has_a_cause = any(each.weight == Weight.CAUSE for each in life.faults.values())
            is_again = life.launch is not None and (version is None or bool(life.faults))
            is_new = signs.ENGINES_START not in line.message and (has_a_cause or is_again)
            if life.ready or life.stop or life.is_dead or is_new:
                life = self._begin()
            life.has_begun = True
            life.launch = life.launch if version else line.message.partition(": ")[2]
        life.version = version or life.version

    def _on_wait(self, line: Line) -> None:
        life = self._life
        if life.ready:
            life.stalls.setdefault("", fault_at("silent_stall", Weight.STALL, line))
            return
        life.waits += 1  # workers are silent while they load and compile
        if life.waits >= _MOST_WAITS:
            life.add(fault_at("hang_during_startup", Weight.STALL, line))

    def _on_service(self, line: Line) -> None:
        if self._life.ready is None:
            self._life.recover(Weight.HINT)
            self._life.ready = line

    def _on_statistics(self, line: Line) -> None:
        life, engine = self._life, line.message.partition("Avg")[0]
        self._on_service(line)
        life.stalls.pop("", None)
        load = [running or usage for running, usage in _LOAD.findall(line.message)]
        earlier, life.loads[engine] = life.loads.get(engine), load
        if not re.search(signs.NO_TOKENS, line.message):
            life.stalls.pop(engine, None)
            life.prefills.pop(engine, None)
            life.suspect = None
            life.reports_since_fault += 1
            if life.reports_since_fault > 2:  # two reports may count older tokens
                life.recover()
            return
        # Chunks of a prefill count no tokens, but take blocks. Any other request would decode.
        if life.stop or (load[:1] == ["1"] and load != earlier):
            life.prefills[engine] = line
        else:
            life.stalls.setdefault(engine, fault_at("silent_stall", Weight.STALL, line))

    def _begin(self) -> Life:
        self._life = Life(self._life.file, self._life.pod, self._life.version)
        self.lives.append(self._life)
        return self._life


def _has_ended_its_process(raised: Raised) -> bool:
    """Python prints an uncaught error with no level, from the program's first frame on."""
    if any(function in signs.ENGINE_LOOPS for _, function in raised.frames):
        return True
    file, function = raised.frames[0] if raised.frames else ("", "")
    is_a_program = file.startswith(("/", "vllm/entrypoints/")) and function == "<module>"
    return raised.line.level is None and (is_a_program or function == "_run_module_as_main")


def _is_the_engines(raised: Raised) -> bool:
    return bool(_ENGINE_PROCESS.match(raised.line.process or ""))


def _is_a_requests(raised: Raised) -> bool:
    if _is_the_engines(raised) or _has_ended_its_process(raised):
        return False
    is_in_a_handler = any(file.startswith(signs.REQUEST_FILES) for file, _ in raised.frames)
    return is_in_a_handler or (raised.line.process or "").lower().startswith("apiserver")
