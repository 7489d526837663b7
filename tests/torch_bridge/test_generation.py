"""Encoder-decoders, exported and then driven by the generator, against transformers' own generation."""

import json
import wave

import numpy as np
import pytest
from click.testing import CliRunner

from ferrule.cli import main
from ferrule.errors import InvalidArgument
from ferrule.generation import Generator, speech

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from generation.families import VOCABULARY, word_tokenizer  # noqa: E402

pytestmark = pytest.mark.heavy

_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
_LAYERS = {
    f"{side}_{what}": n
    for side in ("encoder", "decoder")
    for what, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
TEXT_MODELS = {
    "t5": ({"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "tie_word_embeddings": False}, {}),
    "bart": (
        {"d_model": 16, "init_std": 0.5, "max_position_embeddings": 64, **_LAYERS},
        {
            "no_repeat_ngram_size": 2,
            "min_length": 5,
            "length_penalty": 2.0,
            "forced_bos_token_id": 4,
            "early_stopping": True,
            "num_beams": 3,
        },
    ),
}


def export(model, tokenizer, folder):
    model.save_pretrained(folder / "source")
    tokenizer.save_pretrained(folder / "source")
    result = CliRunner().invoke(main, ["export", str(folder / "source"), str(folder / "onnx")], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return Generator(folder / "onnx")


def until_end(tokens):
    return tokens[: tokens.index(2)] if 2 in tokens else tokens


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_text_models_give_transformers_tokens(kind, tmp_path, rng):
    torch.manual_seed(0)
    sizes, own = TEXT_MODELS[kind]
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(kind, **_TOKENS, **sizes)
    ).eval()
    model.generation_config.update(**own)
    generator = export(model, word_tokenizer(), tmp_path)
    prompts = [rng.integers(3, VOCABULARY, length).tolist() for length in (4, 9, 1, 6)]
    for beams in (1, 3):
        found = generator.generate(prompts, beams=beams, max_tokens=10)
        expected = [
            model.generate(torch.tensor([prompt]), num_beams=beams, max_new_tokens=10)[0, 1:] for prompt in prompts
        ]
        assert [each.tokens for each in found] == [until_end(tokens.tolist()) for tokens in expected]


def write_wav(path, samples, rate, width, channels):
    codes = np.rint(samples * (2**31 - 256)).astype("<i4").view(np.uint8).reshape(-1, 4)[:, 4 - width :]
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes((codes ^ 128 if width == 1 else codes).repeat(channels, axis=0).tobytes())


def chord(rate):
    return np.sin(2 * np.pi * np.outer(np.arange(rate) / rate, [220, 1300, 3100])).sum(axis=1) / 4


@pytest.mark.parametrize(("rate", "width", "channels"), [(16000, 2, 1), (44100, 3, 2), (8000, 1, 1), (48000, 4, 2)])
def test_wav_files_of_any_kind_give_one_sound(rate, width, channels, tmp_path):
    write_wav(tmp_path / "a.wav", chord(rate), rate, width, channels)
    np.testing.assert_allclose(speech.samples_of(tmp_path / "a.wav"), chord(16000), atol=2e-2 if width == 1 else 1e-4)


def test_sound_that_cannot_be_heard_is_named(tmp_path):
    (tmp_path / "a.wav").write_bytes(b"ID3 is how an MP3 begins")
    for sound, message in ((tmp_path / "a.wav", "ffmpeg"), (np.zeros(31 * 16000), "31.0 s"), ([1, 2], "takes sound")):
        with pytest.raises(InvalidArgument, match=message):
            speech.samples_of(sound)


def test_whisper_gives_transformers_tokens(tmp_path, rng):
    torch.manual_seed(0)
    names = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
    start, english, german, _, transcribe, untimed = range(VOCABULARY, VOCABULARY + len(names))
    tokens = _TOKENS | {"vocab_size": untimed + 1, "decoder_start_token_id": start, "bos_token_id": 1}
    config = transformers.WhisperConfig(**tokens, **_LAYERS, d_model=16, init_std=0.5, begin_suppress_tokens=[5])
    model = transformers.WhisperForConditionalGeneration(config).eval()
    tokenizer = word_tokenizer()
    tokenizer.add_tokens(names, special_tokens=True)
    generator = export(model, tokenizer, tmp_path)
    assert json.loads((tmp_path / "onnx/generation_config.json").read_text())["begin_suppress_tokens"] == [5]
    sounds = [chord(16000), rng.standard_normal(9000) / 9]
    for sound, found in zip(sounds, generator.generate(sounds, max_tokens=6), strict=True):
        features = transformers.WhisperFeatureExtractor()(
            sound, sampling_rate=16000, return_tensors="pt"
        ).input_features
        np.testing.assert_allclose(speech.features(sound, 80), features[0], atol=1e-3)

        def logits(tokens, features=features):
            return model(features, decoder_input_ids=torch.tensor([tokens])).logits[0, -1].detach()

        expected = [start, max(english, german, key=logits([start]).__getitem__), transcribe, untimed]
        for step in range(6):
            expected.append(
                int(logits(expected).index_fill(0, torch.tensor([5] if step == 0 else [], dtype=int), -np.inf).argmax())
            )
        assert found.tokens == until_end(expected[4:])
