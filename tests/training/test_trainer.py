"""Whole jobs with one worker, on small ONNX models."""

import errno
import json
import signal
import warnings
import xml.etree.ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from click.testing import CliRunner

import ferrule
from ferrule import errors
from ferrule.cli import main
from ferrule.providers import Buffer
from ferrule_ep_training import Interrupted, Trainer, checkpoints
from ferrule_ep_training.progress import Progress
from ferrule_ep_training.step.worker import Worker
from training import tiny

SHORT = {"steps": 12, "batch_size": 16, "learning_rate": 0.01, "progress": False}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.transformer(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def baseline(encoder, tmp_path_factory):
    return Trainer(encoder, tiny.labelled(), tmp_path_factory.mktemp("baseline"), **SHORT).fit()


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def at_step(monkeypatch, step, action):
    show = Progress.show
    monkeypatch.setattr(Progress, "show", lambda self, row: (show(self, row), row.get("step") == step and action()))


def test_the_command_trains_a_classifier_that_onnxruntime_runs(encoder, tmp_path):
    data, test = tiny.write_csv(tmp_path / "a.csv", tiny.labelled(300)), tiny.labelled(60, seed=1)
    out = tmp_path / "out"
    command("finetune", encoder, "--data", data, "--eval-data", tiny.write_csv(tmp_path / "b.csv", test), "--out", out)
    assert {path.name for path in out.iterdir()} == {
        "model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "metrics.jsonl", "loss.svg",
        "finetune.toml",
    }  # fmt: skip
    assert xml.etree.ElementTree.parse(out / "loss.svg").findall("{*}polyline")
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    names, session = (
        json.loads((out / "config.json").read_text())["id2label"],
        onnxruntime.InferenceSession(out / "model.onnx"),
    )
    theirs = []
    for row in test:
        tokens = np.array([tiny.word_tokenizer().encode(row["text"]).ids])
        theirs.append(
            names[str(session.run(None, {"input_ids": tokens, "attention_mask": tokens * 0 + 1})[0].argmax())]
        )
    ours = command("classify", out, *(row["text"] for row in test)).stdout.split()[::2]
    accuracy = np.mean([label == row["label"] for label, row in zip(theirs, test, strict=True)])
    assert ours == theirs
    assert accuracy > 0.9
    assert json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["eval_accuracy"] == pytest.approx(accuracy)
    assert "already holds model.onnx" in command("finetune", encoder, "--data", data, "--out", out, status=1).stderr


@pytest.mark.parametrize("has_template", [False, True])
def test_a_language_model_learns_answers_that_generate_then_gives(has_template, tmp_path):
    model = tiny.transformer(tmp_path / "model", causal=True, chat=has_template)
    rows = [{"Prompt": f"w{n} w39", "Response": f"w{n + 10} w{n + 20}"} for n in range(6)]
    settings = {"steps": 150, "learning_rate": 0.02, "dropout": 0, "eval_share": 0, "progress": False}
    Trainer(model, rows, tmp_path / "out", **settings).fit()
    assert command("generate", tmp_path / "out", "--prompt", "w3 w39").stdout.split() == ["w13", "w23"]


@pytest.mark.parametrize("changes", [{"micro_batch_tokens": 1}, {"recompute": True}])
def test_micro_batches_and_recomputation_change_no_result(changes, encoder, baseline, tmp_path):
    result = Trainer(encoder, tiny.labelled(), tmp_path, **SHORT, **changes).fit()
    np.testing.assert_allclose(tiny.losses(result.metrics), tiny.losses(baseline.metrics), atol=1e-4)
    tiny.assert_same_weights(result.model, baseline.model)


@pytest.mark.heavy
def test_the_step_runs_on_opencl_with_its_state_there(encoder, baseline, tmp_path, monkeypatch):
    if "OpenCLExecutionProvider" not in ferrule.get_available_providers():
        pytest.skip("there is no OpenCL device")
    workers, close = [], Worker.close
    monkeypatch.setattr(Worker, "close", lambda self: (workers.append(self), close(self)))
    with warnings.catch_warnings(action="error", category=errors.FallbackWarning):
        result = Trainer(encoder, tiny.labelled(), tmp_path, **SHORT, provider="opencl").fit()
    state = workers[0].state
    assert all(isinstance(x.data, Buffer) for x in (state.gradients, state.parameters, *state.moments))
    np.testing.assert_allclose(tiny.losses(result.metrics), tiny.losses(baseline.metrics), atol=1e-4)
    tiny.assert_same_weights(result.model, baseline.model)


def test_a_decoder_with_a_cache_trains_and_still_generates(tmp_path, rng):
    folder, cache = tiny.transformer(tmp_path / "model", causal=True), "float[b,2,{},8] {}"
    past, present = (
        ", ".join(cache.format(length, f'"{stem}.0.{part}"') for part in ("key", "value"))
        for length, stem in (("p", "past_key_values"), ("t", "present"))
    )
    body = """x = Gather(embedding, input_ids) q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        a, "present.0.key", "present.0.value" = Attention<is_causal=1,q_num_heads=2,kv_num_heads=2>(
            q, k, v, , "past_key_values.0.key", "past_key_values.0.value")
        h = Add(x, a) logits = MatMul(h, head)"""
    shapes = {"embedding": (tiny.VOCABULARY, 16), "head": (16, tiny.VOCABULARY)} | dict.fromkeys(
        ("wq", "wk", "wv"), (16, 16)
    )
    signature = f"(int64[b,n] input_ids, {past}) => (float[b,n,{tiny.VOCABULARY}] logits, {present})"
    tiny.save_model(
        folder / "model.onnx", signature, body, {name: rng.normal(0, 0.3, s) for name, s in shapes.items()}, 23
    )
    rows = [{"prompt": f"w{n} w39", "completion": f"w{n + 10}"} for n in range(4)]
    Trainer(folder, rows, tmp_path / "out", steps=150, learning_rate=0.02, eval_share=0, progress=False).fit()
    assert command("generate", tmp_path / "out", "--prompt", "w2 w39").stdout.split() == ["w12"]


def test_dropout_is_on_unless_it_is_turned_off(encoder, baseline, tmp_path):
    result = Trainer(encoder, tiny.labelled(), tmp_path, **SHORT, dropout=0).fit()
    assert abs(tiny.losses(result.metrics)[0] - tiny.losses(baseline.metrics)[0]) > 1e-4


def test_frozen_weights_stay_and_lora_changes_only_its_targets(encoder, tmp_path):
    before = tiny.initializers(encoder / "model.onnx")

    def changes(name, **settings):
        after = tiny.initializers(Trainer(encoder, tiny.labelled(), tmp_path / name, **SHORT, **settings).fit().model)
        return {key: after[key] - weight for key, weight in before.items() if (after[key] != weight).any()}

    assert changes("frozen", freeze=["layer0.[qkv].*", "embedding", "norm"]).keys() == {"position", "layer0.o.weight"}
    ranks = {
        key: np.linalg.matrix_rank(x, 1e-5) for key, x in changes("lora", lora=2, lora_targets=[".q.", ".v."]).items()
    }
    assert ranks == {"layer0.q.weight": 2, "layer0.v.weight": 2}


def test_a_known_head_is_kept_and_another_is_replaced(baseline, tmp_path):
    still = {**SHORT, "steps": 1, "learning_rate": 0}
    tiny.assert_same_weights(
        Trainer(baseline.model, tiny.labelled(), tmp_path / "a", **still).fit().model, baseline.model
    )
    rows = [row | {"label": row["label"] == "red"} for row in tiny.labelled()]
    weights = tiny.initializers(Trainer(baseline.model, rows, tmp_path / "b", **still).fit().model)
    assert [x.shape for name, x in weights.items() if name.startswith("classifier") and x.ndim == 2] == [
        (2, tiny.WIDTH)
    ]


def test_ctrl_c_saves_and_resume_gives_the_same_weights(encoder, baseline, tmp_path, monkeypatch):
    at_step(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted, match="saved step 5 of 12"):
        Trainer(encoder, tiny.labelled(), tmp_path, **SHORT).fit()
    other = tiny.transformer(tmp_path / "other", seed=1)
    for model, data, settings, mode, message in [
        (encoder, tiny.labelled(), {}, {}, "unfinished job"),
        (other, tiny.labelled(), {}, {"resume": True}, "another model"),
        (encoder, tiny.labelled(seed=1), {}, {"resume": True}, "other data"),
        (encoder, tiny.labelled(), {"clip": 2}, {"resume": True}, "clip=1.0, not 2"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=message):
            Trainer(model, data, tmp_path, **SHORT, **settings).fit(**mode)
    result = Trainer(encoder, tiny.labelled(), tmp_path, **SHORT).fit(resume=True)
    assert tiny.losses(result.metrics) == tiny.losses(baseline.metrics)
    tiny.assert_same_weights(result.model, baseline.model)
    with pytest.raises(errors.InvalidArgument, match="nothing to resume"):
        Trainer(encoder, tiny.labelled(), tmp_path, **SHORT).fit(resume=True)
    assert Trainer(encoder, tiny.labelled(), tmp_path, **SHORT | {"steps": 2}).fit(overwrite=True).step == 2


def test_the_last_checkpoint_survives_a_full_disk(encoder, baseline, tmp_path, monkeypatch):
    def write_half(file, tensors):
        file.write(bytes(1000))
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_step(patch, 6, lambda: patch.setattr(checkpoints, "write_tensors", write_half))
        with pytest.raises(errors.Fail, match="No space left"):
            Trainer(encoder, tiny.labelled(), tmp_path, **SHORT, save_steps=4).fit()
    (shard,) = tmp_path.glob("*/*/step-*/*.safetensors")
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-9] + b"\1" + whole[-8:])
    with pytest.raises(errors.InvalidArgument, match="damaged"), pytest.warns(UserWarning, match="step-00000004"):
        Trainer(encoder, tiny.labelled(), tmp_path, **SHORT).fit(resume=True)
    shard.write_bytes(whole)
    result = Trainer(encoder, tiny.labelled(), tmp_path, **SHORT).fit(resume=True)
    assert tiny.losses(result.metrics) == tiny.losses(baseline.metrics)


def regression(path):
    body = "p = MatMul(x, w) q = Add(p, bias) e = Sub(q, y) s = Mul(e, e) loss = ReduceMean<keepdims=0>(s)"
    weights = {"w": np.zeros((3, 1)), "bias": np.zeros(1)}
    return tiny.save_model(path / "model.onnx", "(float[n,3] x, float[n,1] y) => (float loss)", body, weights)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_graph_with_its_own_loss_reaches_the_least_squares_solution(optimizer, tmp_path, rng):
    x = rng.normal(size=(200, 3))
    data = {"x": x, "y": x @ [[1], [-2], [0.5]] + 0.25}
    settings = {"steps": 300, "learning_rate": 0.05, "weight_decay": 0, "schedule": "cosine", "micro_batch_tokens": 5}
    result = Trainer(regression(tmp_path), data, tmp_path / "out", loss="loss", optimizer=optimizer, **settings).fit()
    weights = tiny.initializers(result.model)
    np.testing.assert_allclose([*weights["w"].flat, *weights["bias"]], [1, -2, 0.5, 0.25], atol=1e-3)


def test_a_loss_that_is_not_finite_stops_the_job_and_keeps_the_checkpoint(tmp_path, rng):
    data = {"x": rng.normal(size=(64, 3)), "y": rng.normal(size=(64, 1))}
    settings = {"optimizer": "sgd", "learning_rate": 1e3, "clip": 0, "save_steps": 2, "steps": 50}
    with pytest.raises(errors.Fail, match=r"is (inf|nan) at step \d+\. The checkpoint of step \d+ is intact"):
        Trainer(regression(tmp_path), data, tmp_path / "out", loss="loss", **settings).fit()
    (shard,) = tmp_path.glob("out/*/*/step-*/*.safetensors")
    assert all(np.isfinite(x).all() for x in safetensors.numpy.load_file(shard).values())


def test_keep_best_ends_with_the_weights_that_evaluated_best(tmp_path, rng):
    x = rng.normal(size=(64, 3))
    data, held_out = ({"x": x, "y": x.sum(1, keepdims=True) * slope} for slope in (1, 0.3))
    settings = {"loss": "loss", "steps": 40, "learning_rate": 0.05, "eval_steps": 2, "keep_best": True}
    result = Trainer(regression(tmp_path), data, tmp_path / "out", eval_data=held_out, **settings).fit()
    lowest = min(row["eval_loss"] for row in result.metrics if "eval_loss" in row)
    feed = {name: column.astype(np.float32) for name, column in held_out.items()}
    assert 2 < result.step < 40
    assert (
        result.evaluation["loss"]
        == lowest
        == pytest.approx(onnxruntime.InferenceSession(result.model).run(None, feed)[0], rel=1e-4)
    )


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ([{"text": "w1 w2"}] * 3, {}, "not a causal language model"),
        (tiny.labelled(), {"freeze": "decoder"}, "'decoder' matches no weight"),
        (tiny.labelled(), {"freeze": "*"}, "every weight is frozen"),
        (tiny.labelled(), {"max_length": 33}, "at most 32 tokens"),
        (tiny.labelled(), {"batch_size": 0}, "batch_size is 0, but must be an integer of at least 1"),
        (tiny.labelled(), {"eval_data": [{"text": "w1", "label": "pink"}]}, "row 1: the label 'pink' is not in"),
        (tiny.labelled()[::3], {}, "every row has the label 'red'"),
    ],
)
def test_a_mistake_is_named_before_training(data, settings, message, encoder, tmp_path):
    with pytest.raises(errors.InvalidArgument, match=message):
        Trainer(encoder, data, tmp_path, **settings).fit()
