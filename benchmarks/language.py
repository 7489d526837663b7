"""Generation and quantization on real models, against their peers.

    python benchmarks/language.py tokens FOLDER       # greedy tokens against transformers; exports go to FOLDER
    python benchmarks/language.py speed ZOO           # tokens a second against onnxruntime-genai, and for eight prompts
    python benchmarks/language.py perplexity ZOO      # SmolLM2 at 4 bits, against onnxruntime's tools
    python benchmarks/language.py resnet ZOO          # ResNet-50 in static int8, likewise
    python benchmarks/language.py classifier TUNED    # a model tuned on banking77, quantized by default

FERRULE_DATA names a folder with shakespeare.txt and banking77/test.csv. `tokens` needs flite, to speak a sentence.
"""

import argparse
import csv
import importlib
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import ferrule
from ferrule.generation import Generator
from ferrule.generation.text import TextFiles
from ferrule_quantize import quantize

DATA = Path(os.environ.get("FERRULE_DATA", "data"))
NEW_TOKENS = 64
TURNS = 5
SETTLE_SECONDS = 0.1  # Lets the other runtime's spinning threads fall asleep.


def tokens(folder: Path) -> None:
    import torch
    import transformers

    from ferrule.generation import speech
    from ferrule_ep_training import export

    def pair(name: str, kind: Any) -> tuple[Generator, Any]:
        home = folder / name.rpartition("/")[2]
        if not home.exists():
            export(name, home / "model.onnx")
        return Generator(home), kind.from_pretrained(name, dtype=torch.float32)

    def report(name: str, ours: Any, theirs: Any) -> None:
        right = theirs.tolist()[: len(ours.tokens) + 1]
        right = right[:-1] if ours.finish_reason == "end" and len(right) > len(ours.tokens) else right
        print(
            f"{name}: {'the same' if ours.tokens == right else 'OTHER'} {len(ours.tokens)} tokens: {ours.text[:70]!r}"
        )

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    generator, model = pair(name, transformers.AutoModelForCausalLM)
    prompts = ["Why is the sky blue?", "def fibonacci(n):", "The three largest cities of France are"]
    for prompt, ours in zip(prompts, generator.generate(prompts, max_tokens=24), strict=True):
        given = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
        report("SmolLM2", ours, model.generate(**given, max_new_tokens=24)[0, given.input_ids.shape[1] :])
    name = "google/flan-t5-small"
    generator, model = pair(name, transformers.AutoModelForSeq2SeqLM)
    prompts = ["Translate to German: The house is small and the garden is old.", "Write a sentence about a dog."]
    for beams in (1, 4):
        for prompt, ours in zip(prompts, generator.generate(prompts, max_tokens=24, beams=beams), strict=True):
            given = transformers.AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
            report(
                f"flan-t5-small, {beams} beams",
                ours,
                model.generate(**given, max_new_tokens=24, num_beams=beams)[0, 1:],
            )
    name = "openai/whisper-tiny"
    generator, model = pair(name, transformers.WhisperForConditionalGeneration)
    sentence = "The quick brown fox jumps over the lazy dog, and then it goes home for dinner."
    subprocess.run(["flite", "-voice", "slt", "-t", sentence, "-o", folder / "speech.wav"], check=True)
    sound = speech.samples_of(folder / "speech.wav")
    given = transformers.WhisperFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    for beams in (1, 3):
        ours = generator.generate(folder / "speech.wav", beams=beams)
        report(f"whisper-tiny, {beams} beams", ours, model.generate(given.input_features, num_beams=beams)[0])


def speed(zoo: Path) -> None:
    genai = importlib.import_module("onnxruntime_genai")
    folder = zoo / "smollm2_q4"
    text = TextFiles(folder / "model.onnx").encode((DATA / "shakespeare.txt").read_text()[:4000])
    prompts = [text[start : start + 32] for start in range(0, 8 * 32, 32)]
    for threads in (1, 2):
        generator = Generator(folder, ferrule.SessionOptions(intra_op_num_threads=threads))
        config = genai.Config(str(folder))
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}')
        peer = genai.Model(config)

        def ours(count: int, generator: Generator = generator) -> float:
            streams = [generator.stream(prompt, max_tokens=NEW_TOKENS + 1, end_tokens=[]) for prompt in prompts[:count]]
            next(iter(streams[0]))  # Every prompt has been read.
            start = time.perf_counter()
            return sum(len(stream.tokens) - 1 for stream in streams) / (time.perf_counter() - start)

        def theirs(peer: Any = peer) -> float:
            parameters = genai.GeneratorParams(peer)
            parameters.set_search_options(max_length=256, min_length=256)
            running = genai.Generator(peer, parameters)
            running.append_tokens(prompts[0])
            running.generate_next_token()
            start = time.perf_counter()
            for _ in range(NEW_TOKENS):
                running.generate_next_token()
            return NEW_TOKENS / (time.perf_counter() - start)

        rates = []
        for _ in range(TURNS + 1):
            rates.append([ours(1), ours(8)])
            time.sleep(SETTLE_SECONDS)
            rates[-1].append(theirs())
            time.sleep(SETTLE_SECONDS)
        one, eight, other = np.array(rates[1:]).T
        print(
            f"{threads} threads: {np.median(one):.0f} tokens a second, {np.median(one / other):.2f} times "
            f"onnxruntime-genai's; eight prompts {np.median(eight):.0f}, {np.median(eight / one):.2f} times one"
        )


def perplexity(zoo: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    source = zoo / "smollm2/model.onnx"
    ids = np.array(TextFiles(source).encode((DATA / "shakespeare.txt").read_text()[:30000]))[: 8 * 512].reshape(
        8, 1, 512
    )

    def score(name: str, path: Path) -> None:
        session = ferrule.InferenceSession(path, providers=[("cpu", {"store_plans": False})])
        empty = {x.name: np.zeros((1, 3, 0, 64), np.float32) for x in session.get_inputs() if x.name.startswith("past")}
        losses = []
        for row in ids:
            (logits,) = session.run(["logits"], {"input_ids": row, "attention_mask": np.ones_like(row), **empty})
            losses.append(-log_softmax(logits[0, :-1], axis=1)[np.arange(511), row[0, 1:]].mean())
        size = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))
        print(f"{name}: perplexity {np.exp(np.mean(losses)):.2f}, {size / 1e6:.0f} MB", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        score("float32", source)
        quantize(source, Path(folder, "ours.onnx"), weights="int4")
        score("ferrule quantize", Path(folder, "ours.onnx"))
        score("onnxruntime-genai's builder", zoo / "smollm2_q4/model.onnx")
        peer = MatMulNBitsQuantizer(str(source), block_size=32, is_symmetric=True, accuracy_level=4)
        peer.process()
        peer.model.save_model_to_file(f"{folder}/peer.onnx", True)
        score("MatMulNBitsQuantizer", Path(folder, "peer.onnx"))


def crops(count: int, seed: int) -> np.ndarray:
    """Of scikit-learn's two photographs, at several scales, normalised as for ImageNet."""
    from sklearn.datasets import load_sample_images

    random = np.random.default_rng(seed)
    photos = load_sample_images().images
    found = []
    for n in range(count):
        side = random.integers(150, 420)
        rows, columns = (random.integers(size - side) + np.arange(224) * side // 224 for size in photos[0].shape[:2])
        found.append((photos[n % 2][rows][:, columns] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    return np.ascontiguousarray(np.transpose(found, (0, 3, 1, 2)), np.float32)


def resnet(zoo: Path) -> None:
    from onnxruntime import quantization

    source = zoo / "resnet50/model.onnx"
    session = ferrule.InferenceSession(source)
    name = session.get_inputs()[0].name
    seen, held_out = {name: crops(32, 0)}, {name: crops(32, 1)}
    right = session.run(None, held_out)[0]

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.images = iter(seen[name])

        def get_next(self) -> Any:
            return next(({name: image[None]} for image in self.images), None)

    def score(title: str, path: Path) -> None:
        found = ferrule.InferenceSession(path, providers=[("cpu", {"store_plans": False})]).run(None, held_out)[0]
        error = np.linalg.norm(found - right) / np.linalg.norm(right - right.mean())
        print(
            f"{title}: error {error:.3f}, the same class for {(found.argmax(1) == right.argmax(1)).sum()} of 32",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        quantize(source, path := Path(folder, "model.onnx"), calibration=seen)
        score("ferrule quantize", path)
        for method in ("MinMax", "Percentile"):
            method_ = quantization.CalibrationMethod[method]
            quantization.quantize_static(source, path, Reader(), per_channel=True, calibrate_method=method_)
            score(f"quantize_static, by channel, {method}", path)


def classifier(tuned: Path) -> None:
    files = TextFiles(tuned / "model.onnx")
    with (DATA / "banking77/test.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    labels = files.settings["id2label"]
    with tempfile.TemporaryDirectory() as folder:
        report = quantize(tuned / "model.onnx", Path(folder, "model.onnx"))
        sessions = [
            ferrule.InferenceSession(Path(home, "model.onnx"), providers=[("cpu", {"store_plans": False})])
            for home in (tuned, folder)
        ]
        hits = np.zeros(2)
        ratios = []
        for text, label in rows:
            ids = np.array([files.encode(text)])
            given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            seconds = []
            for n, session in enumerate(sessions):
                start = time.perf_counter()
                logits = session.run(None, {x.name: given[x.name] for x in session.get_inputs()})[0]
                seconds.append(time.perf_counter() - start)
                hits[n] += labels[str(logits.argmax())] == label
            ratios.append(seconds[0] / seconds[1])
    print(
        f"{report.bytes / report.source_bytes:.1%} of the size, {statistics.median(ratios):.2f} times the speed, "
        f"accuracy {hits[1] / len(rows):.2%} against {hits[0] / len(rows):.2%}"
    )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (tokens, speed, perplexity, resnet, classifier)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments.folder)
