"""Tiny seeded language models of each family, as onnxruntime-genai's builder writes them."""

import contextlib
import importlib
import io
import sys

import tokenizers
import torch
import transformers

VOCABULARY = 96
WINDOW = 8
_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64,
    "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
_LOCAL = {"head_dim": 16, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LONG_ROPE = {
    "rope_type": "longrope", "type": "longrope", "rope_theta": 10000.0, "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8, "original_max_position_embeddings": 2 * WINDOW,
}  # fmt: skip
_DELTA_NET = {
    "head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}  # fmt: skip
_EXPERTS = {
    "layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}  # fmt: skip
# The model's type in transformers, its own settings, and the builder's precision.
FAMILIES = {
    "llama": ("llama", {}, "fp32"),
    "llama_int4": ("llama", {}, "int4"),
    "qwen3": ("qwen3", {"head_dim": 16}, "fp32"),
    "phi3": ("phi3", {"original_max_position_embeddings": 2 * WINDOW, "rope_parameters": _LONG_ROPE}, "fp32"),
    "gemma2": ("gemma2", _LOCAL, "fp32"),
    "gpt_oss": ("gpt_oss", {**_LOCAL, "num_local_experts": 4, "num_experts_per_tok": 2}, "fp32"),
    "lfm2_moe_int4": ("lfm2_moe", _EXPERTS, "int4"),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}, "fp32"),
    "qwen3_5": ("qwen3_5", _DELTA_NET, "fp32"),
}


def word_tokenizer():
    words = {f"w{number}": number for number in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="w1", eos_token="w2", pad_token="w0"
    )


def build(family, folder):
    """Returns the PyTorch model. The ONNX one is in `folder`/onnx."""
    kind, settings, precision = FAMILIES[family]
    torch.manual_seed(0)
    if kind == "qwen3_5":  # The builder takes it only with its vision tower.
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
        config = transformers.AutoConfig.for_model(kind, text_config=_SIZES | settings, vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **_SIZES | settings)
        )
    model.save_pretrained(folder / "source")
    word_tokenizer().save_pretrained(folder / "source")
    import onnxruntime_genai.models

    sys.path.append(onnxruntime_genai.models.__path__[0])  # It imports its own parts by their bare names.
    builder = importlib.import_module("onnxruntime_genai.models.builder")
    options = ["hf_token=false", "exclude_embeds=false"]
    with contextlib.redirect_stdout(io.StringIO()):
        paths = str(folder / "source"), str(folder / "onnx"), precision, "cpu", str(folder / "cache")
        builder.create_model(None, *paths, **builder.parse_extra_options(None, *paths, options))
    return model.eval()
