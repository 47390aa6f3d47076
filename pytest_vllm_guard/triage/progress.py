"""Follows a server's starts, its signs of life and its stops."""

from __future__ import annotations

import re
from collections import deque

from pytest_vllm_guard.triage import signs, stacks
from pytest_vllm_guard.triage.faults import Weight, fault_at
from pytest_vllm_guard.triage.lines import Line
from pytest_vllm_guard.triage.lives import Doubt, Life
from pytest_vllm_guard.triage.order import is_earlier
from pytest_vllm_guard.triage.tracebacks import Raised

_ALWAYS = (
    *(signs.VERSION, signs.LAUNCH, signs.HEADLESS, signs.READY, signs.NO_TOKENS, signs.END),
    *(signs.STOP, signs.WATCHDOG, signs.UNWELL),
)
_LOAD = re.compile(r"Running: (\d+)|KV cache us(?:age|ed): ([\d.]+)")
_STATISTICS = re.compile(rf"(?:Engine (\d+): |\d+ Engines Aggregated: )?{signs.STATISTICS}")
_NO_TOKENS = re.compile(signs.NO_TOKENS)
_IDLE = "put: 0.0 tok"
_UNWELL = "Its last answer to /health was an error, and the log does not say why."
_HANG = "hang_during_startup"
_HANG_SECONDS = 300
_MOST_LOSSES = 3
_MOST_LIVES = 10_000
_MOST_WRITERS = 4096


def _says(line: Line, sign: str) -> bool:
    """A message may quote a sign, as in a prompt. A line with no level may have any prefix."""
    is_a_message = line.level or line.message.startswith(("WARNING", "DEBUG"))
    return bool((re.match if is_a_message else re.search)(sign, line.message))


class Progress:
    def __init__(self, file: str, pod: str) -> None:
        self.life = Life(file, pod)
        self.lives = deque([self.life], _MOST_LIVES)

    def begin(self) -> Life:
        self.life = Life(self.life.file, self.life.pod, self.life.version)
        self.lives.append(self.life)
        return self.life

    @property
    def has_seen_a_server(self) -> bool:
        return len(self.lives) > 1 or self.life.has_begun or bool(self.life.ready or self.life.stop)

    def wanted(self) -> tuple[str, ...]:
        life = self.life
        wanted: tuple[str, ...] = (*_ALWAYS, signs.IMPORTED) if life.stop else _ALWAYS
        if life.is_dead:
            return wanted
        wanted += (signs.STATISTICS, signs.WAITS_FOR_WORKERS)
        if not life.ready:
            wanted += (signs.SERVED, signs.MILESTONE, *signs.WAITS)
        if not (life.losses and life.has("distributed_failure")):
            wanted += (signs.LOST_ITS_HEAD,)
        if life.wait:
            wanted += (signs.NOTICE,)
        return (*wanted, signs.WELL, signs.SERVED) if life.doubt else wanted

    def take_report(self, line: Line) -> bool:
        """Records the engine's statistics, which are by far the commonest line that is wanted."""
        report = (_STATISTICS.match if line.level else _STATISTICS.search)(line.message)
        if report:
            self._on_report(line, int(report[1] or 0))
        return bool(report)

    def hear(self, line: Line) -> None:
        text, life = line.message, self.life
        if line.level == "INFO":
            life.wait = None
        if (version := re.search(signs.VERSION, text)) or re.match(signs.LAUNCH, text):
            self._on_start(line, version[1] if version else None)
        elif _says(line, signs.READY):
            life = self.begin() if life.has_ended or life.stop else life
            life.recover()
            life.ready = line
        elif _says(line, signs.STOP):
            self.on_stop(line)
        elif life.stop and _says(line, signs.IMPORTED):
            self.begin().has_begun = True
        elif re.search(signs.END, text):
            life.has_ended = life.is_dead
        elif _says(line, signs.WATCHDOG):
            self._on_watchdog(line)
        elif signs.LOST_ITS_HEAD in text:
            self._on_loss(line)
        elif life.ready:
            self._while_serving(line)
        else:
            self._while_starting(line)
        self.life.is_headless |= _says(line, signs.HEADLESS)

    def on_stop(self, line: Line, raised: Raised | None = None) -> None:
        life = self.life
        is_starting = stacks.is_of_a_start(raised) is not False if raised else life.has_begun
        if life.ready:  # it was alive until now
            life.recover(Weight.HINT)
        elif is_starting and not (life.has(_HANG) or _is_done(life, line)):
            life.add(fault_at("stopped_during_startup", Weight.UNEXPLAINED, line, raised=raised))
        if life.stop and _says(life.stop, signs.ENGINES_STOP) and life.stop.pid != line.pid:
            life.stop = None  # a signal to the whole group may reach the engine first
        if not life.is_dead:
            life.stop = life.stop or line

    def _on_start(self, line: Line, version: str | None) -> None:
        life = self.life
        if line.level != "ERROR":  # a dying engine also dumps its version
            if life.has_only_a_bystander:
                life = self.lives[-1] = self.life = Life(life.file, life.pod)
            # An engine logs its own version midway, perhaps after an error that was handled.
            has_a_cause = any(each.weight == Weight.CAUSE for each in life.faults.values())
            is_again = life.launch is not None and (version is None or bool(life.faults))
            is_new = signs.ENGINES_START not in line.message and (has_a_cause or is_again)
            if life.ready or life.stop or life.is_dead or is_new:
                life = self.begin()
            life.has_begun = True
            life.launch = life.launch if version else line.message.partition(": ")[2]
        life.version = version or life.version

    def _while_starting(self, line: Line) -> None:
        life = self.life
        if re.search(signs.SERVED, line.message):
            self._on_service(line)
        elif _says(line, signs.MILESTONE):
            life.recover()
            life.milestone, life.has_begun = line, True
            if life.is_headless and _says(line, signs.ENGINE_IS_UP):  # it has no server to start
                life.ready = line
        for sign, seconds in signs.WAITS.items():
            if re.search(sign, line.message) and len(life.waited) < _MOST_WRITERS:
                life.wait = line
                life.has_begun |= sign != signs.WAITS_FOR_WORKERS  # a stalled server logs it too
                life.waited[line.pid] += seconds  # workers are silent while they load and compile
                if life.waited[line.pid] >= _HANG_SECONDS:
                    life.add(fault_at(_HANG, Weight.STALL, line))

    def _while_serving(self, line: Line) -> None:
        life = self.life
        if signs.WAITS_FOR_WORKERS in line.message:
            life.stalls.setdefault("", fault_at("silent_stall", Weight.STALL, line))
        elif re.search(signs.UNWELL, line.message) and not life.stop:
            life.doubt = Doubt(line, _UNWELL)
        elif re.search(f"{signs.WELL}|{signs.SERVED}", line.message):
            life.doubt = None

    def _on_watchdog(self, line: Line) -> None:
        life = self.life
        if life.stop and "feed timeout" not in line.message:
            return
        life.dump = line
        if life.ready or not life.has_begun:
            rank = re.search(r"DP(\d{1,9})", line.process or "")
            engine = f"watchdog {int(rank[1]) if rank else 0}"
            life.stalls.setdefault(engine, fault_at("silent_stall", Weight.STALL, line))
        else:
            life.add(fault_at(_HANG, Weight.STALL, line))

    def _on_loss(self, line: Line) -> None:
        """Each rank says this once if it outlives the first, and then each second."""
        life, rank = self.life, re.search(r"Rank \d{1,3}", line.message)
        life.losses[name := rank[0] if rank else ""] += 1
        is_lasting = life.is_headless or life.losses[name] >= _MOST_LOSSES
        if is_lasting and not (life.stop or life.is_dead):
            life.add(fault_at("distributed_failure", Weight.SEQUEL, line))

    def _on_service(self, line: Line) -> None:
        if self.life.ready is None:
            self.life.recover(Weight.HINT)
            self.life.ready = line

    def _on_report(self, line: Line, number: int) -> None:
        life, engine = self.life, str(number)
        self._on_service(line)
        is_old = is_earlier(line.stamp, life.latest_report)
        life.latest_report = life.latest_report if is_old else line.stamp
        load = [running or usage for running, usage in _LOAD.findall(line.message)]
        earlier, life.loads[engine] = life.loads.get(engine), load
        if _NO_TOKENS.search(line.message):
            life.stalls.pop("", None)
            # Chunks of a prefill count no tokens, but take blocks. Any other request would decode.
            if life.stop or (load[:1] == ["1"] and load != earlier):
                life.prefills[engine] = line
            else:
                life.stalls.setdefault(engine, fault_at("silent_stall", Weight.STALL, line))
        elif not is_old:  # a report from before a fault does not show that it is over
            life.stalls.pop("", None)
            life.stalls.pop(engine, None)
            if line.message.count(_IDLE) < 2:
                life.stalls.pop(f"watchdog {engine}", None)
            life.prefills.pop(engine, None)
            life.suspect = None
            life.reports_since_fault += 1
            if life.faults and life.reports_since_fault > 2:  # two reports may count older tokens
                life.recover()


def _is_done(life: Life, stop: Line) -> bool:
    """A script that uses vLLM as a library stops its engine when it ends."""
    is_up = life.milestone is not None and _says(life.milestone, signs.ENGINE_IS_UP)
    return is_up and _says(stop, signs.ENGINES_STOP)
