"""Small Hugging Face models with random weights."""

import contextlib
import json
import os

import pytest
import tokenizers

from ferrule_ep_training.models import exports, huggingface
from training import tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
TEXT |= {"max_position_embeddings": 32, "initializer_range": 0.15}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
ARCHITECTURES = {
    "bert": ("AutoModel", TEXT | {"intermediate_size": 48, "num_hidden_layers": 2}),
    "distilbert": ("AutoModel", TEXT | {"hidden_dim": 48}),
    "roberta": ("AutoModel", TEXT | {"intermediate_size": 48}),
    "gpt2": ("AutoModelForCausalLM", TEXT | {"num_hidden_layers": 2}),
    "llama": (
        "AutoModelForCausalLM",
        TEXT | {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": False},
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        TEXT | {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 1, "decoder_start_token_id": 1},
    ),
    "bart": ("AutoModelForSeq2SeqLM", TEXT | BART | {"decoder_start_token_id": 3, "forced_eos_token_id": None}),
    "vit": ("AutoModel", {"intermediate_size": 48, "image_size": 16, "patch_size": 4, "initializer_range": 0.15}),
    "resnet": ("AutoModel", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}),
}
PROCESSORS = {
    "vit": {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}, "resample": 2},
    "resnet": {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}, "crop_pct": 0.875},
}


def save(name, folder):
    auto_class, options = ARCHITECTURES[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **(SIZES if name != "resnet" else {}) | options)
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    if name in PROCESSORS:
        scaling = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25], "resample": 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(scaling | PROCESSORS[name]))
        return folder
    tokenizer = tiny.word_tokenizer()
    if auto_class != "AutoModelForCausalLM":
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 2), ("</s>", 3)]
        )
    inputs = ["input_ids", *(["token_type_ids"] if name == "bert" else []), "attention_mask"]
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>", model_input_names=inputs
    ).save_pretrained(folder)
    return folder


class Folders(dict):
    """Each is made when it is first asked for."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, name):
        self[name] = self.root / name
        if not self[name].exists():
            with contextlib.suppress(OSError):  # Another process was faster.
                save(name, self.root / f"{name}-{os.getpid()}").rename(self[name])
        return self[name]


def export_here(monkeypatch):
    """In this process, which has PyTorch loaded already."""
    monkeypatch.setattr(exports, "run_export", huggingface.export)


def switch_off_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
        for name in ("dropout", "attention_dropout", "activation_dropout", "dropout_prob"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
