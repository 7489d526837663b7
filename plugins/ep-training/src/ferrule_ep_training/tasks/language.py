"""What the tasks that predict tokens share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Model
from ferrule.generation.text import TextFiles
from ferrule.graph import Array, Builder, DType, TensorType, Value, dims
from ferrule.ops import cast, reshape
from ferrule.passes import permutation
from ferrule_ep_training import scoring
from ferrule_ep_training.data import cells
from ferrule_ep_training.data.answers import CONTEXT, PROMPT, TEMPLATE_ROLES, AnswerEncoder
from ferrule_ep_training.data.examples import IGNORED, Example, Examples, padded
from ferrule_ep_training.data.forms import TEXT, Form, Role, Row
from ferrule_ep_training.models.config import MODEL_FILE, token_limit
from ferrule_ep_training.models.draft import Draft, Targets
from ferrule_ep_training.models.inputs import logits_name
from ferrule_ep_training.settings import Settings
from ferrule_ep_training.step.output_layer import LINEAR_CROSS_ENTROPY
from ferrule_ep_training.tasks.base import Head, Report, TextTask

if TYPE_CHECKING:
    from ferrule_ep_training.step.passes import Passes

ANSWERS = dims.symbol("answers")  # The tokens of a batch that count in the loss.
USUAL_NEW_TOKENS = 256
MOST_SCORES = 1 << 24  # A pass that may have more computes them for a part of the vocabulary at a time.
_PARTS = 4  # Such a part has this many times fewer.
MESSAGES = Role("messages", "the chat", "messages conversations conversation chat", cells.messages, ("messages",))


def answer_targets(targets: Sequence[Array]) -> list[Array]:
    """Where the tokens that count lie in the padded batch, and which they are."""
    flat = padded(targets, IGNORED)[0].ravel()
    places = np.flatnonzero(flat != IGNORED)
    return [places, flat[places]]


def _output_layer(g: Builder, logits: Value) -> tuple[Value, Value, Value | None] | None:
    """Its input, its weight and its bias, if it is a plain linear layer."""
    if (node := logits.made_by("Identity", "Cast")) is not None:
        return _output_layer(g, node.operands[0])
    if (node := logits.made_by("MatMul")) is not None and [x.rank for x in node.operands] == [3, 2]:
        return node.operands[0], node.operands[1], None
    if (node := logits.made_by("Add")) is not None:
        product, bias = node.operands
        if bias.size == logits.shape[2] == bias.shape[-1] and (layer := _output_layer(g, product)) is not None:
            bias = reshape(g, cast(g, bias, layer[0].dtype), [bias.size])
            return layer[0], layer[1], bias if layer[2] is None else layer[2] + bias
    return None


def _rows(g: Builder, x: Value, places: Value) -> Value:
    return g.Gather(reshape(g, x, [x.shape[0] * x.shape[1], x.shape[2]]), places, axis=0)


def token_losses(g: Builder, logits: Value, places: Value, tokens: Value, most_tokens: int) -> Value:
    """The output layer is the largest product, so it runs only for the tokens at `places`: `most_tokens` at most."""
    if logits.rank != 3:
        raise InvalidArgument(f"the model gives {logits.type}, not scores for each token, so it is no language model")
    if (layer := _output_layer(g, logits)) is None:
        scores = _rows(g, logits, places)
    else:
        x, table, bias = layer
        x = _rows(g, x, places)
        if isinstance(size := table.shape[1], int) and size * most_tokens > MOST_SCORES and x.dtype is DType.FLOAT:
            axis = 1
            if (node := table.made_by("Transpose")) is not None and tuple(permutation(node)) == (1, 0):
                table = node.operands[0]
                axis = 0
            width = 1 << max(min(MOST_SCORES // most_tokens, size) // _PARTS, 1).bit_length() - 1
            return g.emit(LINEAR_CROSS_ENTROPY, x, table, tokens, bias, outputs=2, axis=axis, width=width)[0]
        scores = x @ table if bias is None else x @ table + bias
    return g.SoftmaxCrossEntropyLoss(cast(g, scores, DType.FLOAT), tokens, reduction="none")


class TokenPrediction(TextTask):
    """Its examples have the `targets` that follow each of their tokens."""

    writes_text = True

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.target_types = dict.fromkeys(("places", "tokens"), TensorType(DType.INT64, [ANSWERS]))

    @property
    def most_tokens(self) -> int:
        """In a pass."""
        batch = (self.settings.batch_size or self.defaults.batch_size) * self.max_length
        return min(max(self.settings.micro_batch_tokens, self.max_length), batch)

    def loss(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> Value:
        return g.ReduceSum(token_losses(g, outputs[0], inputs[-2], inputs[-1], self.most_tokens), keepdims=0)

    def readout(self, g: Builder, outputs: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
        return []

    def evaluate(self, passes: Passes, examples: Examples, samples: Array) -> Report:
        loss = self.run(passes, examples, samples)[0]
        return Report({"loss": loss, "perplexity": scoring.perplexity(loss)})

    def text_of(self, tokens: Iterable[int]) -> str:
        return str(self.files.tokenizer.decode(list(map(int, tokens))))


class Decoder(TokenPrediction):
    """A model that continues a text."""

    head = Head("AutoModelForCausalLM", "CAUSAL_LM")
    rows_at_once = 4

    @classmethod
    def adapt(cls, draft: Draft, targets: Targets) -> None:
        """A model that sees the next token would learn to copy it, and show a fine loss. An export checks itself."""
        if draft.exported is not None:
            return
        scores = draft.probe(logits_name(draft.model), draft.text_feed(np.array([[1, 2, 3], [1, 2, 4]])))
        if scores.ndim != 3 or not np.allclose(scores[0, :2], scores[1, :2], rtol=1e-4, atol=1e-5):
            raise InvalidArgument(
                "the data is text to continue, but the model is not a causal language model. "
                "Use one such as GPT-2 or Llama, give --label-column to classify, or name another --task."
            )
        if scores.shape[-1] < TextFiles(draft.path).tokenizer.get_vocab_size(with_added_tokens=False):
            raise InvalidArgument(f"the model's output has the width {scores.shape[-1]}, not a score for each token")

    def __init__(self, model: Model, path: Path, settings: Settings) -> None:
        super().__init__(model, path, settings)
        self.may_pad = True  # No token sees the padding after it.
        outputs = {found.name for found in model.outputs}
        present = {
            name: "present" + name.removeprefix("past").removeprefix("_key_values") for name in self.inputs.caches
        }
        self._present = present if outputs >= set(present.values()) else {}

    @functools.cached_property
    def answers(self) -> AnswerEncoder:
        return AnswerEncoder(self.files, self.max_length, self.settings, self.notices)

    def marked(self, tokens: Array, targets: Array) -> str:
        """The text, with what is learnt between « and »."""
        whole = [*tokens, *targets[-1:][targets[-1:] != IGNORED]]
        runs = itertools.groupby(zip(whole, [False, *(targets != IGNORED)], strict=False), lambda pair: pair[1])
        texts = [(self.decode(token for token, _ in run), is_learnt) for is_learnt, run in runs]
        return "".join(f"«{text}»" if is_learnt else text for text, is_learnt in texts)

    def input_forms(self) -> list[Form]:
        chat = Role("messages", MESSAGES.purpose, MESSAGES.names, cells.turns, MESSAGES.flags)
        layouts = [((chat,), TEMPLATE_ROLES), ((PROMPT,), (CONTEXT, *TEMPLATE_ROLES)), ((TEXT,), ())]
        return [Form("a text to continue", required, optional) for required, optional in layouts]

    def encode_input(self, row: Row) -> Iterable[Example]:
        tokens = self.answers.question(row)
        if not 0 < len(tokens) < (limit := token_limit(self.config) or len(tokens) + 1):
            raise InvalidArgument(f"the prompt has {len(tokens)} tokens, but the model reads from 1 to {limit - 1}")
        return [Example(len(tokens), 1, {"tokens": np.array(tokens, np.int32)})]

    def predict(self, passes: Passes, examples: Examples, rows: Sequence[Row]) -> list[dict[str, Any]]:
        prompts = examples.cells("tokens", range(len(examples)))
        return [{"prediction": self.text_of(self._continuation(passes, prompt))} for prompt in prompts]

    def _continuation(self, passes: Passes, prompt: Array) -> list[int]:
        """The likeliest token at each step."""
        tokens = list(map(int, prompt))
        end = len(tokens) + (self.max_new_tokens or USUAL_NEW_TOKENS)
        stops = self.files.stop_tokens
        cache: dict[str, Any] = {}
        while len(tokens) < min(end, token_limit(self.config) or end):
            feed = self.inputs.feed([np.array(tokens)]) | {"use_cache_branch": np.array([bool(cache)])}
            if cache:
                feed |= {name: feed[name][:, -1:] for name in ("input_ids", "position_ids") if name in feed}
            found = passes.call(MODEL_FILE, feed | cache)
            cache = {name: found[output] for name, output in self._present.items()}
            if (token := int(found[self.outputs[0]][0, -1].argmax())) in stops:
                break
            tokens.append(token)
        return tokens[len(prompt) :]
