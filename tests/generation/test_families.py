"""Each family of language models, past its window, against onnxruntime reading the whole text with no cache."""

import json

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from ferrule.generation import Generator

pytest.importorskip("torch")
pytest.importorskip("transformers")

from generation.families import FAMILIES, VOCABULARY, WINDOW, build

pytestmark = pytest.mark.heavy


def oracle_logits(session, tokens):
    length = len(tokens)
    given = {"input_ids": [tokens], "attention_mask": np.ones((1, length)), "position_ids": [[range(length)]] * 3}
    free = {"batch_size": 1, "past_sequence_length": 0, "past_sliding_length": length + WINDOW, "kv_cache_dim": 16}
    feed = {
        x.name: np.array(given[x.name], np.int64)
        if x.name in given
        else np.zeros([free.get(n, n) for n in x.shape], "f4")
        for x in session.get_inputs()
    }
    return session.run(["logits"], feed)[0][0, -1]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_onnxruntimes(family, tmp_path, rng, monkeypatch):
    monkeypatch.setattr("ferrule.generation.signature._WINDOW_SLACK", 3)
    build(family, tmp_path)
    assert json.loads((tmp_path / "onnx/genai_config.json").read_text())["model"]["vocab_size"] == VOCABULARY
    generator = Generator(tmp_path / "onnx")
    oracle = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    seen = []

    def start(prompt):
        def note(tokens, logits):
            seen.append(([*prompt, *tokens], logits.copy()))
            return logits

        return generator.stream(prompt, max_tokens=2 * WINDOW, end_tokens=[], process_logits=note)

    prompts = [rng.integers(3, VOCABULARY, length).tolist() for length in (3, WINDOW + 2, 2 * WINDOW + 3)]
    texts = [each.tokens for each in list(map(start, prompts))]
    follower = start([*prompts[2], *texts[2], 5, 6])
    assert follower.reused_tokens == len(prompts[2]) + len(texts[2]) - 1
    assert len(seen) == 4 * 2 * WINDOW
    # Four-bit products round their activations to bytes, and each runtime does that at other steps.
    tolerance = 0.1 if "int4" in family else 2e-4
    for tokens, logits in seen:
        right = oracle_logits(oracle, tokens)
        assert_allclose(logits, right, rtol=0, atol=tolerance * np.abs(right).max(), err_msg=f"at {len(tokens)} tokens")
