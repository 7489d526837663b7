"""Wraps a Hugging Face model so that its key-value cache is plain inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class Tracing:
    """What to export."""

    module: torch.nn.Module
    inputs: dict[str, torch.Tensor]
    axes: dict[str, dict[int, str]]
    output_names: list[str] | None = None
    second: dict[str, torch.Tensor] | None = None  # Inputs of another shape, where growing the first will not do.
    companions: Sequence[Any] = ()  # Each has a `save_pretrained`.


def _cache_of(tensors: Sequence[torch.Tensor]) -> Any:
    import transformers

    cache = transformers.DynamicCache()
    for layer in range(len(tensors) // 2):
        cache.update(tensors[2 * layer], tensors[2 * layer + 1], layer)
    return cache


def _tensors_of(cache: Any, side: str = "") -> dict[str, torch.Tensor]:
    return {
        f"{n}.{side}{kind}": x
        for n, layer in enumerate(cache.layers)
        for kind, x in (("key", layer.keys), ("value", layer.values))
    }


class _Wrapper(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model


class _WithCache(_Wrapper):
    def forward(self, *values: torch.Tensor) -> Any:
        input_ids, attention_mask, position_ids, *past = values
        cache = _cache_of(past)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return logits, *_tensors_of(cache).values()


def _contiguous(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in inputs.items()}


def decoder_tracing(model: Any, tokens: torch.Tensor) -> Tracing:
    """`tokens` are [2, 5]."""
    caches = _tensors_of(model.eval()(input_ids=tokens, use_cache=True).past_key_values)

    def inputs(batch: int, past: int, new: int) -> dict[str, torch.Tensor]:
        given = {"input_ids": tokens[:batch, :new], "attention_mask": torch.ones(batch, past + new, dtype=torch.int64)}
        given["position_ids"] = torch.arange(past, past + new).repeat(batch, 1)
        return _contiguous(given | {f"past_key_values.{name}": x[:batch, :, :past] for name, x in caches.items()})

    axes = {name: {0: "batch", 2: "past"} if "." in name else {0: "batch", 1: "sequence"} for name in inputs(2, 4, 3)}
    axes["attention_mask"][1] = "total"
    outputs = ["logits", *(f"present.{name}" for name in caches)]
    return Tracing(_WithCache(model), inputs(2, 4, 3), axes, outputs, inputs(1, 5, 1))


class _Encoder(_Wrapper):
    """Gives the keys and values that each of the decoder's layers takes from the source."""

    def forward(self, *values: torch.Tensor) -> Any:
        import transformers

        input_ids, attention_mask = values
        cache = transformers.EncoderDecoderCache(_cache_of(()), _cache_of(()))
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "decoder_input_ids": input_ids}
        self.model(**inputs, past_key_values=cache, use_cache=True)
        return tuple(_tensors_of(cache.cross_attention_cache).values())


class _Decoder(_Wrapper):
    def forward(self, *values: torch.Tensor) -> Any:
        import transformers

        input_ids, source_mask, *past = values
        cache = transformers.EncoderDecoderCache(_cache_of(past[: len(past) // 2]), _cache_of(past[len(past) // 2 :]))
        unread = torch.zeros(*source_mask.shape, self.model.config.hidden_size)  # The cache stands in for it.
        inputs = {"decoder_input_ids": input_ids, "attention_mask": source_mask, "encoder_outputs": (unread,)}
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return logits, *_tensors_of(cache.self_attention_cache).values()


def seq2seq_tracings(model: Any, tokens: torch.Tensor) -> tuple[Tracing, Tracing]:
    """The encoder, and one step of the decoder. `tokens` are [2, 5]."""
    mask = torch.ones_like(tokens)
    cache = model.eval()(input_ids=tokens, decoder_input_ids=tokens[:, :4], use_cache=True).past_key_values
    own = _tensors_of(cache.self_attention_cache, "decoder.")
    source = _tensors_of(cache.cross_attention_cache, "encoder.")
    inputs = {"input_ids": tokens, "attention_mask": mask}
    axes = {name: {0: "batch", 1: "source"} for name in inputs}
    encoder = Tracing(_Encoder(model), inputs, axes, [f"present.{name}" for name in source])
    inputs = {"input_ids": tokens[:, :1], "encoder_attention_mask": mask}
    axes = {"input_ids": {0: "batch"}, "encoder_attention_mask": {0: "batch", 1: "source"}}
    for name, x in (own | source).items():
        inputs[f"past_key_values.{name}"] = x
        axes[f"past_key_values.{name}"] = {0: "batch", 2: "past" if name in own else "source"}
    return encoder, Tracing(
        _Decoder(model), _contiguous(inputs), axes, ["logits", *(f"present.{name}" for name in own)]
    )


class _SpeechEncoder(_Wrapper):
    def forward(self, *values: torch.Tensor) -> Any:
        import transformers

        cache = transformers.EncoderDecoderCache(_cache_of(()), _cache_of(()))
        start = torch.zeros(values[0].shape[0], 1, dtype=torch.int64)
        self.model(input_features=values[0], decoder_input_ids=start, past_key_values=cache, use_cache=True)
        return tuple(_tensors_of(cache.cross_attention_cache).values())


class _SpeechDecoder(_Decoder):
    def forward(self, *values: torch.Tensor) -> Any:
        input_ids, *past = values
        return super().forward(input_ids, torch.ones_like(past[-1][:, 0, :, 0]), *past)


def speech_tracings(model: Any, tokens: torch.Tensor) -> tuple[Tracing, Tracing]:
    """As `seq2seq_tracings`, for Whisper. Its sound always has one length, and so no mask."""
    config = model.config
    shape = 2, config.num_mel_bins, 2 * config.max_source_positions
    sound = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    cache = model.eval()(input_features=sound, decoder_input_ids=tokens[:, :4], use_cache=True).past_key_values
    own = _tensors_of(cache.self_attention_cache, "decoder.")
    source = _tensors_of(cache.cross_attention_cache, "encoder.")
    outputs = [f"present.{name}" for name in source]
    inputs = {"input_features": sound}
    encoder = Tracing(
        _SpeechEncoder(model), inputs, {"input_features": {0: "batch"}}, outputs, {"input_features": sound[:1]}
    )
    inputs = {"input_ids": tokens[:, :1]} | {f"past_key_values.{name}": x for name, x in (own | source).items()}
    axes = {name: {0: "batch", 2: "past"} if "decoder" in name else {0: "batch"} for name in inputs}
    outputs = ["logits", *(f"present.{name}" for name in own)]
    return encoder, Tracing(_SpeechDecoder(model), _contiguous(inputs), axes, outputs)
