"""The errors that a user's test may raise or expect."""

from pytest_vllm_guard.core.errors import CheckFailed, NotChecked, Stalled, StartFailed

__all__ = ["CheckFailed", "NotChecked", "Stalled", "StartFailed"]
