"""Small Hugging Face models with random weights, against PyTorch, transformers, peft and sentence-transformers."""

import json

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from ferrule_ep_training import Settings, Trainer, export, predict
from ferrule_ep_training.data.examples import IGNORED
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step.optimizer import learning_rate
from ferrule_ep_training.tasks import task_class
from training import task_data, tiny

pytestmark = pytest.mark.heavy
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

DECODERS = ("gpt2", "llama")
SHORT = {"steps": 5, "learning_rate": 0.01, "eval_share": 0, "progress": False}


def data_for(name):
    return task_data.completions(97) if name in DECODERS else tiny.labelled()


def auto_class(name):
    return transformers.AutoModelForCausalLM if name in DECODERS else transformers.AutoModelForSequenceClassification


def load(result, base):
    """As the manual says."""
    folder = result.model.parent
    kind = getattr(transformers, task_class(result.task).head.auto_class)
    if (folder / "adapter_config.json").exists():
        config = transformers.AutoConfig.from_pretrained(folder)
        model = kind.from_pretrained(base, config=config, ignore_mismatched_sizes=True)
        return pytest.importorskip("peft").PeftModel.from_pretrained(model, folder).eval()
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.eval()


def in_onnxruntime(path, feed):
    """A decoder starts with an empty cache."""
    session = onnxruntime.InferenceSession(path)
    given = {name: np.asarray(x) for name, x in feed.items()}
    for found in session.get_inputs():
        batch, *rest = next(iter(given.values())).shape
        if found.name == "position_ids":
            given.setdefault(found.name, np.indices((batch, *rest))[1])
        elif found.name.startswith("past"):
            given.setdefault(found.name, np.zeros((batch, found.shape[1], 0, found.shape[3]), np.float32))
    return dict(zip([found.name for found in session.get_outputs()], session.run(None, given), strict=True))


def predictions(folder, rows, **options):
    predict(folder, rows, folder / "found.jsonl", progress=False, **options)
    return [json.loads(line) for line in (folder / "found.jsonl").read_text().splitlines()]


def torch_loss(model, examples, samples):
    tokens, mask = map(torch.from_numpy, examples.padded("tokens", samples, 1))
    logits = model(input_ids=tokens, attention_mask=mask.long()).logits
    labels = examples.rows("labels", samples) if logits.ndim == 2 else examples.padded("targets", samples, IGNORED)[0]
    return torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.from_numpy(labels).flatten())


@pytest.mark.parametrize("name", ["bert", "distilbert", "roberta", *DECODERS])
def test_gradients_and_fifty_steps_match_pytorch(name, folders, tmp_path):
    settings = Settings(dropout=0, batch_size=12, weight_decay=0.1)
    job = prepare(str(folders[name]), data_for(name), None, tmp_path / "job", settings)
    network, examples, order = job.network(), job.examples(), job.order()
    worker = job.worker()
    model = auto_class(name).from_pretrained(folders[name], **({} if name in DECODERS else {"num_labels": 3})).eval()
    theirs = dict(model.named_parameters())
    assert theirs.keys() == network.parameters.keys()
    model.load_state_dict({key: torch.tensor(network.parameters[key].read()) for key in job.source.head}, strict=False)

    worker.backward(examples, order.batch(1), 1)
    torch_loss(model, examples, order.batch(1)).backward()
    whole = np.linalg.norm(worker.state.gradients.data)
    for key, ours in worker.state.gradients.views.items():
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
    ("name", "make", "settings"),
    [
        ("bert", tiny.labelled, {}),
        ("roberta", tiny.labelled, {"lora": 4}),
        ("distilbert", task_data.multi_label, {"lora": 4, "merge": True}),
        ("distilbert", task_data.regression, {"lora": 4}),
        ("distilbert", task_data.tagged, {"lora": 4}),
        ("bert", task_data.questions, {"lora": 4}),
        ("gpt2", task_data.completions, {}),
        ("gpt2", task_data.completions, {"lora": 4}),
        ("llama", task_data.preferences, {"lora": 4}),
        ("t5", task_data.translations, {"lora": 4}),
        ("bart", task_data.translations, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_transformers_or_peft_load_the_result(name, make, settings, folders, tmp_path):
    result = Trainer(folders[name], make(), tmp_path, **SHORT, **settings).fit()
    assert (tmp_path / "adapter_config.json").exists() == (settings.keys() == {"lora"})
    model = load(result, folders[name])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    feed = dict(tokenizer(["w1 w2 w3 w9", "w4"], padding=True, return_tensors="pt"))
    if result.task != "question-answering":
        feed.pop("token_type_ids", None)
    if result.task == "seq2seq":
        feed["decoder_input_ids"] = torch.tensor([[1, 9, 10], [1, 11, 12]])
    ours, theirs = in_onnxruntime(result.model, feed), model(**feed)
    for output in task_class(result.task).head.outputs:
        np.testing.assert_allclose(ours[output], theirs[output].detach(), atol=1e-4)
    if make is tiny.labelled:
        assert model.config.id2label == {0: "blue", 1: "green", 2: "red"}
    before = {key.rpartition("model.")[2]: x for key, x in load_file(folders[name] / "model.safetensors").items()}
    after = {
        key.rpartition("model.")[2].removeprefix(f"{name}."): x for key, x in tiny.initializers(result.model).items()
    }
    changed = [key for key in before.keys() & after.keys() if (before[key] != after[key]).any()]
    assert any(".0." in key for key in changed)
    assert any("embed" in key or "wte" in key for key in changed) == ("lora" not in settings)


@pytest.mark.parametrize(("name", "lora"), [("vit", 4), ("resnet", 0)])
def test_an_image_gets_the_class_that_transformers_gives_it(name, lora, folders, tmp_path):
    from PIL import Image

    rows = task_data.images(tmp_path / "images", 12)
    result = Trainer(folders[name], tmp_path / "images", tmp_path / "out", **SHORT, lora=lora).fit()
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out", backend="pil")
    feed = processor([Image.open(row["image"]) for row in rows], return_tensors="pt")
    logits = load(result, folders[name])(**feed).logits.detach()
    np.testing.assert_allclose(in_onnxruntime(result.model, feed)["logits"], logits, atol=1e-4)
    found = predictions(tmp_path / "out", rows)
    assert [row["prediction"] for row in found] == [sorted(task_data.COLOURS)[n] for n in logits.argmax(1)]
    np.testing.assert_allclose([row["confidence"] for row in found], logits.softmax(1).amax(1), atol=1e-4)


@pytest.mark.parametrize("settings", [{}, {"lora": 4}], ids=str)
def test_sentence_transformers_loads_an_embedding_model(settings, folders, tmp_path):
    result = Trainer(folders["distilbert"], task_data.matches(), tmp_path, **SHORT, **settings).fit()
    texts = ["w1 w2 w3 w9", "w4"]
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(str(tmp_path), local_files_only=True)
    theirs = model.encode(texts)
    feed = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="np")
    np.testing.assert_allclose(in_onnxruntime(result.model, feed)["sentence_embedding"], theirs, atol=1e-5)
    np.testing.assert_allclose([row["embedding"] for row in predictions(tmp_path, {"text": texts})], theirs, atol=1e-5)


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoders_cache_stands_for_the_tokens_before(name, folders, tmp_path):
    result = Trainer(folders[name], data_for(name), tmp_path, **SHORT, lora=4).fit()
    tokens = np.array([[2, 9, 20, 11]])
    first = in_onnxruntime(result.model, {"input_ids": tokens[:, :3], "attention_mask": np.ones((1, 3), np.int64)})
    feed = {"input_ids": tokens[:, 3:], "attention_mask": np.ones((1, 4), np.int64), "position_ids": [[3]]}
    feed |= {key.replace("present", "past_key_values"): x for key, x in first.items() if key != "logits"}
    expected = load(result, folders[name])(input_ids=torch.tensor(tokens)).logits[:, 3:].detach()
    np.testing.assert_allclose(in_onnxruntime(result.model, feed)["logits"], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["t5", "bart", "llama"])
def test_predict_writes_what_transformers_generates(name, folders, tmp_path):
    make, column = (task_data.completions, "prompt") if name in DECODERS else (task_data.translations, "source")
    result = Trainer(folders[name], make(), tmp_path, **SHORT | {"steps": 15}).fit()
    assert (tmp_path / "decoder.onnx").exists() == (name not in DECODERS)
    model, tokenizer = load(result, None), transformers.AutoTokenizer.from_pretrained(tmp_path)
    rows = [{column: row[column]} for row in make(6, seed=1)]
    found = predictions(tmp_path, rows, max_new_tokens=6)
    assert any(row["prediction"] for row in found)
    for row in found:
        feed = tokenizer(row[column], return_tensors="pt")
        tokens = model.generate(**feed, max_new_tokens=6, do_sample=False)[0]
        written = tokens[feed["input_ids"].shape[1] :] if name in DECODERS else tokens
        assert row["prediction"] == tokenizer.decode(written, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["distilbert", "llama"])
def test_a_lora_result_exports_with_its_adapters_merged(name, folders, tmp_path):
    result = Trainer(folders[name], data_for(name), tmp_path / "tuned", lora=4, **SHORT).fit()
    export(tmp_path / "tuned", tmp_path / "again/model.onnx")
    feed = {"input_ids": np.array([[2, 9, 20, 11]]), "attention_mask": np.ones((1, 4), np.int64)}
    expected = in_onnxruntime(result.model, feed)["logits"]
    np.testing.assert_allclose(in_onnxruntime(tmp_path / "again/model.onnx", feed)["logits"], expected, atol=1e-4)
    if name not in DECODERS:
        assert json.loads((tmp_path / "again/config.json").read_text())["id2label"]["2"] == "red"
    assert (tmp_path / "again/tokenizer.json").exists()


def test_a_pair_reaches_bert_with_its_token_types(folders, tmp_path):
    rows = [row | {"text_pair": "w1 w2"} for row in tiny.labelled()]
    result = Trainer(folders["bert"], rows, tmp_path, steps=2).fit()
    feed = {"input_ids": [[2, 9, 20]], "attention_mask": [[1, 1, 1]], "token_type_ids": [[0, 0, 1]]}
    (logits,) = onnxruntime.InferenceSession(result.model).run(None, feed)
    expected = auto_class("bert").from_pretrained(tmp_path)(**{key: torch.tensor(x) for key, x in feed.items()})
    np.testing.assert_allclose(logits, expected.logits.detach(), atol=1e-4)
