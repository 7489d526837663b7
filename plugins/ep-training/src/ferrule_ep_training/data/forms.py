"""How a task describes the columns that it reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ferrule_ep_training.data import cells

# A checked record, keyed by role, with the "place" that it came from.
Row: TypeAlias = dict[str, Any]
# The cells of the first records that are not blank, by role. Under "columns" are the names of their columns.
Sample: TypeAlias = Mapping[str, list[Any]]


@dataclass(frozen=True)
class Role:
    """What one column is for."""

    key: str
    purpose: str
    names: str  # The usual ones, best first, in lower case and without spaces or underscores.
    check: Callable[[Any], Any] = cells.text
    flags: tuple[str, ...] = ()  # The settings that name the column, without their `_column`.
    is_target: bool = False  # What is to be predicted.
    is_path: bool = False  # Relative to the table that holds it.
    # For a role of several columns: whether one with this name and these cells belongs to it. `check` gets a dict.
    gathers: Callable[[str, list[Any]], bool] | None = None


def always(_: Sample) -> bool:
    return True


def mostly(values: Sequence[Any], test: Callable[[Any], bool]) -> bool:
    """So that one odd cell is named as such, and does not change the task."""
    return 2 * sum(map(test, values)) > len(values)


def only_if_named(_: Sample) -> bool:
    return False


@dataclass(frozen=True)
class Form:
    """One layout of a task's data."""

    kind: str  # What a row is, as in "one text to classify". The files of a job must agree on it.
    required: tuple[Role, ...]
    optional: tuple[Role, ...] = ()
    fits: Callable[[Sample], bool] = always  # Decides by the cells, where the user named no task.
    fits_encoder: Callable[[Sample], bool] = only_if_named  # Besides, for a model that cannot write.
    is_last_resort: bool = False  # It comes after the other forms of all tasks.
    second_text: str = ""  # How to use one more column of text, whose name follows.

    @property
    def roles(self) -> tuple[Role, ...]:
        return self.required + self.optional

    @property
    def takes_anything(self) -> bool:
        """One column of text fits any table, so other columns beside it need the user's word."""
        return self.is_last_resort and len(self.roles) == 1


TEXT = Role(
    "text",
    "the text",
    "text sentence content review utterance query message comment tweet document body input question "
    "text1 texta sentence1 sentencea question1 premise commenttext",
    flags=("text",),
)
TEXT_PAIR = Role(
    "text_pair",
    "the second text",
    "textpair text2 textb sentence2 sentenceb question2 hypothesis passage",
    flags=("text_pair",),
)
LABEL = Role(
    "label",
    "the class",
    "label labels category class target intent sentiment topic tag",
    cells.label,
    flags=("label",),
    is_target=True,
)
SCORE = Role(
    "label",
    "the score",
    "score similarity similarityscore relatedness relevance rating stars price value label labels target",
    cells.number,
    flags=("label",),
    is_target=True,
)


def texts_and(target: Role, verb: str, **options: Any) -> tuple[Form, Form]:
    """A pair of texts or a single one, with its target."""
    advice = f"To {verb} pairs of texts, give --text-pair-column"
    return (
        Form(f"a pair of texts to {verb}", (TEXT, TEXT_PAIR, target), **options),
        Form(f"one text to {verb}", (TEXT, target), second_text=advice, **options),
    )
