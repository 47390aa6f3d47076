"""The errors that a user's test may raise or expect."""

from __future__ import annotations

from dataclasses import dataclass, field, replace


class NotChecked(Exception):
    """The case cannot run here. It is reported as a skip, and listed under this message."""


@dataclass(frozen=True)
class Symptom:
    """One thing that went wrong. Its text is for people, and verdicts go by the rest."""

    text: str
    code: str = ""
    """This is empty if the text is not ours, but a library's or a user's."""
    values: dict[str, str] = field(default_factory=dict, hash=False)
    """These tell two faults with one code apart, such as by their requests or errors."""
    clues: tuple[str, ...] = ()
    """Each is the code of something more that was found out, such as the mistake behind it."""
    check: str = ""
    came_first: bool = False
    """It went wrong before the symptom that ended the test."""

    def with_clue(self, code: str, words: str) -> Symptom:
        return replace(self, text=f"{self.text}; {words}", clues=(*self.clues, code))


class CheckFailed(AssertionError):
    """An audit or a comparison found a fault in the code under test.

    `code` names that fault among those of its check, and `values` are those of a `Symptom`.
    """

    def __init__(self, check: str, message: str, code: str = "", **values: object) -> None:
        super().__init__(f"{check}: {message}")
        self.check, self.message = check, message
        code = code and f"{check.replace(' ', '_')}.{code}"
        texts = {name: str(value) for name, value in values.items()}
        self.symptoms = [Symptom(str(self).partition("\n")[0], code, texts, check=check)]

    def with_clue(self, code: str, words: str) -> CheckFailed:
        failure = type(self)(self.check, f"{self.message}; {words}")
        failure.symptoms = [self.symptoms[0].with_clue(code, words), *self.symptoms[1:]]
        return failure


class StartFailed(CheckFailed):
    def __init__(self, status: int, cause: str | None, seconds: float) -> None:
        message = f"the server exited with status {status}: {cause or 'its log has no exception'}"
        super().__init__("start", message, "exited", status=status, error=cause or "")
        self.status, self.cause, self.seconds = status, cause, seconds


class Stalled(CheckFailed):
    def __init__(self, seconds: float, waiting: int, health: int | None) -> None:
        says = f"says {health}" if health else "does not answer"
        message = f"no token for {seconds:.0f} s, {waiting} waiting; /health {says}"
        super().__init__("progress", message, "stalled", health=health)
