"""Direct preference optimization (Rafailov et al., 2023): prefer the chosen answer more than the model did at first."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.graph import Array, Builder, DType, TensorType, Value, dims
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.answers import CONTEXT, PROMPT, TEMPLATE_ROLES, as_turns
from ferrule_ep_training.data.chats import shared_length
from ferrule_ep_training.data.examples import Example, Examples
from ferrule_ep_training.data.forms import Form, Role, Row
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.tasks.base import Defaults, Report
from ferrule_ep_training.tasks.language import ANSWERS, Decoder, answer_targets, token_losses

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

_PAIRS = dims.symbol("pairs")
_SIDES = ("chosen", "rejected")
_CHOSEN = Role("chosen", "the better answer", "chosen preferred", cells.text_or_turns, ("chosen",), is_target=True)
_REJECTED = Role("rejected", "the worse answer", "rejected", cells.text_or_turns, ("rejected",), is_target=True)


def _apart(row: Row) -> Row:
    """The answers may each start with the prompt, which then needs no column of its own."""
    chosen, rejected = (row[side] for side in _SIDES)
    if chosen == rejected:
        raise InvalidArgument("the chosen and the rejected answer are the same")
    if isinstance(chosen, str) and isinstance(rejected, str):
        if "prompt" in row:
            return row
        shared = shared_length(chosen, rejected)
        shared -= chosen[:shared].endswith(" ")  # A space belongs to the word after it.
    else:
        chosen, rejected = as_turns(chosen, "assistant"), as_turns(rejected, "assistant")
        if "prompt" in row and chosen[0]["role"] == "assistant":
            return row
        shared = next((n for n, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), 0)
    if not shared:
        raise InvalidArgument("it has no prompt, and its answers do not start with the same one")
    return row | {"prompt": chosen[:shared], "chosen": chosen[shared:], "rejected": rejected[shared:]}


class Preference(Decoder):
    """A batch has a row for each answer: first all chosen ones, then all rejected ones."""

    forms = (Form("a better and a worse answer", (_CHOSEN, _REJECTED), (PROMPT, CONTEXT, *TEMPLATE_ROLES)),)
    # With dropout, the model would differ from its start before it has learnt anything.
    defaults = Defaults(batch_size=8, epochs=1, fewest_steps=0, rate_factor=0.1, lora_rate=5e-5, dropout=0)
    metrics = ("loss", "accuracy", "reward_margin", "likelihood_accuracy")
    own_settings = ("beta",)
    compares_with_start = True

    @classmethod
    def recognizes(cls, config: Mapping[str, Any]) -> bool:
        return False

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.target_types = {
            "signs": TensorType(DType.FLOAT, [_PAIRS, ANSWERS]),
            "margins at the start": TensorType(DType.FLOAT, [_PAIRS]),
            **self.target_types,
        }
        self._beta = self.record.get("beta", settings.beta)
        self._at_start: dict[int, float] = {}

    def encode_row(self, row: Row) -> Iterable[Example]:
        whole = _apart(row)
        # A prompt that was cut from the answers is laid out already.
        is_verbatim = "prompt" not in row and isinstance(whole["prompt"], str)
        columns: dict[str, Array] = {}
        lengths = []
        for side in _SIDES:
            found = self.answers.examples(whole | {"completion": whole[side]}, is_verbatim=is_verbatim)
            if len(found) != 1:
                raise InvalidArgument(f"the template does not write the {side} answer as one text. Give it one turn")
            columns |= {f"{side} {name}": column for name, column in found[0].columns.items()}
            lengths.append(found[0].length)
        return [Example(2 * max(lengths), 1, columns)]

    def batch(self, examples: Examples, samples: Array) -> list[Array]:
        tokens, targets = (
            [cell for side in _SIDES for cell in examples.cells(f"{side} {name}", samples)]
            for name in ("tokens", "targets")
        )
        places, answers = answer_targets(targets)
        sides, pairs = np.divmod(places // max(map(len, targets)), len(samples))
        signs = np.zeros((len(samples), len(places)), np.float32)
        signs[pairs, np.arange(len(places))] = 1 - 2 * sides
        at_start = np.array([self._at_start.get(sample, 0) for sample in samples], np.float32)
        return [*self.inputs.feed(tokens).values(), signs, at_start, places, answers]

    def readout(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        """By how much each chosen answer's log-probability exceeds the rejected one's."""
        signs, _, places, answers = inputs[-4:]
        return [-g.ReduceSum(signs * token_losses(g, outputs[0], places, answers, self.most_tokens), [1], keepdims=0)]

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        gain = self.readout(g, outputs, inputs)[0] - inputs[-3]
        return g.ReduceSum(g.Softplus(gain * -self._beta), keepdims=0)

    def _measure_start(self, passes: Passes, examples: Examples, samples: Array) -> None:
        """Each pair is measured once, when it is first needed."""
        new = np.array([sample for sample in samples if sample not in self._at_start], np.int64)
        found: dict[int, float] = {}
        for piece in passes.pieces(examples.lengths[new]):
            _, margins = passes.reference(self.batch(examples, new[piece]))
            found.update(zip(new[piece].tolist(), margins.tolist(), strict=True))
        for part in passes.gather(found):
            self._at_start |= part

    def backward(self, passes: Passes, examples: Examples, samples: Array, step: int) -> float:
        self._measure_start(passes, examples, samples)
        return super().backward(passes, examples, samples, step)

    def dropout_rows(self, samples: Array) -> Array:
        return np.concatenate([2 * samples, 2 * samples + 1])

    def evaluate(self, passes: Passes, examples: Examples, samples: Array) -> Report:
        if passes.has_reference:
            self._measure_start(passes, examples, samples)
        loss, readouts = self.run(passes, examples, samples)
        margins = np.array([margin for (margin,) in readouts], np.float64)
        scores = {"likelihood_accuracy": float((margins > 0).mean())}
        if passes.has_reference:
            rewards = self._beta * (margins - [self._at_start[sample] for sample in samples])
            scores = {
                "loss": loss,
                "accuracy": float((rewards > 0).mean()),
                "reward_margin": float(rewards.mean()),
            } | scores
        return Report(scores)

    def show(self, examples: Examples, sample: int) -> dict[str, str]:
        return {
            f"{side} in « »": self.marked(
                *(examples.rows(f"{side} {name}", [sample]) for name in ("tokens", "targets"))
            )
            for side in _SIDES
        }

    def suggestion(self, out: str) -> str:
        return f"ferrule generate {shlex.quote(out)} --prompt 'some text'"
