"""`evaluate` and `predict`, and what a job offers to those who watch it."""

import csv
import json
import runpy
import struct
import sys
from unittest import mock

import openpyxl
import pyarrow.parquet
import pytest
from click.testing import CliRunner

import manual
from ferrule.cli import main
from ferrule_ep_training import Trainer, evaluate, predict
from training import tiny

SHORT = {"steps": 12, "batch_size": 16, "learning_rate": 0.01, "progress": False}


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.transformer(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def tuned(encoder, tmp_path_factory):
    """Its columns have names that are not found unless they are given."""
    rows = [{"said": row["text"], "hue": row["label"]} for row in tiny.labelled()]
    out = tmp_path_factory.mktemp("tuned")
    Trainer(encoder, rows, out, text_column="said", label_column="hue", **SHORT).fit()
    return out


def test_evaluate_prints_one_object_that_agrees_with_the_predictions(tuned, tmp_path):
    data = tiny.write_csv(tmp_path / "a.csv", [{"said": x["text"], "hue": x["label"]} for x in tiny.labelled(600, 1)])
    scores = json.loads(command("evaluate", tuned, "--data", data, "--json").stdout)
    assert "600 rows" in command("predict", tuned, "--data", data, "--out", tmp_path / "b.csv").stdout
    with (tmp_path / "b.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["said"] for row in rows] == [row["text"] for row in tiny.labelled(600, 1)]
    assert 0.4 < scores["accuracy"] == sum(row["hue"] == row["prediction"] for row in rows) / 600
    assert scores["f1"] == pytest.approx(sum(row["f1"] for row in scores["by_class"].values()) / 3)
    table = command("evaluate", tuned, "--data", data).stdout
    assert f"{scores['by_class']['red']['recall']:.4f}" in next(x for x in table.splitlines() if x.startswith("red"))


def test_a_result_with_no_record_of_its_task_is_judged_by_the_datas_columns(encoder, tmp_path):
    Trainer(encoder, tiny.labelled(), tmp_path, **SHORT).fit()
    expected = evaluate(tmp_path, tiny.labelled())
    config = json.loads((tmp_path / "config.json").read_text())
    del config["ferrule_training"], config["problem_type"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert evaluate(tmp_path, tiny.labelled()) == expected
    assert predict(tmp_path, {"text": ["w1"]}, tmp_path / "a.csv", progress=False) == 1


CELLS = ["=SUM(A1:A9)", "@w1", "-2.5", "007", 'w1,\n"w2"', "é 猫"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
def test_cells_stay_text_in_each_format(suffix, tuned, tmp_path):
    out = tmp_path / f"out.{suffix}"
    predict(tuned, {"text": CELLS, "prediction": CELLS}, out, progress=False)
    expected = CELLS
    if suffix == "xlsx":
        header, *lines = openpyxl.load_workbook(out).active.rows
        assert {line[0].data_type for line in lines} == {"s"}
        rows = [{name.value: cell.value for name, cell in zip(header, line, strict=True)} for line in lines]
    elif suffix == "parquet":
        rows = pyarrow.parquet.read_table(out).to_pylist()
    elif suffix.startswith("json"):
        text = out.read_text("utf-8")
        rows = json.loads(text) if suffix == "json" else list(map(json.loads, text.splitlines()))
    else:
        with out.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file, delimiter="," if suffix == "csv" else "\t"))
        expected = ["'=SUM(A1:A9)", "'@w1", *CELLS[2:]]
    assert [row["text"] for row in rows] == [row["prediction"] for row in rows] == expected
    assert {row["prediction_2"] for row in rows} <= {"red", "green", "blue"}


def test_a_row_without_a_text_keeps_its_place(tuned, tmp_path):
    with pytest.warns(UserWarning, match="rows that get no prediction: 1, first at row 2"):
        predict(tuned, {"id": [1, 2, 3], "text": ["w1", " ", "w7"]}, tmp_path / "a.json", progress=False)
    rows = json.loads((tmp_path / "a.json").read_text())
    assert [(row["id"], row["prediction"] is None) for row in rows] == [(1, False), (2, True), (3, False)]


def test_a_failed_prediction_leaves_the_old_file(tuned, tmp_path):
    (out := tmp_path / "out.csv").write_text("old")
    (data := tmp_path / "a.csv").write_text("id,text\n1,w1\n2,w2,w3\n")
    assert "--overwrite" in command("predict", tuned, "--data", data, "--out", out, status=1).stderr
    assert (
        "line 3 has 3 cells" in command("predict", tuned, "--data", data, "--out", out, "--overwrite", status=1).stderr
    )
    assert out.read_text() == "old"
    assert set(tmp_path.iterdir()) == {out, data}


def test_a_job_stops_when_its_metric_no_longer_improves_and_keeps_the_best(encoder, tmp_path):
    wrong = [row | {"label": "red"} for row in tiny.labelled(30) if row["label"] != "red"]
    settings = SHORT | {"steps": 200, "eval_steps": 5, "patience": 2, "best_metric": "loss"}
    result = Trainer(encoder, tiny.labelled(), tmp_path, eval_data=wrong, **settings).fit()
    losses = {row["step"]: row["eval_loss"] for row in result.metrics if "eval_loss" in row}
    assert result.step == min(losses, key=losses.get) == max(losses) - 10 < 100
    assert evaluate(tmp_path, wrong)["loss"] == pytest.approx(losses[result.step], abs=1e-5)


def test_callbacks_and_tensorboard_get_every_row(encoder, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    heard = []
    result = Trainer(encoder, tiny.labelled(), tmp_path, callbacks=[heard.append], tensorboard=True, **SHORT).fit()
    assert heard == result.metrics
    (file,) = (tmp_path / "tensorboard").iterdir()
    data, logged = file.read_bytes(), {}
    while data:  # A length, a checksum, an event and a checksum.
        (size,) = struct.unpack_from("<Q", data)
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        logged |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
    assert [logged["train/loss", step] for step in range(1, 13)] == pytest.approx(tiny.losses(heard))
    assert logged["eval/f1", 12] == pytest.approx(result.evaluation["f1"])


def test_the_example_for_mlflow_logs_each_step(encoder, tmp_path, monkeypatch):
    data = tiny.write_csv(tmp_path / "a.csv", tiny.labelled(30))
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := mock.MagicMock())
    monkeypatch.setattr(sys, "argv", ["example", str(encoder), str(data), str(tmp_path / "out")])
    result = runpy.run_path(manual.ROOT / "examples/train_with_mlflow.py")["result"]
    assert [row | {"step": step} for (row, step), _ in mlflow.log_metrics.call_args_list] == result.metrics


def test_a_callback_may_end_the_job_and_one_that_fails_costs_no_steps(encoder, tmp_path):
    ended = Trainer(encoder, tiny.labelled(), tmp_path / "a", callbacks=[lambda row: row["step"] == 4], **SHORT).fit()
    assert ended.step == 4
    with pytest.raises(ZeroDivisionError):
        Trainer(encoder, tiny.labelled(), tmp_path / "b", callbacks=[lambda row: 1 / (row["step"] - 4)], **SHORT).fit()
    heard = []
    Trainer(encoder, tiny.labelled(), tmp_path / "b", callbacks=[heard.append], **SHORT).fit(resume=True)
    assert heard[0]["step"] == 5
