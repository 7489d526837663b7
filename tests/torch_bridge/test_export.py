import numpy as np
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from torch import nn

import ferrule
from ferrule.cli import main
from ferrule.errors import Fail, InvalidArgument
from ferrule_ep_training import export
from torch_bridge.architectures import BUILDERS

pytestmark = pytest.mark.heavy


def exported(name, tmp_path):
    model = BUILDERS[name]().eval()
    model.save_pretrained(tmp_path / "source")
    result = CliRunner().invoke(main, ["export", str(tmp_path / "source"), str(tmp_path / "out/model.onnx")])
    assert result.exit_code == 0, (result.output, result.exception)
    return model, ferrule.InferenceSession(tmp_path / "out/model.onnx")


def last_logits(session, pieces):
    """After each piece of one text."""
    past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs() if "." in x.name}
    names = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    length = 0
    for piece in pieces:
        positions = length + np.arange(len(piece))
        length += len(piece)
        feed = {"input_ids": [piece], "attention_mask": [[1] * length], "position_ids": [positions]}
        logits, *present = session.run(names, {name: np.array(x) for name, x in feed.items()} | past)
        past = dict(zip(past, present, strict=True))
        yield logits[0, -1]


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_continues_from_its_cache(name, tmp_path):
    model, session = exported(name, tmp_path)
    tokens = [7, 3, 9, 20, 4]
    found = list(last_logits(session, [tokens[:3], tokens[3:4], tokens[4:]]))
    np.testing.assert_allclose(found, model(torch.tensor([tokens])).logits[0, 2:].detach(), atol=1e-5)
    assert "past_key_values.1.value" in [x.name for x in session.get_inputs()]


def test_an_encoder_takes_any_batch_and_length(tmp_path):
    model, session = exported("bert", tmp_path)
    tokens = torch.randint(50, (1, 11))
    feed = {"input_ids": tokens, "attention_mask": 0 * tokens + 1, "token_type_ids": tokens % 2}
    (logits,) = session.run(["logits"], {name: x.numpy() for name, x in feed.items()})
    np.testing.assert_allclose(logits, model(**feed).logits.detach(), atol=1e-5)


def test_an_adapter_that_peft_saved_is_merged_and_a_lost_base_is_named(tmp_path):
    BUILDERS["llama"]().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    export(tmp_path / "adapter", tmp_path / "out/model.onnx")
    (found,) = last_logits(ferrule.InferenceSession(tmp_path / "out/model.onnx"), [[7, 3, 9]])
    np.testing.assert_allclose(found, model(torch.tensor([[7, 3, 9]])).logits[0, -1].detach(), atol=1e-5)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InvalidArgument, match="correct base_model_name_or_path"):
        export(tmp_path / "adapter", tmp_path / "other/model.onnx")


def test_a_module_exports_from_one_example_and_overwrites_nothing(tmp_path):
    model, path = nn.Sequential(nn.Linear(3, 2), nn.Dropout()), tmp_path / "model.onnx"
    assert export(model, path, torch.randn(1, 3)) < 1e-5
    assert model.training
    assert ferrule.InferenceSession(path).get_inputs()[0].shape == ["batch", 3]
    with pytest.raises(InvalidArgument, match="exists"):
        export(model, path, torch.randn(1, 3))


def test_a_model_that_fails_the_check_is_not_saved(tmp_path):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    with pytest.raises(Fail, match="differs from PyTorch"):
        export(Noisy(), tmp_path / "model.onnx", torch.randn(2, 3))
    assert not list(tmp_path.iterdir())
