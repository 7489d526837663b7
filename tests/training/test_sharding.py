"""Models that are split over workers, or held in fewer bits. The oracle is one worker with float32 weights."""

import json
import re

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import ferrule
from ferrule import errors
from ferrule.graph import Builder, DType, Graph, TensorType, Value
from ferrule.runtime import Runtime
from ferrule_ep_training import Settings, Trainer, sizing
from ferrule_ep_training.models import result
from ferrule_ep_training.places import Place
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step import passes, stages
from ferrule_ep_training.step.collectives import Collectives
from ferrule_ep_training.step.packing import Packing
from ferrule_ep_training.step.worker import Worker
from ferrule_ep_training.tasks import language
from training import task_data, threads, tiny

SHORT = {"steps": 5, "batch_size": 15, "learning_rate": 0.003, "progress": False}
# Two matrices in a bucket, and passes of so few tokens that no two workers make as many.
SMALL = {"bucket_size": 0.0025, "micro_batch_tokens": 40}
TEXTS = [{"prompt": row["text"], "completion": row["text"][:8]} for row in tiny.labelled(40)]
PROMPTS = [{"prompt": row["text"]} for row in tiny.labelled(40)]


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    threads.replace_ray(monkeypatch)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.transformer(tmp_path_factory.mktemp("encoder"), layers=2)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny.transformer(tmp_path_factory.mktemp("decoder"), causal=True)


def assert_same(found, expected):
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, abs=1e-4, rel=1e-4)
    tiny.assert_same_weights(found.model, expected.model)


def spy(monkeypatch, owner, name, note):
    seen = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x, **y: (seen.append(note(*x)), original(*x, **y))[1])
    return seen


@pytest.mark.heavy
def test_split_parameters_give_one_workers_result(decoder, tmp_path, monkeypatch):
    """The last batch of an epoch has 2 examples, so one worker has none."""
    settings = SHORT | {"batch_size": 18, "steps": 4}
    alone = Trainer(decoder, TEXTS, tmp_path / "alone", **settings).fit()
    states = spy(monkeypatch, Worker, "close", lambda worker: worker.state)
    assert_same(
        Trainer(decoder, TEXTS, tmp_path / "3", workers=3, shard="parameters", **settings, **SMALL).fit(), alone
    )
    buckets = states[0].parameters.buckets
    assert len(buckets.all) > 2
    assert {x.data.size for state in states for x in (state.parameters, state.gradients)} == {buckets.shard_size}


@pytest.mark.heavy
def test_a_job_resumes_with_other_workers_and_another_sharding(encoder, tmp_path, monkeypatch):
    alone = Trainer(encoder, tiny.labelled(), tmp_path / "alone", **SHORT).fit()

    def fit(until, **settings):
        def fail(row):
            assert row["step"] != until

        trainer = Trainer(encoder, tiny.labelled(), tmp_path / "out", callbacks=[fail], **SHORT, **SMALL, **settings)
        return trainer.fit(resume=True)

    for until, workers, shard in [(1, 4, "parameters"), (2, 3, "parameters"), (4, 2, "optimizer")]:
        with pytest.raises(AssertionError):
            fit(until, workers=workers, shard=shard)
        assert len(list(tmp_path.glob(f"out/*/*/step-*{until}/*.safetensors"))) == workers
    assert_same(fit(None), alone)


@pytest.mark.heavy
def test_gradients_leave_before_the_backward_pass_ends(encoder, tmp_path, monkeypatch):
    order = spy(monkeypatch, stages._Pass, "compute", lambda run, *_: (run._state.gradients.rank, "c"))
    release = Collectives.release
    monkeypatch.setattr(Collectives, "release", lambda x, n: (order.append((x._group.rank, "r")), release(x, n)))
    Trainer(encoder, tiny.labelled(), tmp_path, workers=2, **SHORT | {"steps": 1, "eval_share": 0}, **SMALL).fit()
    assert re.fullmatch("c{6,}(r+c){3,}r+", "".join(event for rank, event in order if rank == 0))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [
        ("encoder", task_data.triplets, {}),
        ("decoder", lambda: TEXTS, {"provider": "opencl", "lora": 2, "frozen_weights": "4bit", "bucket_size": 1}),
        ("decoder", lambda: [x | {"chosen": "w1 w2", "rejected": "w3"} for x in PROMPTS], {}),
        ("decoder", lambda: TEXTS, {"lora": 2, "frozen_weights": "8bit", "recompute": True}),
    ],
)
def test_each_kind_of_pass_is_sharded(model, data, settings, request, tmp_path):
    if "provider" in settings and "OpenCLExecutionProvider" not in ferrule.get_available_providers():
        pytest.skip("there is no OpenCL device")
    given = request.getfixturevalue(model), data()
    settings = SHORT | {"steps": 2} | settings
    alone = Trainer(*given, tmp_path / "alone", **settings | {"provider": "cpu"}).fit()
    assert_same(Trainer(*given, tmp_path / "2", workers=2, shard="parameters", **SMALL | settings).fit(), alone)


def unpacked(packing, weight):
    graph = Graph("unpack", [Value("words", TensorType(DType.FLOAT, packing.packed_shape))])
    with Builder(graph) as g:
        graph.set_outputs([packing.unpack(g, graph.inputs[0])])
    graph.nodes = g.nodes
    return Runtime().compile(graph)([packing.pack(weight)])[0]


@pytest.mark.parametrize(("bits", "error"), [(16, 0.002), (8, 0.006), (4, 0.08)])
def test_packed_weights_come_back_within_their_bits(bits, error, rng):
    """NF4 in blocks of 64 has an error of 0.092 on normal weights."""
    weight = rng.normal(0, 0.02, (70, 3, 333)).astype(np.float32)
    weight[5] = 0
    packing = Packing(bits, weight.shape)
    found = unpacked(packing, weight)
    assert np.linalg.norm(found - weight) < error * np.linalg.norm(weight)
    assert not found[5].any()
    assert packing.packed_shape[1] * 32 == (1000 * 16 if bits == 16 else 1024 * (bits + 0.5))
    if bits == 16:
        np.testing.assert_array_equal(found, weight.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_qlora_is_lora_on_the_rounded_weights(tmp_path, monkeypatch):
    """It also takes the ways of a large model and a large vocabulary."""
    settings = SHORT | {"lora": 2, "steps": 3}
    proto = onnx.load(tiny.transformer(tmp_path / "rounded", causal=True) / "model.onnx")
    for tensor in (tensor for tensor in proto.graph.initializer if len(tensor.dims) == 2):
        packing = Packing(4 if "layer" in tensor.name else 8, tuple(tensor.dims))
        tensor.raw_data = unpacked(packing, onnx.numpy_helper.to_array(tensor)).tobytes()
    onnx.save(proto, tmp_path / "rounded/model.onnx")
    expected = Trainer(tmp_path / "rounded", TEXTS, tmp_path / "a", **settings).fit()
    monkeypatch.setattr(passes, "LARGE_MODEL", 0)
    monkeypatch.setattr(language, "MOST_SCORES", 1 << 14)
    model = tiny.transformer(tmp_path / "model", causal=True)
    found = Trainer(model, TEXTS, tmp_path / "b", frozen_weights="4bit", **settings).fit()
    np.testing.assert_allclose(tiny.losses(found.metrics), tiny.losses(expected.metrics), atol=1e-4)
    assert found.evaluation == pytest.approx(expected.evaluation, rel=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", ["llama", "bart"])
def test_saving_memory_changes_no_gradient(architecture, folders, tmp_path, monkeypatch):
    job = prepare(str(folders[architecture]), TEXTS, None, tmp_path / "job", Settings())
    found = []
    for is_lean in (False, True):
        if is_lean:
            monkeypatch.setattr(passes, "LARGE_MODEL", 0)
            monkeypatch.setattr(language, "MOST_SCORES", 1 << 13)
        worker = job.worker()
        loss = worker.backward(job.examples(), job.order().batch(1), 1)
        found.append((loss, worker.state.gradients.data, sizing.Footprint(job).activations))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-6)
    np.testing.assert_allclose(found[1][1], found[0][1], atol=1e-5)
    assert found[1][2] < found[0][2]


@pytest.mark.heavy
def test_the_job_takes_the_least_sharding_that_fits_or_says_what_would_help(tmp_path, rng):
    weights = {f"w{n}": rng.normal(0, 0.04, (512, 512)) for n in range(24)}
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(24)) + " loss = ReduceMean<keepdims=0>(x24)"
    model = tiny.save_model(tmp_path / "model.onnx", "(float[n,512] x0) => (float loss)", body, weights)
    settings = {"loss": "loss", "steps": 1, "workers": 2, "bucket_size": 1, "eval_share": 0}

    def trainer(mebibytes):
        data = {"x0": rng.normal(size=(4, 512))}
        return Trainer(model, data, tmp_path / "out", worker_memory=0.4 + mebibytes / 1024, **settings)

    assert "Sharding: optimizer" in trainer(75).dry_run()  # 24 MiB of weights, times 2 + 2 / 2.
    assert "Sharding: parameters" in trainer(70).dry_run()
    with pytest.raises(errors.InvalidArgument, match=r"(?s)a worker has 0.4 GiB.*--workers 4 --shard param.*4bit"):
        trainer(40).fit()
    assert not list(tmp_path.glob("out/*/*/step-*"))


def test_workers_on_one_machine_take_a_device_each(monkeypatch):
    if "OpenCLExecutionProvider" not in ferrule.get_all_providers():
        pytest.skip("there is no OpenCL device")

    def three_devices(providers, threads):
        if providers[0][1]["device_id"] > 2:
            raise errors.EPFail("no OpenCL device has that index")

    monkeypatch.setattr(sizing, "Runtime", three_devices)
    chosen = [sizing.own_device(Settings(provider="opencl"), index) for index in range(5)]
    assert chosen == ["opencl", *(f"opencl:device_id={n}" for n in (1, 2, 0, 1))]
    for provider in ("cpu", "opencl:device_id=0", "opencl:device=Arc"):
        assert sizing.own_device(Settings(provider=provider), 1) == provider


@pytest.mark.heavy
def test_sharded_bfloat16_files_go_in_and_sharded_files_come_out(folders, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folders["llama"], dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "model", max_shard_size="5KB")
    transformers.AutoTokenizer.from_pretrained(folders["llama"]).save_pretrained(tmp_path / "model")
    monkeypatch.setattr(result, "MOST_FILE_BYTES", 10_000)
    Trainer(tmp_path / "model", TEXTS, tmp_path / "out", steps=1, learning_rate=0, progress=False).fit()
    files = set(json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(files) > 2 and all(safetensors.numpy.load_file(tmp_path / "out" / file) for file in files)
    tokens = torch.arange(4, 34)[None]
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)(tokens).logits.detach()
        for name in ("model", "out")
    )
    assert torch.equal(before, after)
    session = ferrule.InferenceSession(tmp_path / "out/model.onnx")
    feed = {x.name: np.zeros((1, 2, 0, 8), np.float32) for x in session.get_inputs()}
    feed |= {"input_ids": tokens.numpy(), "attention_mask": np.ones((1, 30), int), "position_ids": np.arange(30)[None]}
    np.testing.assert_allclose(session.run(["logits"], feed)[0], before, atol=2e-5)


@pytest.mark.heavy
def test_a_job_in_a_store_resumes_and_its_messages_name_the_urls(encoder, tmp_path, capsys):
    home = f"memory://{tmp_path.name}"
    rows = tiny.write_csv(tmp_path / "data.csv", tiny.labelled()).read_text()
    (Place.of(home) / "good/a.csv").write_text(rows)
    (Place.of(home) / "bad.jsonl").write_text('{"text": "w1", "label": "red"}\n{"text": \n')
    with pytest.raises(errors.InvalidArgument, match=f"'{home}/bad.jsonl'"):
        Trainer(encoder, [f"{home}/bad.jsonl"], f"{home}/out", **SHORT).fit()

    def fit(**more):
        return Trainer(encoder, f"{home}/good/*.csv", f"{home}/out", **SHORT | {"progress": True}, **more).fit(
            resume=True
        )

    with pytest.raises(ZeroDivisionError):
        fit(workers=2, shard="parameters", callbacks=[lambda row: 1 / (row["step"] - 2)])
    assert fit().model == f"{home}/out/model.onnx"
    said = capsys.readouterr().err
    assert f"rows of '{home}/good/a.csv'" in said and "Resuming from step 2" in said
    Place.of(f"{home}/out").copy_to(Place.of(tmp_path / "out"))
    alone = Trainer(encoder, tmp_path / "data.csv", tmp_path / "alone", **SHORT).fit()
    tiny.assert_same_weights(tmp_path / "out/model.onnx", alone.model)
