"""Small Hugging Face models with random weights, against PyTorch, transformers and peft."""

import dataclasses
import json
import shutil

import numpy as np
import onnxruntime
import pytest

from ferrule_ep_training import Settings, Trainer, export
from ferrule_ep_training.data.examples import IGNORED
from ferrule_ep_training.models import huggingface, sources
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step.optimizer import learning_rate
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.step.worker import Worker
from training import tiny

pytestmark = pytest.mark.heavy
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytest.importorskip("onnxscript")

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 32}
TOKENS = {"vocab_size": tiny.VOCABULARY, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
ARCHITECTURES = {
    "bert": {"intermediate_size": 48},
    "distilbert": {"hidden_dim": 48},
    "roberta": {"intermediate_size": 48},
    "gpt2": {},
    "llama": {"intermediate_size": 48, "num_key_value_heads": 2, "tie_word_embeddings": False},
}
DECODERS = ("gpt2", "llama")


def data_for(name):
    rows = tiny.labelled()
    return (
        [{"prompt": row["text"], "completion": row["text"][-11:].partition(" ")[2]} for row in rows]
        if name in DECODERS
        else rows
    )


def auto_class(name):
    return transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModelForSequenceClassification


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pretrained")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.word_tokenizer(), eos_token="</s>", pad_token="<pad>"
    )
    for name, extra in ARCHITECTURES.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **SIZES, **TOKENS, **extra, initializer_range=0.15)
        (auto_class(name) if name in DECODERS else transformers.AutoModel).from_config(config).save_pretrained(
            root / name
        )
        tokenizer.save_pretrained(root / name)
    return root


@pytest.fixture(autouse=True)
def export_each_once(monkeypatch, folders, request):
    """In this process, which has PyTorch loaded already. RoBERTa takes the usual way, in a process of its own."""
    usual = sources.from_hugging_face

    def export_once(model, folder, labels, seed, has_pairs):
        if not (kept := folders / f"{model}.{'pairs' if has_pairs else 'exported'}").exists():
            kept.mkdir()
            (usual if model.endswith("roberta") else huggingface.export)(model, kept, labels, seed, has_pairs)
        shutil.copytree(kept, folder, dirs_exist_ok=True)
        return sources.SourceWeights(**json.loads((folder / huggingface.WEIGHTS_FILE).read_text()))

    monkeypatch.setattr(sources, "from_hugging_face", export_once)


def torch_loss(model, examples, samples):
    tokens, mask = map(torch.from_numpy, examples.padded("tokens", samples, examples.pad_token))
    logits = model(input_ids=tokens, attention_mask=mask.long()).logits
    labels = examples.rows("labels", samples) if logits.ndim == 2 else examples.padded("targets", samples, IGNORED)[0]
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.from_numpy(labels).flatten())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_and_fifty_steps_match_pytorch(name, folders, tmp_path):
    job = prepare(str(folders / name), data_for(name), None, tmp_path / "job", Settings(dropout=0, batch_size=12))
    network, examples, order = job.network(), job.examples(), job.order()
    worker = Worker(
        network, job.task(network.model), dataclasses.replace(job.settings, weight_decay=0.1), ProcessGroup(print, bool)
    )
    model = auto_class(name).from_pretrained(folders / name, **({} if name in DECODERS else {"num_labels": 3})).eval()
    theirs = dict(model.named_parameters())
    assert theirs.keys() == network.parameters.keys()
    model.load_state_dict({key: torch.tensor(network.parameters[key].read()) for key in job.source.head}, strict=False)

    worker.backward(examples, order.batch(1), 1)
    torch_loss(model, examples, order.batch(1)).backward()
    whole = np.linalg.norm(worker.state.gradients)
    for key, ours in worker.state.gradient_views.items():
        exact = theirs[key].grad.numpy()
        # The bias of the keys has no effect, so its gradient is all rounding error.
        assert np.linalg.norm(ours - exact) < 1e-4 * max(np.linalg.norm(exact), 1e-3 * whole), key

    groups = [
        {"params": [x for x in theirs.values() if x.ndim == rank], "weight_decay": 0.1 * (rank - 1)} for rank in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups)
    for step in range(1, 51):
        rate = learning_rate(2e-3, step, 50, 0.1, "linear")
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        loss = torch_loss(model, examples, order.batch(step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 1)
        optimizer.step()
        assert worker.update(examples, order.batch(step), step, rate)[0] == pytest.approx(loss.item(), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "lora"), [("bert", 0), ("gpt2", 0), ("distilbert", 4), ("roberta", 4), ("gpt2", 4), ("llama", 4)]
)
def test_transformers_or_peft_load_the_result(name, lora, folders, tmp_path):
    result = Trainer(folders / name, data_for(name), tmp_path, lora=lora, steps=5, learning_rate=0.01).fit()
    if lora:
        base = auto_class(name).from_pretrained(
            folders / name, config=transformers.AutoConfig.from_pretrained(tmp_path)
        )
        model = pytest.importorskip("peft").PeftModel.from_pretrained(base, tmp_path)
    else:
        model, report = auto_class(name).from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
    feed = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        ["w1 w2 w3 w9", "w4"], padding=True, return_tensors="pt"
    )
    feed = {key: feed[key] for key in ("input_ids", "attention_mask")}
    (logits,) = onnxruntime.InferenceSession(result.model).run(None, {key: x.numpy() for key, x in feed.items()})
    np.testing.assert_allclose(logits, model.eval()(**feed).logits.detach(), atol=1e-4)
    if name not in DECODERS:
        assert model.config.id2label == {0: "blue", 1: "green", 2: "red"}
    untrained = tiny.initializers(folders / f"{name}.exported" / "model.onnx")
    changed = [key for key, x in tiny.initializers(result.model).items() if (x != untrained[key]).any()]
    assert any(".0." in key for key in changed)
    assert any("embed" in key or "wte" in key for key in changed) == (not lora)


@pytest.mark.parametrize("name", ["distilbert", "llama"])
def test_a_lora_result_exports_with_its_adapters_merged(name, folders, tmp_path):
    result = Trainer(folders / name, data_for(name), tmp_path / "tuned", lora=4, steps=5, learning_rate=0.01).fit()
    export(tmp_path / "tuned", tmp_path / "again/model.onnx")
    again = onnxruntime.InferenceSession(tmp_path / "again/model.onnx")
    feed = {"input_ids": np.array([[2, 9, 20, 11]]), "attention_mask": np.ones((1, 4), np.int64)}
    (expected,) = onnxruntime.InferenceSession(result.model).run(None, feed)
    if name in DECODERS:
        feed["position_ids"] = np.arange(4)[None]
        feed |= {x.name: np.zeros((1, 2, 0, 8), np.float32) for x in again.get_inputs() if "past" in x.name}
    else:
        assert json.loads((tmp_path / "again/config.json").read_text())["id2label"]["2"] == "red"
    np.testing.assert_allclose(again.run(["logits"], feed)[0], expected, atol=1e-4)
    assert (tmp_path / "again/tokenizer.json").exists()


def test_a_pair_reaches_bert_with_its_token_types(folders, tmp_path):
    rows = [row | {"text_pair": "w1 w2"} for row in tiny.labelled()]
    result = Trainer(folders / "bert", rows, tmp_path, steps=2).fit()
    feed = {"input_ids": [[2, 9, 20]], "attention_mask": [[1, 1, 1]], "token_type_ids": [[0, 0, 1]]}
    (logits,) = onnxruntime.InferenceSession(result.model).run(None, feed)
    expected = auto_class("bert").from_pretrained(tmp_path)(**{key: torch.tensor(x) for key, x in feed.items()})
    np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-4)
