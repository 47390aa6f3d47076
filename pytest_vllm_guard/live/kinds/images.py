"""Cases of images for a live server. A miniature gets others, which transformers can judge."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import replace

from pytest_vllm_guard.live.client import RequestFailed
from pytest_vllm_guard.live.kinds import cases, samples
from pytest_vllm_guard.live.kinds.cases import Case, Wrong
from pytest_vllm_guard.live.kinds.replies import CHAT, Reply
from pytest_vllm_guard.live.kinds.speech import Speech
from pytest_vllm_guard.live.kinds.subject import Subject

_SIZE, _OTHER_SIZES = (224, 224), ((360, 150), (100, 260), (64, 48))
_QUESTION = {"type": "text", "text": "Which colours do you see?"}


class Images:
    def __init__(self, subject: Subject, speech: Speech, draws: random.Random) -> None:
        self._subject, self._speech, self._draws = subject, speech, draws

    def chats(self) -> Iterator[Case]:
        """Only a first request tells whether a server takes images. Most do not."""
        self._speech.require_chat()

        def image(size: tuple[int, int] = _SIZE) -> bytes:
            return samples.image(self._draws.randrange(1 << 31), *size)

        one = image()
        first, *others = [
            _chat("an image that repeats", one),
            _chat("another image of the same size", image()),
            *(_chat("an image of {} by {} pixels".format(*e), image(e)) for e in _OTHER_SIZES),
        ]
        if not (repeated := self._repeated(first)):
            return
        yield repeated
        yield from (self._repeated(each) or each for each in others)
        two = _chat("two images in a prompt", one, one)
        yield replace(two, if_refused="The server takes only one image in a prompt.")

    def _repeated(self, case: Case) -> Case | None:
        """Sends it alone first. Returns None if the server does not take it.

        Two requests with one new image would race for vLLM's cache, which can harm a live engine.
        """
        subject = self._subject
        try:
            first = cases.send(subject, case, is_streamed=False).counted
        except RequestFailed as failure:
            if failure.timed_out or subject.server.health() != 200:
                raise
            return None

        def is_as_long(_: Case, reply: Reply) -> None:
            if first and reply.counted and reply.counted[0] != first[0]:
                words = "has {} tokens in its prompt, and the same request had {}"
                raise Wrong("other_prompt", words, reply.counted[0], first[0])

        return replace(case, oracle=is_as_long)


def _chat(name: str, *images: bytes) -> Case:
    content = [*(samples.as_a_part("image", each) for each in images), _QUESTION]
    return Case(name, CHAT, {"messages": [{"role": "user", "content": content}], "max_tokens": 8})
