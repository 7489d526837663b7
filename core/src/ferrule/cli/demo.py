from __future__ import annotations

import os
import re
import time
import unicodedata
from pathlib import Path

import click
import numpy as np

import ferrule
from ferrule.cli.common import echo, parse_provider, provider_option
from ferrule.cli.downloads import HubFile, fetch
from ferrule.graph import Array

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
VOCABULARY = HubFile(
    REPOSITORY, "vocab.txt", 231_508, "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3"
)
MODEL = HubFile(
    REPOSITORY, "onnx/model.onnx", 90_387_606, "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"
)
MAX_TOKENS = 256

QUESTIONS = ("How do I get my money back?", "Will I need an umbrella tomorrow?", "What should I cook tonight?")
ANSWERS = (
    "Heavy rain is forecast for the whole region.",
    "The striker scored twice in the second half.",
    "Refunds are paid within five working days.",
    "This pasta recipe makes a quick and easy dinner.",
    "The train to Paris leaves from platform nine.",
)


@click.command("demo")
@click.argument("questions", nargs=-1)
@provider_option
def command(questions: list[str], providers: list[str]) -> None:
    """Match questions to sentences by meaning, with a pretrained model.

    The model is all-MiniLM-L6-v2 (90 MB). It is fetched from the Hugging Face hub once.
    """
    questions = list(questions or QUESTIONS)
    words = fetch(VOCABULARY, _folder()).read_text("utf-8").split("\n")
    path = fetch(MODEL, _folder())
    start = time.perf_counter()
    session = ferrule.InferenceSession(path, providers=[parse_provider(text) for text in providers])
    loaded = time.perf_counter()
    vectors = embed(session, {word: number for number, word in enumerate(words)}, [*questions, *ANSWERS])
    seconds = time.perf_counter() - loaded
    for question, scores in zip(questions, vectors[: len(questions)] @ vectors[len(questions) :].T, strict=True):
        echo(f"\n{question}")
        for rank, index in enumerate(np.argsort(-scores)[:3]):
            echo(f"  {'->' if rank == 0 else '  '} {scores[index]:5.2f}  {ANSWERS[index]}")
    echo(f"\n{REPOSITORY} on {session.get_providers()[0]}")
    echo(f"loaded and compiled in {loaded - start:.2f} s; {len(vectors)} sentences in {1e3 * seconds:.0f} ms")


def embed(session: ferrule.InferenceSession, vocabulary: dict[str, int], sentences: list[str]) -> Array:
    rows = [tokenize(sentence, vocabulary) for sentence in sentences]
    ids = np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows], np.int64)
    mask = (ids != 0).astype(np.int64)
    states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
    sums = (states * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def tokenize(sentence: str, vocabulary: dict[str, int]) -> list[int]:
    """BERT's WordPiece for text with spaces, so that the demo needs no further package."""
    plain = "".join(c for c in unicodedata.normalize("NFD", sentence.lower()) if not unicodedata.combining(c))
    tokens: list[str] = []
    for word in re.findall(r"[^\W_]{1,100}|\S", plain):
        pieces: list[str] = []
        while word:
            mark = "##" if pieces else ""
            length = next((n for n in range(len(word), 0, -1) if mark + word[:n] in vocabulary), 0)
            pieces, word = ([*pieces, mark + word[:length]], word[length:]) if length else (["[UNK]"], "")
        tokens += pieces
    return [vocabulary[token] for token in ("[CLS]", *tokens[: MAX_TOKENS - 2], "[SEP]")]


def _folder() -> Path:
    chosen = os.environ.get("FERRULE_CACHE_DIR", "")
    if chosen not in ("", "off"):  # The model has to lie somewhere, even where code is not cached.
        return Path(chosen, "demo")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ferrule", "demo")
