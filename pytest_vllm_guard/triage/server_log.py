"""Follows one pod's log, and gives each error in it its weight."""

from __future__ import annotations

import re
from collections import deque

from pytest_vllm_guard.triage import bystanders, signs, stacks, tracebacks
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
from pytest_vllm_guard.triage.lives import Doubt, Life
from pytest_vllm_guard.triage.progress import Progress
from pytest_vllm_guard.triage.tracebacks import Raised

_ALWAYS = (signs.DEATH, signs.ENDING, signs.NEVER_BEGAN, *patterns("kernel", "kernel_hints"))
_UNTIL_EXPLAINED = (
    *(tracebacks.START, tracebacks.FRAME, tracebacks.CHAINS, tracebacks.IGNORED, signs.FATAL),
    *IN_A_SERVERS_LOG,
)
_ECHO = re.compile(signs.ECHO)
_SIGNALS = ("worker_sigfpe", "worker_segfault", "abort")
_OF_AN_IMPORT = ("broken_install", "bad_settings")
_MAY_BE_AN_EXIT = "vLLM logs this when a script ends well too, and no call is seen to fail."
_SCRIPT_DIED = "The engine shows no fault, but the script that ran it died of an error of its own."
_CLIENT_LOST_IT = "Another program got no good answer, and the server has served nothing since."
_STACK_LINES = 12
_MOST_PROCESSES = 4096


class ServerLog:
    """Implements scanning's `Listener`."""

    def __init__(self, kernel: KernelLog, file: str, pod: str) -> None:
        self._progress = Progress(file, pod)
        self._kernel = kernel
        self._tracebacks = tracebacks.Tracebacks()
        self._stack_of: Fault | None = None
        self._stack_lines = 0
        self._is_another_thread = False

    @property
    def lives(self) -> deque[Life]:
        return self._progress.lives

    def wanted(self) -> tuple[str, ...] | None:
        life = self._progress.life
        if self._tracebacks or self._stack_lines:
            return None
        wanted = _ALWAYS + self._progress.wanted()
        decisive = life.decisive()
        is_explained = decisive and decisive.weight == Weight.CAUSE and life.root
        if life.has_ended or not (life.is_dead and is_explained):
            wanted += _UNTIL_EXPLAINED
        if not life.is_dead:
            wanted += (signs.WRAPPER,)
        return wanted + (signs.AN_EXCEPTION,) * (not life.root and (life.is_dead or not life.ready))

    def meet(self, name: str, pid: int) -> None:
        if len(processes := self._progress.life.processes) < _MOST_PROCESSES:
            # A worker is given its rank's name only once it knows it.
            processes[pid] = max(name, processes.get(pid, ""), key=len)

    def hear(self, line: Line) -> None:
        self._follow_stack(line)
        is_taken = False
        for raised in self._tracebacks.feed(line):
            self._on_exception(raised)
            is_taken |= raised.line is line
        if not (is_taken or self._tracebacks.has(line)):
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
        if self._progress.take_report(line) or (line.level is None and self._kernel.take(line)):
            return
        self._progress.hear(line)
        is_death = bool(re.search(signs.DEATH, text))
        if line.is_routine and not (is_death and text.startswith("[shutdown]")):
            return
        life, found = self._progress.life, match_of_line(text)
        if line.level is None and re.search(signs.NEVER_BEGAN, text):
            if bystanders.names_the_server(text) or not self._progress.has_seen_a_server:
                self._on_refused_command(found, line)
        elif is_death and _may_be_a_scripts_exit(life, line):
            life.doubt = life.doubt or (None if life.stop else Doubt(line, _MAY_BE_AN_EXIT))
        elif life.stop and life.ready:
            self._after_the_stop(found, line, is_death)
        else:
            self._on_error(found, line, is_death)

    def _on_refused_command(self, found: Match | None, line: Line) -> None:
        life = self._progress.life
        if life.ready or life.stop or life.is_dead:
            life = self._progress.begin()
        life.has_begun = life.is_dead = life.has_ended = True
        family = found.family.name if found else "broken_install"
        life.add(fault_at(family, Weight.CAUSE, line))

    def _after_the_stop(self, found: Match | None, line: Line, is_death: bool) -> None:
        """Processes that are told to stop often take one another's ends for faults."""
        life, stop = self._progress.life, self._progress.life.stop
        assert stop
        if found and (found.family.ends_it or not _may_be_a_complaint(found)):
            self._on_family(found, line)
        elif found and found.family.name in _OF_AN_IMPORT and not (line.level or line.process):
            self._on_refused_command(found, line)
        elif _is_an_ending(line) and re.search(signs.CANCELLED, stop.message):
            life.add(fault_at("killed_by_scheduler", Weight.SEQUEL, stop))
        elif _is_an_ending(line):
            self._on_end(fault_at("unknown", Weight.UNEXPLAINED, line, "death"))
        elif is_death and re.match(signs.ENGINES_STOP, stop.message) and _is_the_fronts(life, line):
            self._on_end(fault_at("unknown", Weight.UNEXPLAINED, stop, "signal"))

    def _on_error(self, found: Match | None, line: Line, is_death: bool) -> None:
        life, text = self._progress.life, line.message
        is_fatal = is_death or bool(re.search(signs.FATAL, text))
        if is_fatal and life.has_ended and (not is_death or life.of_kind("death")):
            life = self._progress.begin()  # this is the next crash, and the log lacks its start
        life.is_dead |= is_fatal
        if found and (life.is_dead or not (life.ready and found.family.may_be_of_a_request)):
            self._on_family(found, line)
        if is_death or (_is_an_ending(line) and not (found and found.family.ends_it)):
            has_aborted = life.has("abort") or re.search(r"code:? (-6|134)\b", text)
            weight = Weight.ABORT if has_aborted else Weight.UNEXPLAINED
            weight = Weight.WRAPPER if life.is_dead and not is_death else weight
            self._on_end(fault_at("unknown", weight, line, "death"))
        elif is_fatal or line.level == "CRITICAL" or re.search(signs.WRAPPER, text):
            life.has_failed_to_start |= bool(re.search(signs.FAILED_START, text))
            self._on_end(fault_at("unknown", Weight.WRAPPER, line))
        elif (alone := tracebacks.without_a_traceback(line)) and not _ECHO.search(alone.message):
            life.suspect = alone
            if life.is_dead:
                self._blame_the_suspect()

    def _on_end(self, fault: Fault) -> None:
        life = self._progress.life
        life.is_dead = True
        if life.doubt and life.doubt.reason == _MAY_BE_AN_EXIT:  # so it was a death
            life.add(fault_at("unknown", Weight.UNEXPLAINED, life.doubt.line, "death"))
        if fault.kind != "death":
            self._blame_the_suspect()
        elif life.suspect and not life.ready and re.search(r"code:? 1\b", fault.line.message):
            self._blame_the_suspect(Weight.CAUSE)  # the process said why, and then exited
        life.suspect = None
        life.add(fault)

    def _blame_the_suspect(self, lightest: Weight = Weight.SUSPECT) -> None:
        life = self._progress.life
        suspect, life.suspect = life.suspect, None
        if suspect and not life.root:
            self._on_engines_exception(suspect, lightest)

    def _on_family(self, found: Match, line: Line, raised: Raised | None = None) -> None:
        life = self._progress.life
        if found.family.name in _SIGNALS and life.is_dead and life.root:
            return  # a process that is being torn down often crashes
        weight = Weight.SEQUEL if _is_a_sequel(life, found, raised) else found.weight
        fault = fault_at(found.family.name, weight, line, raised=raised)
        self._add(fault)
        life.is_dead |= found.family.ends_it
        if "Fatal Python error" in line.message:
            self._stack_of, self._stack_lines = fault, _STACK_LINES
            self._is_another_thread = False

    def _add(self, fault: Fault) -> None:
        life = self._progress.life
        is_fatal = life.is_dead or (fault.raised and stacks.has_ended_its_process(fault.raised))
        is_logged = fault.line.level == "ERROR" and fault.weight != Weight.CAUSE
        fault.was_survived = is_logged and not (is_fatal or life.ready)
        life.add(fault)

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
        life, found = self._progress.life, match_of_line(raised.message)
        is_echo = not found and bool(_ECHO.search(raised.message))
        if raised.message.startswith("KeyboardInterrupt"):
            self._progress.on_stop(raised.line, raised)
        elif raised.is_harmless:
            if found and found.weight == Weight.CAUSE and life.is_dead:
                self._on_family(found, raised.line, raised)
        elif bystanders.has_ended_another_program(raised) and self._progress.has_seen_a_server:
            self._on_bystander(raised)
        elif _is_of_a_later_start(life, raised, is_echo):
            self._progress.begin().has_begun = True
            self._on_exception(raised)
        elif life.stop and not _is_a_fault_after_a_stop(life, raised, found, is_echo):
            if is_echo and life.is_a_library and stacks.has_ended_its_process(raised):
                self._on_end(fault_at("unknown", Weight.UNEXPLAINED, life.stop, "signal"))
            elif is_echo and life.ready:
                self._on_message(raised.line)
        elif is_echo:
            life.echo = life.echo or raised
            self._on_message(raised.line)
            if stacks.is_the_engines(raised) or stacks.has_ended_its_process(raised):
                self._on_end(fault_at("unknown", Weight.WRAPPER, raised.line, raised=raised))
        elif life.is_dead or not _is_a_requests(life, raised):
            life.forget(lambda earlier: _is_outdone(earlier, raised))
            self._on_engines_exception(raised)
            life.is_dead |= stacks.has_ended_its_process(raised)
            if bystanders.has_ended_another_program(raised):  # it counts unless a server follows
                life.bystander = raised
        elif found and not found.family.may_be_of_a_request:
            self._on_family(found, raised.line, raised)
        else:  # a running API server logs tracebacks for bad requests, and carries on
            life.suspect = raised

    def _on_bystander(self, raised: Raised) -> None:
        life = self._progress.life
        life.forget(lambda link: link.raised is not None and link.raised.chain == raised.chain)
        life.bystander, life.suspect = raised, None
        if life.is_a_library:
            life.doubt = Doubt(raised.line, _SCRIPT_DIED)
        elif life.ready and not life.stop and bystanders.has_lost_the_server(raised):
            life.doubt = Doubt(raised.line, _CLIENT_LOST_IT)

    def _on_engines_exception(self, raised: Raised, lightest: Weight = Weight.CAUSE) -> None:
        life = self._progress.life
        if found := match_of_exception(raised, life.is_starting(raised)):
            self._on_family(found._replace(weight=max(found.weight, lightest)), raised.line, raised)
        else:
            weight = max(Weight.UNEXPLAINED, lightest)
            self._add(fault_at("unknown", weight, raised.line, "exception", raised))
        life.root = life.root or (raised if lightest == Weight.CAUSE else None)


def _is_an_ending(line: Line) -> bool:
    return line.level is None and bool(re.search(signs.IS_ENDING, line.message))


def _may_be_a_scripts_exit(life: Life, line: Line) -> bool:
    has_no_server = life.is_a_library or (life.stop and not (life.ready or line.process))
    is_such_a_death = re.search(signs.AT_A_SCRIPTS_EXIT, line.message)
    return bool(has_no_server and is_such_a_death) and not life.is_dead


def _is_the_fronts(life: Life, line: Line) -> bool:
    return not (life.is_headless or stacks.ENGINE_PROCESS.match(line.process or ""))


def _may_be_a_complaint(found: Match) -> bool:
    family = found.family
    return family.is_symptom or family.may_be_of_a_request or family.name == "distributed_failure"


def _is_a_fault_after_a_stop(
    life: Life, raised: Raised, found: Match | None, is_echo: bool
) -> bool:
    if not life.ready:  # a front end that fails stops its engine, and only then says why
        is_the_engines_stop = life.stop and re.match(signs.ENGINES_STOP, life.stop.message)
        is_fatal = stacks.has_ended_its_process(raised) and not stacks.is_the_engines(raised)
        return bool(is_the_engines_stop) and is_fatal and not is_echo
    if found and not found.family.may_be_of_a_request:
        return not _may_be_a_complaint(found)
    is_a_complaint = is_echo or stacks.is_a_requests(raised) or stacks.is_of_a_teardown(raised)
    return stacks.is_vllms(raised) and not is_a_complaint


def _is_of_a_later_start(life: Life, raised: Raised, is_echo: bool) -> bool:
    """A start that dies at an import, or in its parser, has logged nothing before."""
    if not (life.ready or life.stop) or not stacks.has_ended_its_process(raised):
        return False
    if is_echo or raised.line.pid in life.processes:  # a server's exit passes its start's frames
        return False
    return stacks.is_vllms(raised) and bool(stacks.is_of_a_start(raised))


def _is_a_requests(life: Life, raised: Raised) -> bool:
    if life.ready:
        return stacks.is_a_requests(raised) or bystanders.is_anonymous(raised)
    return not life.is_starting(raised) and stacks.is_in_a_handler(raised)


def _is_outdone(earlier: Fault, raised: Raised) -> bool:
    """A fatal error replaces those that the start survived, and a worker's the scheduler's."""
    if earlier.family == "scheduler_state" and (earlier.process or "").startswith("EngineCore"):
        return stacks.is_of_a_workers_step(raised)
    is_fatal = stacks.has_ended_its_process(raised) and not re.search(
        signs.SEE_ABOVE, raised.message
    )
    return is_fatal and earlier.was_survived and earlier.line.number < raised.chain


def _is_a_sequel(life: Life, found: Match, raised: Raised | None) -> bool:
    """Once a process has failed, the others trip over what it left undone."""
    earlier = life.decisive()
    if not earlier or earlier.weight >= Weight.SEQUEL or earlier.was_survived:
        return False
    if found.family.may_follow and found.family.ends_it:
        return life.is_dead or earlier.weight == Weight.STALL
    if not life.is_dead or earlier.family != "unknown" or earlier.weight > Weight.UNEXPLAINED:
        return False
    if raised and earlier.raised:
        return raised.chain != earlier.raised.chain and (
            found.family.may_follow or found.weight == Weight.HINT
        )
    return found.family.may_follow
