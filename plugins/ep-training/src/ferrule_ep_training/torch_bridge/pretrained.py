"""Loads a Hugging Face model to export. Only safetensors are read, since a pickle can run code."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from ferrule.errors import InvalidArgument

_OPTIONS = {"dtype": torch.float32, "use_safetensors": True, "attn_implementation": "eager"}
_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def find_file(source: str, name: str) -> str | None:
    import transformers

    return transformers.utils.cached_file(source, name, _raise_exceptions_for_missing_entries=False)


def load_pretrained(source: str) -> Any:
    """A LoRA adapter is merged into the model that it names."""
    import transformers

    if (adapter_config := find_file(source, "adapter_config.json")) is not None:
        return _load_merged(source, json.loads(Path(adapter_config).read_bytes()))
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    return _architecture(config).from_pretrained(source, **_OPTIONS)


def _architecture(config: Any) -> Any:
    import transformers

    return getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)


def _load_merged(source: str, adapter: dict[str, Any]) -> Any:
    import peft
    import transformers

    base = adapter.get("base_model_name_or_path")
    if adapter.get("peft_type") != "LORA" or not base or not find_file(source, "adapter_model.safetensors"):
        raise InvalidArgument(
            f"'{source}' is an adapter, but not a LoRA in adapter_model.safetensors that names its base model. "
            "Load it with peft, and call ferrule_ep_training.export(module, path, inputs)."
        )
    try:
        # The adapter's own configuration has the classes of a new head.
        home = source if find_file(source, "config.json") else base
        config = transformers.AutoConfig.from_pretrained(home, trust_remote_code=False)
        task = _CLASS_OF_TASK.get(adapter.get("task_type", ""))
        kind = getattr(transformers, task) if task else _architecture(config)
        model = kind.from_pretrained(base, config=config, ignore_mismatched_sizes=home == source, **_OPTIONS)
    except (OSError, ValueError) as error:
        raise InvalidArgument(
            f"cannot load '{base}', which the adapter '{source}' was trained on: {error}. "
            "If it has moved, correct base_model_name_or_path in adapter_config.json."
        ) from None
    try:
        merged = peft.PeftModel.from_pretrained(model, source).merge_and_unload()
    except RuntimeError as error:
        raise InvalidArgument(
            f"the adapter '{source}' does not fit '{base}': {error}. "
            "If it has a new head, put its config.json beside it."
        ) from None
    merged.config.architectures = [type(merged).__name__]
    return merged
