"""Renders a chat for training, and finds the assistant's answers in the text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule.generation.chat import ChatTemplate

Message = dict[str, Any]
# They tie a result to its call, or are read by the trainer. A template that omits them loses no text.
_BOOKKEEPING = ("role", "weight", "tool_call_id")


@dataclass(frozen=True)
class Transcript:
    text: str
    answers: list[tuple[int, int]]  # Where each starts and stops.


class Chat:
    """The first `given` messages are the prompt, whoever speaks in them."""

    def __init__(
        self, template: ChatTemplate, messages: list[Message], variables: dict[str, Any], given: int = 1
    ) -> None:
        self._template = template
        self._messages = messages
        self._variables = variables
        self._answers = [
            n for n, turn in enumerate(messages) if n >= given and turn["role"] == "assistant" and turn.get("weight", 1)
        ]
        self._whole = self._render(messages)
        self._through = {n: self._render(messages[: n + 1]) for n in self._answers}

    def _render(self, messages: list[Message], *, opens_answer: bool = False) -> str:
        return self._template.render(messages, add_generation_prompt=opens_answer, **self._variables)

    def transcripts(self) -> list[Transcript]:
        """Each answer is learnt as the template writes it when it is the last turn, which is how it is generated.

        Answers share a transcript as long as later turns leave their text alone.
        """
        found = [Transcript(self._whole, [])]
        for n in reversed(self._answers):
            through = self._through[n]
            transcript = next((longer for longer in found if longer.text.startswith(through)), None)
            if transcript is None:
                transcript = Transcript(through, [])
                found.append(transcript)
            transcript.answers.append((self._start_of_answer(n), len(through)))
        return [transcript for transcript in reversed(found) if transcript.answers]

    def _start_of_answer(self, n: int) -> int:
        through = self._through[n]
        prompt = self._render(self._messages[:n], opens_answer=True)
        if through.startswith(prompt):
            return len(prompt)
        # The prompt opens a thought, or is laid out apart. The answer starts where other answers would differ.
        others = [self._render([*self._messages[:n], {"role": "assistant", "content": other}]) for other in "ab"]
        start = shared_length(through, *others)
        if start == shared_length(*others):
            return start
        # This turn is written unlike a plain answer, as a call is, and that may even change earlier turns.
        return max(start, shared_length(through, prompt))

    def unrendered(self) -> Iterator[tuple[str, str]]:
        """What the template leaves out: a field with its message's role, or a variable with an empty one."""
        for name, value in self._variables.items():
            others = {key: item for key, item in self._variables.items() if key != name}
            if name in ("tools", "documents") and value and self._is_same(self._messages, self._whole, others):
                yield name, ""
        for n, turn in enumerate(self._messages):
            # A field has to show in the first text that could hold it. Later ones may well drop old reasoning.
            last = next((answer for answer in self._answers if answer >= n), None)
            if last is None:
                break
            for key, value in turn.items():
                if key in _BOOKKEEPING or value in ("", [], {}) or (turn["role"], key) == ("tool", "name"):
                    continue
                if key == "content" and all(word in self._through[last] for word in re.findall(r"\w+", str(value))):
                    continue
                # Reasoning may come under two names, of which the template reads one.
                copies = [name for name in turn if name != "role" and turn[name] == value]
                changed = turn | dict.fromkeys(copies, f"x{value}" if isinstance(value, str) else None)
                messages = [*self._messages[:n], changed, *self._messages[n + 1 : last + 1]]
                if self._is_same(messages, self._through[last], self._variables):
                    yield key, turn["role"]

    def _is_same(self, messages: list[Message], text: str, variables: dict[str, Any]) -> bool:
        try:
            return self._template.render(messages, **variables) == text
        except InvalidArgument:  # The template needs what was changed, so it reads it.
            return False


def shared_length(*texts: str) -> int:
    differences = (n for n, characters in enumerate(zip(*texts, strict=False)) if len(set(characters)) > 1)
    return next(differences, min(map(len, texts)))
