"""Feeds tokens to a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.errors import InvalidArgument
from ferrule.formats import Declaration, Model
from ferrule.graph import Array, Constant, DType, TensorType, dims
from ferrule_ep_training.data.examples import padded
from ferrule_ep_training.models.config import pad_token

BATCH = dims.symbol("batch")
LENGTH = dims.symbol("length")
TARGET_LENGTH = dims.symbol("target_length")
_TOKEN_INPUTS = {
    **dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids"), LENGTH),
    **dict.fromkeys(("decoder_input_ids", "decoder_attention_mask"), TARGET_LENGTH),
}


class TextInputs:
    """A decoder's cache is empty."""

    def __init__(self, model: Model, config: dict[str, Any]) -> None:
        names = [found.name for found in model.inputs]
        if "input_ids" not in names:
            raise InvalidArgument(f"{model.source} has no input 'input_ids', so it is not a model of text")
        self.types: dict[str, TensorType] = {}
        self.constants: dict[str, Constant] = {}
        self.caches: dict[str, tuple[int, int, int]] = {}
        self.pad_token = pad_token(config)
        for found in model.inputs:
            dtype = getattr(found.type, "dtype", None) or DType.INT64
            if found.name in _TOKEN_INPUTS:
                if any(isinstance(size, int) for size in found.shape or ()):
                    raise InvalidArgument(
                        f"the input '{found.name}' has the fixed shape {list(found.shape or ())}. "
                        "Export the model with a dynamic batch size and length."
                    )
                self.types[found.name] = TensorType(dtype, [BATCH, _TOKEN_INPUTS[found.name]])
            elif found.name == "use_cache_branch":
                self.constants[found.name] = Constant.of([False])
            else:
                self.caches[found.name] = empty_cache(found, config)
                self.types[found.name] = TensorType(dtype, [BATCH, *self.caches[found.name]])

    def feed(
        self,
        sequences: Sequence[Array],
        token_types: Sequence[Array] | None = None,
        decoder_sequences: Sequence[Array] | None = None,
    ) -> dict[str, Array]:
        """The sequences are padded at their ends."""
        tokens, mask = padded(sequences, self.pad_token)
        given = {
            "input_ids": tokens,
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(tokens) if token_types is None else padded(token_types, 0)[0],
            "position_ids": np.indices(tokens.shape)[1],
        }
        if decoder_sequences is not None:
            given["decoder_input_ids"], given["decoder_attention_mask"] = padded(decoder_sequences, self.pad_token)
        elif "decoder_input_ids" in self.types:
            raise InvalidArgument("the model has an encoder and a decoder, so it is for --task seq2seq")
        given |= {name: np.zeros((len(tokens), *shape)) for name, shape in self.caches.items()}
        return {name: np.ascontiguousarray(given[name], found.dtype.numpy) for name, found in self.types.items()}


def empty_cache(found: Declaration, config: Mapping[str, object]) -> tuple[int, int, int]:
    if not found.name.startswith("past") or len(found.shape or ()) != 4 or found.shape is None:
        raise InvalidArgument(
            f"the model has the input '{found.name}', but text gives only {', '.join(_TOKEN_INPUTS)} and an empty cache"
        )
    decoder = config.get("decoder")
    known = {**config, **(decoder if isinstance(decoder, dict) else {})}
    heads = found.shape[1] if isinstance(found.shape[1], int) else known.get("num_key_value_heads")
    size = found.shape[3] if isinstance(found.shape[3], int) else known.get("head_size", known.get("head_dim"))
    if not isinstance(heads, int) or not isinstance(size, int):
        raise InvalidArgument(f"config.json must give num_key_value_heads and head_dim, for the input '{found.name}'")
    return heads, 0, size


def logits_name(model: Model) -> str:
    names = [found.name for found in model.outputs]
    return "logits" if "logits" in names else names[0]
