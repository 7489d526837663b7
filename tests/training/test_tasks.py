"""Each task as a user meets it, on small ONNX models: found from the columns, trained, judged and used."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

from ferrule.errors import InvalidArgument
from ferrule.providers import Exchange
from ferrule_ep_training import Settings, Trainer, evaluate, predict
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step.process_group import ProcessGroup
from ferrule_ep_training.tasks import TASKS
from training import task_data, tiny

QUICK = {"steps": 150, "batch_size": 16, "learning_rate": 0.01, "progress": False}
# The task, its data, a metric with the least that it must reach, and the column that predictions must repeat.
CASES = {
    "pairs": ("classification", task_data.pairs, "f1", 0.85, "label"),
    "multi-label": ("multi-label", task_data.multi_label, "f1", 0.9, "labels"),
    "regression": ("regression", task_data.regression, "spearman", 0.85, None),
    "entities": ("token-classification", task_data.tagged, "f1", 0.95, "tags"),
    "questions": ("question-answering", task_data.questions, "exact_match", 0.95, None),
    "hard negatives": ("embedding", task_data.triplets, "recall_at_5", 0.8, None),
    "completions": ("causal-lm", task_data.completions, "perplexity", 0, None),
    "preferences": ("preference", task_data.preferences, "accuracy", 0.95, None),
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.transformer(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return tiny.transformer(tmp_path_factory.mktemp("decoder"), causal=True)


def predictions(folder, rows, **options):
    predict(folder, rows, folder / "found.jsonl", progress=False, overwrite=True, **options)
    return [json.loads(line) for line in (folder / "found.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES)
def test_a_task_is_found_learnt_and_judged(case, encoder, decoder, tmp_path):
    task, make, metric, least, column = CASES[case]
    model = decoder if task in ("causal-lm", "preference") else encoder
    test = make(40, seed=1)
    result = Trainer(model, make(400), tmp_path, eval_data=test, eval_first=True, eval_steps=1000, **QUICK).fit()
    assert result.task == task
    assert result.evaluation[metric] > least
    assert result.evaluation["loss"] < result.metrics[0]["eval_loss"] / 2
    onnxruntime.InferenceSession(result.model)

    scores = evaluate(tmp_path, test)
    assert scores["examples"] == len(test)
    assert {name: scores[name] for name in result.evaluation} == pytest.approx(result.evaluation, abs=1e-4)

    found = predictions(tmp_path, test)
    assert [{name: row[name] for name in test[0]} for row in found] == test
    if column is not None:
        order = sorted if task == "multi-label" else list
        hits = [order(row["prediction"]) == order(row[column]) for row in found]
        assert np.mean(hits) >= 0.8


class InThreads(ProcessGroup, Exchange):
    """Two workers in this process. Ray only carries what they swap."""

    size = 2

    def __init__(self, rank, table, barrier):
        super().__init__(print, bool)
        self.rank = rank
        self._table = table
        self._barrier = barrier

    def gather(self, item):
        self._table[self.rank] = item
        self._barrier.wait()
        items = list(self._table)
        self._barrier.wait()
        return items

    def exchange(self, device):
        return self

    def reduce_scatter(self, whole):
        whole[:] = sum(self.gather(whole.copy()))

    def all_gather(self, whole):
        whole[:] = np.concatenate(self.gather(whole.reshape(self.size, -1)[self.rank].copy()))


def losses_and_scores(job, group):
    worker, examples, order = job.worker(group), job.examples(), job.order()
    losses = [worker.update(examples, order.batch(step), step, 0.002)[0] for step in range(1, 9)]
    return losses, worker.evaluate(examples, job.split()[1]).scores


WITH_TWO_WORKERS = {task: make for task, make, *_ in CASES.values()} | {"seq2seq": task_data.translations}


@pytest.mark.parametrize("task", TASKS)
def test_two_workers_give_the_losses_of_one(task, encoder, decoder, tmp_path, request):
    """With dropout. The last batch of an epoch has one example, so one worker has none."""
    rows = WITH_TWO_WORKERS[task](31) if task in WITH_TWO_WORKERS else task_data.images(tmp_path / "images", 31)
    model = decoder if task in ("causal-lm", "preference") else encoder
    if task in ("seq2seq", "image-classification"):
        model = request.getfixturevalue("folders")["t5" if task == "seq2seq" else "vit"]
    job = prepare(str(model), rows, rows[:7], tmp_path / "job", Settings(batch_size=10, threads=1))
    assert job.settings.task == task
    losses, scores = losses_and_scores(job, None)
    table, barrier = [None, None], threading.Barrier(2, timeout=200)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda rank: losses_and_scores(job, InThreads(rank, table, barrier)), range(2)):
            np.testing.assert_allclose(found[0], losses, atol=1e-4, rtol=0)
            assert found[1] == pytest.approx(scores, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("tokens", [16, 64], ids=["run twice", "activations kept"])
def test_an_embeddings_gradient_is_that_of_its_loss_under_dropout(tokens, encoder, tmp_path):
    """The loss comes from one pass and the gradient from another, so both must draw the same masks."""
    settings = Settings(batch_size=8, dropout=0.3, micro_batch_tokens=tokens)
    job = prepare(str(encoder), task_data.triplets(), None, tmp_path / "job", settings)
    worker, batch = job.worker(), (job.examples(), job.order().batch(1), 1)
    worker.backward(*batch)
    norm = np.linalg.norm(worker.state.gradients.data)
    nudge = worker.state.gradients.data * (1e-3 / norm)
    worker.state.parameters.data += nudge
    above = worker.backward(*batch)
    worker.state.parameters.data -= 2 * nudge
    assert (above - worker.backward(*batch)) / 2e-3 == pytest.approx(norm, rel=1e-2)


def test_a_passage_longer_than_the_model_is_read_in_windows(encoder, tmp_path):
    Trainer(encoder, task_data.questions(200), tmp_path, max_length=16, **QUICK).fit()
    context = "w20 " * 50 + "w0 w1" + " w21" * 9
    (row,) = predictions(tmp_path, [{"question": "w5 w6", "context": context}])
    assert (row["prediction"], row["start"]) == ("w0 w1", 200)


def test_every_word_of_a_long_text_gets_its_tag_and_entities_their_places(encoder, tmp_path):
    Trainer(encoder, task_data.tagged(200), tmp_path, max_length=8, **QUICK).fit()
    (row,) = predictions(tmp_path, [{"text": "w20 " * 40 + "w6  w11 w30"}])
    assert row["prediction"] == ["O"] * 40 + ["B-person", "I-person", "O"]
    assert row["entities"] == [{"text": "w6  w11", "label": "person", "start": 160, "end": 167}]


def test_class_weights_give_the_weighted_mean(encoder, tmp_path):
    rows = tiny.labelled(30)
    rows = [row for n, row in enumerate(rows) if row["label"] != "red" or n < 6]
    still = {"steps": 1, "batch_size": 30, "learning_rate": 0, "dropout": 0, "eval_share": 0, "progress": False}
    result = Trainer(encoder, rows, tmp_path, class_weights="balanced", **still).fit()
    by_class = [evaluate(tmp_path, [row for row in rows if row["label"] == x])["loss"] for x in task_data.COLOURS]
    assert tiny.losses(result.metrics) == pytest.approx([np.mean(by_class)], abs=2e-6)
    assert evaluate(tmp_path, rows)["loss"] != pytest.approx(np.mean(by_class), abs=1e-4)


def test_packing_fills_each_place_of_a_batch_and_examples_stay_apart(decoder, tmp_path):
    rows = [{"prompt": f"w{n}", "completion": f"w{n + 1}"} for n in range(32)]  # Three tokens each.
    settings = {"epochs": 1, "max_length": 12, "eval_share": 0, "dropout": 0, "learning_rate": 0, "progress": False}
    packed = Trainer(decoder, rows, tmp_path / "a", pack=True, batch_size=4, **settings).fit().metrics
    plain = Trainer(decoder, rows, tmp_path / "b", batch_size=32, **settings).fit().metrics
    assert [row["samples"] for row in packed] == [16, 16]
    assert np.mean(tiny.losses(packed)) == pytest.approx(tiny.losses(plain)[0], abs=1e-5)


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        ([{"question": "w5", "context": "w9 w0 w8", "answer": "w0"}] * 2, "question-answering"),
        ([{"query": "w5", "passage": "w9 w0"}, {"query": "w6", "passage": "w7"}], "embedding"),
        ([{"question": "w5", "answer": "w9 w0"}, {"question": "w6", "answer": "w7"}], "embedding"),
    ],
)
def test_an_encoder_is_not_asked_to_write_answers(rows, task, tmp_path):
    model = tiny.transformer(tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"model_type": "bert", "max_position_embeddings": 32}))
    assert prepare(str(model), rows, None, tmp_path / "job", Settings()).settings.task == task


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"tokens": ["w1", "w2"], "tags": ["O", "B-x", "O"]}], {}, "row 1: it has 2 words, but 3 tags"),
        ([{"question": "w1", "context": "w2", "answers": ["w3"]}], {}, "row 1: the answer 'w3' is not in the passage"),
        ([{"text": "w1", "score": 1.5}] * 2, {}, "every row has the score 1.5"),
        (tiny.labelled(), {"task": "regression"}, "row 1: 'label' is 'red', but must be a plain number"),
        (tiny.labelled(), {"task": "preference"}, "For preference they must be chosen and rejected"),
        (tiny.labelled(), {"best_metric": "rougeL"}, "the task has 'accuracy', 'f1', 'loss'"),
        (tiny.labelled(), {"class_weights": "pink=2"}, "The labels are 'blue', 'green', 'red'"),
        (tiny.labelled(), {"beta": 0.5}, "beta is for preference, but the task is classification"),
        (tiny.labelled(), {"patience": 1, "eval_share": 0}, "need something to evaluate on"),
        (task_data.translations(), {"task": "seq2seq"}, "such as T5 or BART"),
    ],
)
def test_a_mistake_is_named_before_training(rows, settings, message, encoder, tmp_path):
    with pytest.raises(InvalidArgument, match=message):
        Trainer(encoder, rows, tmp_path, progress=False, **settings).fit()
