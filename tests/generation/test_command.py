import json

import numpy as np
import pytest
from click.testing import CliRunner
from packaging.version import Version

from ferrule.cli import main
from ferrule.generation import Settings, chat
from ferrule.generation.sampling import sample
from native import model

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["end", "one", "two", "three", "four", "five", "six"]
# The next token is the sum of all so far, modulo 7, so a cache that loses or repeats a token shows.
SUMMING = """(int64[1, s] input_ids, int64[1, t] attention_mask, int64[1, 1, p, 1] past_0) => (logits, present_0) {
    new = Unsqueeze(input_ids, axes) present_0 = Concat<axis=2>(past_0, new) total = ReduceSum<keepdims=0>(present_0)
    next = Mod(total, seven) logits = OneHot(next, seven, levels) }"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.onnx").write_bytes(model(SUMMING, axes=[1, 3], seven=7, levels=np.float32([0, 9])))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "end"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 0, "n_positions": 8}))
    return tmp_path


def generate(folder, *arguments):
    return CliRunner().invoke(main, ["generate", str(folder), *arguments])


def test_the_cache_carries_every_token_up_to_the_context_length(folder):
    result = generate(folder, "--prompt", "one two")
    assert result.stdout.split() == ["three", "six", "five", "three", "six", "five"]
    assert "6 tokens (the limit)" in result.stderr


def test_it_stops_at_the_end_token(folder):
    assert generate(folder, "--prompt", "one six").stdout.split() == []


def test_a_classifier_is_refused_but_labels_in_a_language_models_config_are_not(folder):
    (folder / "config.json").write_text(json.dumps({"id2label": {"0": "no", "1": "yes"}}))
    assert generate(folder, "--prompt", "one two", "--max-tokens", "1").stdout.split() == ["three"]
    text = """(int64[b, s] input_ids) => (float[b, 2] logits) {
        x = Gather(w, input_ids) logits = ReduceSum<keepdims=0>(x, a) }"""
    (folder / "model.onnx").write_bytes(model(text, w=np.ones((7, 2), np.float32), a=[1]))
    result = generate(folder, "--prompt", "one two")
    assert result.exit_code == 1 and "ferrule classify" in result.stderr


def test_a_chat_template_wraps_the_prompt(folder):
    (folder / "chat_template.jinja").write_text("one {{ messages[0].content }}")
    assert generate(folder, "--prompt", "two", "--max-tokens", "1").stdout.split() == ["three"]
    assert generate(folder, "--prompt", "two", "--max-tokens", "1", "--no-chat").stdout.split() == ["two"]


def test_a_system_message_is_not_dropped_without_a_chat(folder):
    assert "does not go with --no-chat" in generate(folder, "--prompt", "two", "--system", "one", "--no-chat").stderr


def test_a_jinja_whose_sandbox_leaks_is_refused(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text("{# not compiled before #}one")
    chat._environment.cache_clear()
    monkeypatch.setattr(chat, "_OLDEST_JINJA", Version("99"))
    assert "pip install 'jinja2>=99'" in generate(folder, "--prompt", "two").stderr


@pytest.mark.parametrize(
    ("name", "content", "prompt", "message"),
    [
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", "one", "chat template failed"),
        ("chat_template.jinja", "{{ raise_exception('no users') }}", "one", "failed: no users. Use --no-chat"),
        ("chat_template.jinja", "\n{% nonsense %}", "one", "not valid Jinja at line 2"),
        ("tokenizer.json", "<html>", "one", "tokenizer.json' is not a tokenizer"),
        ("config.json", "{", "one", "config.json' is not JSON"),
        ("unused", "", "one " * 8, "has 8 tokens, and the model reads at most 8"),
        ("unused", "", "", "has 0 tokens"),
    ],
)
def test_bad_input_is_explained(folder, name, content, prompt, message):
    (folder / name).write_text(content)
    result = generate(folder, "--prompt", prompt)
    assert result.exit_code == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.6, 0.3]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"top_p": 0.5}, [0, 1, 0]),
        ({"min_p": 0.2}, [0, 2 / 3, 1 / 3]),
    ],
)
def test_sampling_follows_the_distribution(settings, expected, rng):
    chosen = Settings(temperature=2, **settings)
    drawn = [sample(2 * np.log([0.1, 0.6, 0.3]), chosen, rng) for _ in range(4000)]
    np.testing.assert_allclose(np.bincount(drawn, minlength=3) / 4000, expected, atol=0.03)
