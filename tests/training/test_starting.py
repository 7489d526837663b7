"""Settings files, dry runs, and the exports that are kept."""

import os
import shutil

import pytest

from ferrule.errors import InvalidArgument
from ferrule_ep_training import Trainer
from ferrule_ep_training.metrics import read_metrics
from ferrule_ep_training.models import exports
from training import task_data, tiny
from training.test_using import command


def test_the_file_that_a_job_writes_repeats_it_from_another_folder(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    tiny.transformer(home / "model")
    tiny.write_csv(home / "a.csv", task_data.regression())
    (home / "job.toml").write_text('model = "model"\ndata = "a.csv"\nout = "first"\nSteps = 50\nbatch-size = 7\n')
    monkeypatch.chdir(tmp_path)
    command("finetune", "--settings", "home/job.toml", "--epochs", 2, "--seed", 3)
    command("finetune", "--settings", "home/first/finetune.toml", "--out", "second")
    first, second = (tiny.losses(read_metrics(out / "metrics.jsonl")) for out in (home / "first", tmp_path / "second"))
    assert len(first) == 14
    assert first == second


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat = 1", "Did you mean 'learning_rate'?"),
        ("epochs: 3", "is not TOML"),
        ("version = 9", "has version 9"),
        ('epochs = "three"', "epochs is 'three', but must be an integer"),
        ("epochs = true", "epochs is true, but must be a number"),
    ],
)
def test_a_fault_in_a_settings_file_is_named(text, message, tmp_path):
    (file := tmp_path / "job.toml").write_text(text)
    assert message in command("finetune", "m", "--data=a", "--out=b", "--settings", file, status=1).stderr


def test_a_job_does_not_replace_the_users_own_settings_file(tmp_path):
    (file := tmp_path / "finetune.toml").write_text('model = "m"\ndata = "a.csv"\nout = "."\n')
    assert "would replace your" in command("finetune", "--settings", file, "--overwrite", status=1).stderr
    assert file.read_text().startswith("model")


def test_a_dry_run_shows_what_is_learnt_and_writes_nothing(tmp_path):
    model = tiny.transformer(tmp_path / "model", causal=True, chat=True)
    data = tiny.write_csv(tmp_path / "a.csv", [{"question": "w1 w2", "answer": "w3"}] * 20)
    shown = command("finetune", model, "--data", data, "--out", tmp_path / "out", "--dry-run").stdout
    for part in ("'question' as the prompt", "Task: causal-lm", "Steps: 9", "<assistant>«w3 </s>»", "Memory: about"):
        assert part in shown
    assert not (tmp_path / "out").exists()


@pytest.mark.heavy
def test_one_export_serves_other_labels_and_seeds_until_the_model_changes(folders, tmp_path, monkeypatch):
    model = shutil.copytree(folders["distilbert"], tmp_path / "model")
    made, export = [], exports.run_export
    monkeypatch.setattr(exports, "run_export", lambda *arguments: (made.append(1), export(*arguments)))
    for seed, rows in enumerate([tiny.labelled(), task_data.regression()]):
        Trainer(model, rows, tmp_path, seed=seed).dry_run()
    assert len(made) == 1
    monkeypatch.setattr(exports, "run_export", lambda *_: 1 / 0)
    os.utime(model / "model.safetensors")
    with pytest.raises(ZeroDivisionError):
        Trainer(model, tiny.labelled(), tmp_path).dry_run()


@pytest.mark.heavy
def test_an_unsupported_model_gets_three_lines(saved_models, tmp_path):
    """The export takes its usual way here, in a process of its own."""
    with pytest.raises(InvalidArgument) as caught:
        Trainer(saved_models["distilbert"], task_data.completions(), tmp_path, task="causal-lm").fit()
    first, cause, advice = str(caught.value).splitlines()
    assert "distilbert" in first
    assert "no AutoModelForCausalLM" in cause
    assert "--task" in advice
