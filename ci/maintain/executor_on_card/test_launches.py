"""The executor's own tests, where each launch that finishes is repeated on the card."""

from ci.maintain.executor_on_card.both import on_both  # noqa: F401
from tests.simulator.test_executor import *  # noqa: F403
