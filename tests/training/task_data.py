"""Small data for each task, that a tiny model can learn."""

import numpy as np

from training import tiny

COLOURS = ("red", "green", "blue")


def _texts(count, seed):
    return [row["text"] for row in tiny.labelled(count, seed)]


def _has(text, first):
    """Whether it has one of the five words from this one on."""
    return any(word in tiny.WORDS[first : first + 5] for word in text.split())


def pairs(count=48, seed=0):
    rows = zip(tiny.labelled(count, seed), _texts(count, seed + 100), strict=True)
    return [row | {"text_pair": " ".join(other.split()[:4])} for row, other in rows]


def multi_label(count=48, seed=0):
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(tiny.WORDS[:25], rng.integers(1, 5))) for _ in range(count)]
    return [{"text": x, "labels": [name for n, name in enumerate(COLOURS) if _has(x, 5 * n)]} for x in texts]


def regression(count=48, seed=0):
    return [{"text": row["text"], "score": COLOURS.index(row["label"]) + 0.5} for row in tiny.labelled(count, seed)]


def tagged(count=48, seed=0):
    tags = dict(zip(tiny.WORDS, ["B-place"] * 5 + ["B-person"] * 5 + ["I-person"] * 5 + ["O"] * 25, strict=True))
    return [{"tokens": x.split(), "tags": [tags[word] for word in x.split()]} for x in _texts(count, seed)]


def questions(count=48, seed=0):
    """The answer is the one place where w0 and w1 stand."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        before, after = (" ".join(rng.choice(tiny.WORDS[10:], rng.integers(1, 9))) for _ in range(2))
        answer = {"text": "w0 w1", "answer_start": len(before) + 1}
        rows.append({"question": "w5 w6", "context": f"{before} w0 w1 {after}", "answers": [answer]})
    return rows


def matches(count=48, seed=0):
    """A word is matched by the one 20 after it."""
    rng = np.random.default_rng(seed)
    picks = [rng.choice(20, rng.integers(2, 6), replace=False) for _ in range(count)]
    return [{"anchor": _spelled(words), "positive": _spelled(words + 20)} for words in picks]


def _spelled(words):
    return " ".join(tiny.WORDS[word] for word in words)


def triplets(count=48, seed=0):
    rows = zip(matches(count, seed), matches(count, seed + 100), strict=True)
    return [row | {"negative": other["positive"]} for row, other in rows]


def scored_pairs(count=48, seed=0):
    return [
        {
            "text": row["anchor"],
            "text_pair": row["positive" if n % 2 else "negative"],
            "score": float(n % 2 * 4 + n % 3),
        }
        for n, row in enumerate(triplets(count, seed))
    ]


def _answers(count, seed):
    answers = {"red": " w1 w2", "green": " w6 w7 w8", "blue": " w11"}
    return [(row["text"], answers[row["label"]]) for row in tiny.labelled(count, seed)]


def translations(count=48, seed=0):
    return [{"source": text, "target": answer.strip()} for text, answer in _answers(count, seed)]


def completions(count=48, seed=0):
    return [{"prompt": text, "completion": answer} for text, answer in _answers(count, seed)]


def preferences(count=48, seed=0):
    return [{"prompt": text, "chosen": answer, "rejected": " w30 w31"} for text, answer in _answers(count, seed)]


def images(folder, count=48, seed=0):
    """Noise of several sizes, tinted by its class, in a folder for each."""
    from PIL import Image

    rng = np.random.default_rng(seed)
    rows = []
    for n in range(count):
        pixels = rng.integers(0, 150, (*rng.integers(16, 40, 2), 3), np.uint8)
        pixels[..., n % 3] += 100
        path = folder / COLOURS[n % 3] / f"{n:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
        rows.append({"image": str(path), "label": COLOURS[n % 3]})
    return rows
