"""Attribute values that ONNX does not define, and that onnxruntime reads in a way that files rely on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ferrule.formats.upgrades.draft import ALWAYS, Draft, before
from ferrule.graph import Node


def _has(name: str, test: Callable[[Any], bool]) -> Callable[[Node], bool]:
    return lambda node: name in node.attributes and test(node.attributes[name])


@before(ALWAYS, "RoiAlign", when=_has("mode", lambda mode: isinstance(mode, str) and not mode.islower()))
def _mode_in_capitals(draft: Draft) -> None:
    draft.attributes["mode"] = draft.attributes["mode"].lower()


@before(ALWAYS, "Resize", when=_has("nearest_mode", lambda mode: mode == ""))
def _empty_nearest_mode(draft: Draft) -> None:
    draft.attributes["nearest_mode"] = "floor_up_ceil_down"


@before(ALWAYS, "ScatterElements", "ScatterND", when=_has("reduction", lambda reduction: reduction == ""))
def _empty_reduction(draft: Draft) -> None:
    del draft.attributes["reduction"]


@before(ALWAYS, "LayerNormalization", when=_has("stash_type", lambda code: code == 0))
def _undefined_stash_type(draft: Draft) -> None:
    del draft.attributes["stash_type"]


@before(ALWAYS, "RNN", "GRU", "LSTM", when=_has("clip", lambda clip: isinstance(clip, float) and clip < 0))
def _negative_clip(draft: Draft) -> None:
    del draft.attributes["clip"]


@before(ALWAYS, "Attention", when=_has("qk_matmul_output_mode", lambda mode: mode == -1))
def _no_output_of_scores(draft: Draft) -> None:
    if len(draft.outputs) < 4:
        del draft.attributes["qk_matmul_output_mode"]


def _has_empty_setting(node: Node) -> bool:
    return any(value.constant is not None and value.constant.size == 0 for value in node.inputs[2:] if value)


@before(ALWAYS, "NonMaxSuppression", when=_has_empty_setting)
def _empty_settings(draft: Draft) -> None:
    for position, value in enumerate(draft.inputs[2:], 2):
        if value is not None and value.constant is not None and value.constant.size == 0:
            draft.inputs[position] = None
