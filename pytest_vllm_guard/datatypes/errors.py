"""The errors that a user's test may raise or expect."""


class NotChecked(Exception):
    """The case cannot run here. It is reported as a skip, and listed under this message."""


class CheckFailed(AssertionError):
    """An audit or a comparison found a fault in the code under test."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(f"{check}: {message}")
        self.check, self.message = check, message


class StartFailed(CheckFailed):
    def __init__(self, status: int, cause: str | None, seconds: float) -> None:
        message = f"the server exited with status {status}: {cause or 'its log has no exception'}"
        super().__init__("start", message)
        self.status, self.cause, self.seconds = status, cause, seconds


class Stalled(CheckFailed):
    def __init__(self, seconds: float, waiting: int, health: int | None) -> None:
        says = f"says {health}" if health else "does not answer"
        super().__init__(
            "progress", f"no token for {seconds:.0f} s, {waiting} waiting; /health {says}"
        )
