"""A decoder's sessions, and the sequences that take their steps together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.generation.signature import Kind, Signature, State
from ferrule.graph import Array
from ferrule.providers import Device, move
from ferrule.session.binding import IOBinding
from ferrule.session.session import InferenceSession
from ferrule.session.values import OrtValue

PROMPT_PIECE = 256  # Tokens. Most models give the logits of every position, which take memory.
_LEAST_CAPACITY = 256
_SOURCE_ROLES = ("encoder_hidden_states", "encoder_attention_mask")


@dataclass(frozen=True)
class Decoder:
    session: InferenceSession
    signature: Signature
    starter: InferenceSession | None = None
    device: Device | None = None  # Where caches stay.

    @property
    def extends(self) -> bool:
        """Whether several tokens can follow a cache at once. Optimum's decoders with two branches take one."""
        return self.starter is None and "use_cache_branch" not in self.signature.inputs

    def start(self, source: Mapping[str, Array] | None = None) -> Batch:
        """One sequence with no tokens. `source` has the encoder's results, by their names or roles."""
        source = source or {}
        arrays = {role: source[role] for role in _SOURCE_ROLES if role in source}
        for state in self.signature.states:
            given = source.get(state.present) if state.kind is Kind.SOURCE else None
            arrays[state.name] = np.zeros((1, *state.shape), state.dtype) if given is None else given
        return Batch(self, [[]], arrays)


class Batch:
    """Sequences with their caches. A growing cache is padded on the left, and every other on the right."""

    def __init__(self, decoder: Decoder, tokens: list[list[int]], arrays: Mapping[str, Array]) -> None:
        self.tokens = tokens
        self._decoder = decoder
        self._signature = decoder.signature
        self._states = {state.name: state for state in decoder.signature.states}
        self._tensors = {name: move(x, decoder.device) for name, x in arrays.items()}
        self._binding: IOBinding | None = None
        self._mask: Any = None  # On the device, while tokens come one at a time.

    @property
    def length(self) -> int:
        return max(map(len, self.tokens))

    def is_long(self, more: int = 0) -> bool:
        limit = self._signature.short_context
        return limit is not None and self.length + more > limit

    def crosses_over(self, row: int) -> bool:
        """Whether its next token voids the cache."""
        return len(self.tokens[row]) == self._signature.short_context

    def read(self, prompt: Sequence[int]) -> Array:
        """Give the one sequence more tokens. Returns the logits of what follows."""
        is_first = not self.length
        size = PROMPT_PIECE if self._decoder.extends else 1
        if self._signature.takes_one_token and not (is_first and self._decoder.starter):
            size = 1
        elif not self._states or (is_first and (not self._decoder.extends or self.is_long(len(prompt)))):
            size = len(prompt)
        for start in range(0, len(prompt), size):
            logits = self.step([prompt[start : start + size]])
        return logits[0]

    def step(self, new: Sequence[Sequence[int]]) -> Array:
        """Equally many tokens for each sequence. Returns the float32 logits of what follows each."""
        held = np.array([len(tokens) if self._states else 0 for tokens in self.tokens])
        for tokens, added in zip(self.tokens, new, strict=True):
            tokens += added
        feed = self._feed(np.array(new if self._states else self.tokens), held)
        starter = self._decoder.starter
        logits = self._start(starter, feed) if starter is not None and not held.any() else self._advance(feed, held)
        return logits.reshape(len(self.tokens), -1, logits.shape[-1])[:, -1].astype(np.float32)

    def _feed(self, ids: Array, held: Array) -> dict[str, Array]:
        """By role."""
        places = held[:, None] + np.arange(ids.shape[1])
        mask = np.arange(self.length) <= places[:, -1:]
        return {
            "input_ids": ids,
            "attention_mask": mask[:, ::-1] if Kind.GROWING in self._signature.kinds else mask,
            "position_ids": places,
            "cache_position": places[0],
            "token_type_ids": np.zeros_like(ids),
            "use_cache_branch": held[:1] > 0,
            "num_logits_to_keep": np.array(1),
        }

    def _start(self, starter: InferenceSession, feed: Mapping[str, Array]) -> Array:
        given = {**feed, **self._tensors}
        names = [found.name for found in starter.get_outputs()]
        results = dict(
            zip(names, starter.run(None, {x.name: given[x.name] for x in starter.get_inputs()}), strict=True)
        )
        self._tensors |= {name: move(results[x.present], self._decoder.device) for name, x in self._states.items()}
        return results[self._signature.logits]

    def _advance(self, feed: Mapping[str, Array], held: Array) -> Array:
        self._make_room()
        is_first = not held.any()
        outputs = {found.name for found in self._decoder.session.get_outputs()} if is_first else ()
        # Only a first step gives the source's keys and values, unless the encoder has.
        replaced = [
            state
            for state in self._states.values()
            if state.kind in (Kind.GROWING, Kind.FIXED) or (state.kind is Kind.SOURCE and state.present in outputs)
        ]
        binding = self._binding = self._binding or self._bound(replaced)
        for role, found in self._signature.inputs.items():
            if role == "attention_mask" and (mask := self._kept_mask(feed, held)) is not None:
                binding.bind_ortvalue_input(found.name, OrtValue(mask))
            elif role in feed:
                x = np.asarray(feed[role], found.type.dtype.numpy, order="C")  # type: ignore[union-attr]
                rank = x.ndim if found.shape is None else len(found.shape)
                if role == "position_ids" and rank == 3:  # Text has the same position in time, height and width.
                    x = np.stack([x] * 3)
                binding.bind_cpu_input(found.name, x.reshape([1] * rank) if x.size == 1 else x)
        self._decoder.session.run_with_iobinding(binding)
        logits, *results = binding.get_outputs()
        for state, result in zip(replaced, results, strict=False):
            self._tensors[state.name] = result.data
            binding.bind_ortvalue_input(state.name, result)
        if is_first and Kind.SOURCE in self._signature.kinds:
            self._binding = None
        return logits.numpy()

    def _kept_mask(self, feed: Mapping[str, Array], held: Array) -> Any:
        """One as wide as the cache allows, so that the steps' sizes repeat and a device can replay them."""
        device = self._decoder.device
        signature = self._signature
        caches = [self._tensors[name] for name, state in self._states.items() if state.kind is Kind.IN_PLACE]
        is_only_counted = caches and signature.is_ragged and signature.short_context is None
        if (
            device is None
            or not is_only_counted
            or Kind.WINDOW in signature.kinds
            or feed["input_ids"].shape[1] > 1
            or not held.all()
        ):
            self._mask = None
            return None
        width = caches[0].shape[2] - 1
        dtype = signature.inputs["attention_mask"].type.dtype.numpy  # type: ignore[union-attr]
        if self._mask is None or self._mask.shape[1] != width or device.view(self._mask, 0, (1,)) is None:
            self._mask = device.upload((np.arange(width) <= held[:, None]).astype(dtype))
        else:
            for row, place in enumerate(held.tolist()):
                element = device.view(self._mask, row * width + place, (1,))
                assert element is not None
                device.write(element, np.ones(1, dtype))
        return self._mask

    def _bound(self, replaced: Sequence[State]) -> IOBinding:
        binding = self._decoder.session.io_binding()
        binding.bind_output(self._signature.logits)
        binding.outputs.update((state.present, self._decoder.device) for state in replaced)
        for role in _SOURCE_ROLES:
            if (found := self._signature.inputs.get(role)) is not None:
                if role not in self._tensors:
                    raise InvalidArgument(f"the decoder takes '{found.name}', but no encoder's file lies beside it")
                binding.bind_ortvalue_input(found.name, OrtValue(self._tensors[role]))
        for name, state in self._states.items():
            binding.bind_ortvalue_input(name, OrtValue(self._tensors[name]))
            if state.kind in (Kind.IN_PLACE, Kind.WINDOW):
                binding.bind_ortvalue_output(state.present, OrtValue(self._tensors[name]))
        return binding

    def _make_room(self) -> None:
        """A buffer that is exactly full would be taken for a cache that grows."""
        length = self.length
        names = [name for name, state in self._states.items() if state.kind is Kind.IN_PLACE]
        if names and self._tensors[names[0]].shape[2] <= length:
            for name in names:
                self._tensors[name] = move(
                    _stacked([move(self._tensors[name], None)], 2, _capacity(length)), self._decoder.device
                )
            self._binding = None

    def _used(self, name: str, rows: Sequence[int], length: int) -> Array:
        """Without the room that no token of `rows` takes."""
        x = move(self._tensors[name], None)
        kind = self._states[name].kind if name in self._states else None
        if kind is Kind.IN_PLACE:
            x = x[:, :, :length]
        elif kind is Kind.GROWING:
            x = x[:, :, x.shape[2] - length :]
        return x if list(rows) == list(range(len(x))) else x[list(rows)]

    def select(self, rows: Sequence[int]) -> Batch:
        """A copy of these sequences. One may come twice."""
        return _gathered([(self, rows)])

    def can_join(self, other: Batch) -> bool:
        is_aligned = self._signature.is_ragged or self.length == other.length
        return self._signature.takes_batches and is_aligned and self.is_long(1) == other.is_long(1)

    def joined(self, others: Sequence[Batch]) -> Batch:
        return _gathered([(batch, range(len(batch.tokens))) for batch in (self, *others)])

    def reusable(self, prompt: Sequence[int]) -> int:
        """How many tokens of `prompt` the one sequence has read. The last is always read anew, for its logits."""
        (tokens,) = self.tokens
        count = next((n for n, pair in enumerate(zip(tokens, prompt[:-1], strict=False)) if pair[0] != pair[1]), None)
        count = min(len(tokens), len(prompt) - 1) if count is None else count
        rewinds = self._signature.kinds <= {Kind.IN_PLACE, Kind.GROWING}
        is_valid = self._decoder.extends and self.is_long() == self.is_long(len(prompt) - len(tokens))
        if self.is_long() and count <= (self._signature.short_context or 0):
            return 0  # The pieces that follow would be read with the short table.
        return count if self._states and is_valid and (rewinds or count == len(tokens)) else 0

    def rewound(self, length: int) -> Batch:
        """A copy of the one sequence, with only its first tokens."""
        arrays = {}
        for name, state in self._states.items():
            x = self._used(name, [0], self.length)
            x = x[:, :, :length] if state.kind in (Kind.IN_PLACE, Kind.GROWING) else x
            arrays[name] = _stacked([x], 2, _capacity(length)) if state.kind is Kind.IN_PLACE else x.copy()
        return Batch(self._decoder, [self.tokens[0][:length]], arrays)


def _capacity(length: int) -> int:
    return max(_LEAST_CAPACITY, length + length // 2 + 1)


def _gathered(parts: Sequence[tuple[Batch, Sequence[int]]]) -> Batch:
    first = parts[0][0]
    tokens = [list(batch.tokens[row]) for batch, rows in parts for row in rows]
    arrays = {}
    for name in first._tensors:
        pieces = [batch._used(name, rows, max(len(batch.tokens[row]) for row in rows)) for batch, rows in parts]
        kind = first._states[name].kind if name in first._states else None
        axis = 1 if kind in (None, Kind.FIXED) else 2
        size = max(piece.shape[axis] for piece in pieces)
        arrays[name] = _stacked(pieces, axis, _capacity(size) if kind is Kind.IN_PLACE else size, kind is Kind.GROWING)
    return Batch(first._decoder, tokens, arrays)


def _stacked(pieces: Sequence[Array], axis: int, size: int, pads_left: bool = False) -> Array:
    """One after another along the first axis, each filled up with zeros to `size` along `axis`."""
    shape = [sum(map(len, pieces)), *pieces[0].shape[1:]]
    shape[axis] = size
    whole = np.zeros(shape, pieces[0].dtype)
    row = 0
    for piece in pieces:
        start = size - piece.shape[axis] if pads_left else 0
        whole[(slice(row, row + len(piece)), *[slice(None)] * (axis - 1), slice(start, start + piece.shape[axis]))] = (
            piece
        )
        row += len(piece)
    return whole
