"""The manual's steps that need PyTorch. A small model lies where the Hugging Face name points."""

import pytest
import torch
import transformers
from torch import nn

import ferrule
import manual
from torch_bridge.architectures import gpt2
from training import tiny

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("page", manual.pages(HOME := "torch_bridge/test_manual.py"))
def test_a_reader_can_follow(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpt2().save_pretrained("distilbert/distilgpt2")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.word_tokenizer()).save_pretrained(
        "distilbert/distilgpt2"
    )

    class Embed(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens)

    names = {"model": nn.Linear(3, 2), "module": Embed(9, 4), "tokens": torch.randint(9, (2, 5))}
    manual.follow(page, HOME, names)
    names["model"](torch.ones(4, 3)).sum().backward()
    assert names["model"].bias.grad.tolist() == [4, 4]
    assert ferrule.InferenceSession("model.onnx").get_inputs()[0].shape == ["batch", "length"]
