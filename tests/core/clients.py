"""Libraries that were written for onnxruntime, unmodified.

python tests/core/clients.py record FOLDER [CLIENT...]         with onnxruntime installed
ferrule exec tests/core/clients.py check FOLDER [CLIENT...]    with it uninstalled
"""

import sys
import traceback
from pathlib import Path

import numpy as np
import onnxruntime

SENTENCES = ["A ferrule holds things together.", "Rain is forecast.", "Short", "What a wonderful, wonderful film!"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def fastembed(folder):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
    TextEmbedding.add_custom_model("minilm", PoolingType.MEAN, True, source, 384, "onnx/model.onnx")
    return list(TextEmbedding("minilm", cache_dir=str(folder / "fastembed")).embed(SENTENCES))


def exported(folder, kind, name):
    import optimum.onnxruntime
    from transformers import AutoTokenizer

    model_class, saved = getattr(optimum.onnxruntime, kind), folder / kind
    if not saved.exists():
        model_class.from_pretrained(name, export=True).save_pretrained(saved)
    return model_class.from_pretrained(saved), AutoTokenizer.from_pretrained(name)


def optimum_features(folder):
    model, tokenizer = exported(folder, "ORTModelForFeatureExtraction", MINILM)
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    plain = model(**tokens).last_hidden_state.numpy()
    model.use_io_binding = True
    return [plain, model(**tokens).last_hidden_state.numpy()]


def optimum_classification(folder):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokenizer = exported(folder, "ORTModelForSequenceClassification", name)
    return [model(**tokenizer(SENTENCES, padding=True, return_tensors="pt")).logits.numpy()]


def optimum_generation(folder):
    model, tokenizer = exported(folder, "ORTModelForCausalLM", "distilbert/distilgpt2")
    prompt, texts = tokenizer("The weather today", return_tensors="pt"), []
    for model.use_io_binding in (False, True):
        texts.append(model.generate(**prompt, max_new_tokens=16, do_sample=False).numpy())
    return texts


def sentence_transformers(folder):
    from sentence_transformers import SentenceTransformer

    saved = folder / "sentence_transformers"
    if not saved.exists():
        SentenceTransformer(MINILM, backend="onnx", model_kwargs={"export": True}).save_pretrained(str(saved))
    return [SentenceTransformer(str(saved), backend="onnx").encode(SENTENCES)]


def speech():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json")))
    chunks = voice.synthesize(SENTENCES[0], SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return np.concatenate([chunk.audio_float_array for chunk in chunks])


def piper(folder):
    audio = speech()
    if not (folder / "speech.npy").exists():
        np.save(folder / "speech.npy", audio)
    return [audio]


def silero_vad(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    if not (folder / "speech.npy").exists():
        piper(folder)
    voice = np.load(folder / "speech.npy")
    voice = np.interp(np.arange(0, len(voice), 22050 / 16000), np.arange(len(voice)), voice)
    audio, model = torch.from_numpy(np.pad(voice, 8000).astype(np.float32)), load_silero_vad(onnx=True)
    spans = [[span["start"], span["end"]] for span in get_speech_timestamps(audio, model)]
    assert spans
    return [np.array(spans), model.audio_forward(audio, 16000).numpy(), model.audio_forward(audio[::2], 8000).numpy()]


def rapidocr(folder):
    import cv2
    from rapidocr import RapidOCR

    page = np.full((200, 720, 3), 255, np.uint8)
    for line, text in enumerate(SENTENCES[:2]):
        cv2.putText(page, text, (20, 70 + 70 * line), cv2.FONT_HERSHEY_SIMPLEX, 1.1, (0, 0, 0), 2)
    found = RapidOCR()(page)
    assert "Rain" in found.txts[1]
    return [np.array(found.txts), np.array(found.scores), found.boxes]


def magika(folder):
    from magika import Magika

    samples = (b"import os\n\ndef main():\n    print(os.getcwd())\n" * 9, b"<html><body><p>Hi</p></body></html>" * 9)
    found = list(map(Magika().identify_bytes, samples))
    return [np.array([str(one.output.label) for one in found]), np.array([one.score for one in found])]


CLIENTS = (
    fastembed, optimum_features, optimum_classification, optimum_generation, sentence_transformers, piper, silero_vad,
    rapidocr, magika,
)  # fmt: skip


def main(mode, folder, *names):
    assert ("Ferrule" in onnxruntime.get_build_info()) == (mode == "check"), __doc__
    if unknown := set(names) - {client.__name__ for client in CLIENTS}:
        return f"there is no client {min(unknown)}"
    folder = Path(folder)
    failures = 0
    folder.mkdir(parents=True, exist_ok=True)
    for client in (client for client in CLIENTS if client.__name__ in names or not names):
        answers = folder / f"{client.__name__}.npz"
        try:
            results = client(folder)
            if mode == "record":
                np.savez(answers, *results)
            for found, expected in zip(results, np.load(answers).values(), strict=True):
                if expected.dtype.kind == "f":
                    np.testing.assert_allclose(found, expected, 1e-3, 1e-3 * np.abs(expected).max(), strict=True)
                else:
                    np.testing.assert_array_equal(found, expected, strict=True)
            print(f"{client.__name__}: ok", flush=True)
        except Exception:
            failures += 1
            print(f"{client.__name__}: FAILED\n{traceback.format_exc()}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
