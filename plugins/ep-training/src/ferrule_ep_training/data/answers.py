"""Turns a chat, or a prompt and its completion, into tokens, and marks those of the answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.generation.chat import ChatTemplate
from ferrule.generation.text import TextFiles
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.chats import Chat, Message
from ferrule_ep_training.data.columns import is_ignored, listing
from ferrule_ep_training.data.examples import IGNORED, Example
from ferrule_ep_training.data.forms import Role, Row
from ferrule_ep_training.data.notices import Notices
from ferrule_ep_training.settings import Settings

PROMPT = Role("prompt", "the prompt", "prompt instruction question input query", cells.text_or_turns, ("prompt",))
CONTEXT = Role("context", "the end of the prompt", "input context passage", flags=("context",))
# What a chat template reads beside the messages.
TEMPLATE_ROLES = (
    Role("system", "the system message", "system systemprompt"),
    Role("tools", "the tools", "tools", cells.objects),
    Role("documents", "the documents", "documents", cells.objects),
    Role("variables", "the template's variables", "chattemplatekwargs", cells.variables),
)
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHAT_COLUMNS = ("messages", "system", "tools", "documents", "variables")
# Without one of these, an answer is wrong or has no cause. Any other field that a template omits is reported.
_ESSENTIAL_FIELDS = ("tool_calls", "function_call", "tools", "documents", "reasoning_content", "reasoning", "thinking")


def next_token_example(tokens: Sequence[int], is_answer: Sequence[bool] | None = None) -> Example:
    ids = np.array(tokens, np.int32)
    targets = ids[1:] if is_answer is None else np.where(is_answer[1:], ids[1:], IGNORED).astype(np.int32)
    return Example(len(targets), int((targets != IGNORED).sum()), {"tokens": ids[:-1], "targets": targets})


class AnswerEncoder:
    def __init__(self, files: TextFiles, max_length: int, settings: Settings, notices: Notices) -> None:
        self._files = files
        self._max_length = max_length
        self._settings = settings
        self._notices = notices
        self.end = [] if files.end_token is None else [files.end_token]

    def tokens(self, text: str) -> list[int]:
        return self._files.encode(text, add_special_tokens=False)

    def _is_chat(self, row: Row) -> bool:
        has_turns = any(isinstance(row.get(role), list) for role in ("prompt", "completion"))
        return bool(self._files.chat_template or has_turns or any(column in row for column in _CHAT_COLUMNS))

    def examples(self, row: Row, *, is_verbatim: bool = False) -> list[Example]:
        """Several, where the template rewrites earlier turns. Text that `is_verbatim` gets no template."""
        if self._is_chat(row) and not is_verbatim:
            sequences = list(self._chat(row))
        else:  # The prompt gets the tokens that it will have when it is asked.
            prompt = self._files.encode(_prompt(row))
            answer = self.tokens(row["completion"]) + self.end
            sequences = [(prompt + answer, [False] * len(prompt) + [True] * len(answer))]
        room = self._max_length + 1  # The last token is only a target.
        fitting = [(tokens, is_answer) for tokens, is_answer in sequences if any(is_answer[1:room])]
        if sequences and not fitting:
            raise InvalidArgument(f"its answer does not start within {self._max_length} tokens (see --max-length)")
        if any(len(tokens) > room for tokens, _ in sequences):
            self._notices.note_cut(row["place"], self._max_length)
        return [next_token_example(tokens[:room], is_answer[:room]) for tokens, is_answer in fitting]

    def question(self, row: Row) -> list[int]:
        """The tokens that ask for an answer. Of a chat that ends with one, they ask for that again."""
        if "text" in row or not self._is_chat(row):
            return self._files.encode(row.get("text") or _prompt(row))
        messages = self._messages(row)[0]
        if len(messages) > 1 and messages[-1]["role"] == "assistant":
            del messages[-1]
        return self.tokens(self._template(row).render(messages, add_generation_prompt=True, **_variables(row)))

    def _template(self, row: Row) -> ChatTemplate:
        if self._files.chat_template is None:
            if any(role.key in row for role in TEMPLATE_ROLES) and "messages" not in row:
                advice = "Use a chat model, or leave the system message and the tools out with --ignore-column"
            else:
                advice = "Use prompt and completion columns of plain text, or a chat model"
            raise InvalidArgument(f"the model has no chat template. {advice}")
        return self._files.chat_template

    def _messages(self, row: Row) -> tuple[list[Message], int]:
        """And how many of them are only the prompt."""
        if "messages" in row:
            given, answers = row["messages"][:1], row["messages"][1:]
        else:
            given = as_turns(_prompt(row), "user")
            answers = as_turns(row["completion"], "assistant") if "completion" in row else []
        system = {"role": "system", "content": row.get("system")}
        if "system" in row and given[0] != system:
            given = [system, *given]
        messages = [
            {key: x for key, x in turn.items() if key in ("role", "content") or not is_ignored(key, self._settings)}
            for turn in given + answers
        ]
        return messages, 1 if "messages" in row else len(given)

    def _chat(self, row: Row) -> Iterator[tuple[list[int], list[bool]]]:
        """Tokens, and whether each is part of an answer."""
        template = self._template(row)
        messages, given = self._messages(row)
        if not any(turn["role"] == "assistant" for turn in messages[given:]):
            raise InvalidArgument("its completion has no turn by the assistant to learn")
        try:
            chat = Chat(template, messages, _variables(row), given)
        except InvalidArgument as error:
            if any("tool_calls" in turn for turn in messages):
                raise InvalidArgument(f"{error}. This chat has 'tool_calls', which it may not support") from None
            raise
        self._account_for(chat, messages, row["place"])
        for transcript in chat.transcripts():
            encoded = self._files.tokenizer.encode(transcript.text, add_special_tokens=False)
            ends = [end for _, end in encoded.offsets]
            yield encoded.ids, [any(start < end <= stop for start, stop in transcript.answers) for end in ends]

    def _account_for(self, chat: Chat, messages: list[dict[str, Any]], place: str) -> None:
        """Refuses or counts each part of a chat that will not be learnt as the user may expect."""
        omitted = list(dict.fromkeys(chat.unrendered()))
        if essential := [field for field, _ in omitted if field in _ESSENTIAL_FIELDS]:
            flags = " ".join(f"--ignore-column {field}" for field in essential)
            raise InvalidArgument(
                f"the model's chat template leaves out {listing(essential)}. "
                f"Use a model whose template does not, or give {flags}"
            )
        for field, role in omitted:
            self._notices.count(
                f"chats in which the template leaves out all or part of {field!r} in a turn by {role!r}", place
            )
        if messages[0]["role"] == "assistant":
            self._notices.count("opening turns by the assistant, which answer nothing and are not learnt", place)
        if messages[-1]["role"] != "assistant":
            self._notices.count("chats whose last turn has no answer to learn", place)
        for turn in messages:
            if turn["role"] not in _USUAL_ROLES:
                self._notices.count(f"turns by {turn['role']!r}, which are read but not learnt as answers", place)
            elif turn["role"] == "assistant" and not turn.get("weight", 1):
                self._notices.count("answers that are not learnt because their weight is 0", place)


def as_turns(given: str | list[Message], role: str) -> list[Message]:
    return [{"role": role, "content": given}] if isinstance(given, str) else given


def _prompt(row: Row) -> Any:
    if "context" in row and not isinstance(row["prompt"], str):
        raise InvalidArgument("a prompt of messages takes no context. Put it into a message")
    return f"{row['prompt']}\n\n{row['context']}" if "context" in row else row["prompt"]


def _variables(row: Row) -> dict[str, Any]:
    return row.get("variables", {}) | {name: row[name] for name in ("tools", "documents") if name in row}
