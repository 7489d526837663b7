"""Operators on strings, which are Python objects, so these kernels loop."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ferrule.graph import Array, Node
from ferrule.ops import compile_pattern
from ferrule_ep_cpu.numpy_ops.table import checker, kernel, prepared


def _padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], fill: str) -> Array:
    lengths = np.array([len(row) for row in rows], np.intp)
    table = np.empty((len(rows), lengths.max(initial=0)), object)
    table.fill(fill)  # One object everywhere; `np.full` would make a new string for each cell.
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.array([*itertools.chain.from_iterable(rows)], object)
    return table.reshape(*shape, table.shape[1])


@kernel("StringConcat")
def concat(node: Node, a: Array, b: Array) -> Array:
    return a + b


@prepared("RegexFullMatch")
def full_match(node: Node, *, pattern: str) -> Callable[[Array], Array]:
    match = compile_pattern(checker(node), pattern).fullmatch
    return lambda x: np.array([match(text) is not None for text in x.flat], bool).reshape(x.shape)


@kernel("StringSplit")
def split(node: Node, x: Array, *, delimiter: str, maxsplit: int) -> tuple[Array, Array]:
    rows = [text.split(delimiter or None, maxsplit) for text in x.flat]
    return _padded(rows, x.shape, ""), np.array([len(row) for row in rows]).reshape(x.shape)


@prepared("StringNormalizer")
def normalize(
    node: Node, *, case_change_action: str, is_case_sensitive: int, stopwords: tuple[str, ...], **_: object
) -> Callable[[Array], Array]:
    cases: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}
    change = cases[case_change_action]
    fold = cases["NONE" if is_case_sensitive else "LOWER"]
    dropped = set(map(fold, stopwords))

    def run(x: Array) -> Array:
        kept = [change(text) for text in x.flat if not dropped or fold(text) not in dropped]
        kept = [""] if dropped and not kept else kept
        return np.array(kept, object).reshape(*x.shape[:-1], len(kept))

    return run


@prepared("com.microsoft.Tokenizer")
def tokenize(
    node: Node, *, mark: int, mincharnum: int, pad_value: str, separators: tuple[str, ...], tokenexp: str
) -> Callable[[Array], Array]:
    token, *breaks = (compile_pattern(checker(node), pattern) for pattern in (tokenexp, *separators))

    shortest = max(mincharnum, 1)

    def pieces(text: str) -> list[str]:
        if separators == ("",):
            return list(text)
        if tokenexp:
            return [match[0] for match in token.finditer(text)] if token.groups else token.findall(text)
        parts = [text]
        for pattern in breaks:
            parts = [piece for part in parts for piece in pattern.split(part)[:: pattern.groups + 1]]
        return parts

    def run(x: Array) -> Array:
        rows = [pieces(text) for text in x.ravel().tolist()]
        if min(map(len, itertools.chain.from_iterable(rows)), default=shortest) < shortest:
            rows = [[piece for piece in row if len(piece) >= shortest] for row in rows]
        return _padded([["\x02", *row, "\x03"] for row in rows] if mark else rows, x.shape, pad_value)

    return run


@prepared("TfIdfVectorizer")
def tf_idf(
    node: Node,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...],
    pool_strings: tuple[str, ...],
    weights: tuple[float, ...],
) -> Callable[[Array], Array]:
    pool: Sequence[Any] = pool_strings or pool_int64s
    codes = {token: code for code, token in enumerate(dict.fromkeys(pool))}
    coded = np.array([codes[token] for token in pool], np.int64)
    columns = np.array(ngram_indexes)
    factors = np.ones(columns.max() + 1, np.float32)
    if weights and mode != "TF":
        factors[columns] = weights
    tables = []
    used = 0
    for n, (start, end) in enumerate(itertools.pairwise((*ngram_counts, len(pool))), 1):
        grams = _as_keys(coded[start:end].reshape(-1, n))
        if len(grams) and min_gram_length <= n <= max_gram_length:
            order = np.argsort(grams)
            tables.append((n, grams[order], columns[used + order]))
        used += len(grams)

    def run(x: Array) -> Array:
        # Most of a batch is runs of one padding object, so look up only where the reference or number changes.
        words = np.frombuffer(x.tobytes(), f"u{x.itemsize}")
        starts = np.flatnonzero(np.append(x.size > 0, words[1:] != words[:-1]))
        firsts = np.fromiter(map(codes.get, x.ravel()[starts].tolist(), itertools.repeat(-1)), np.int64, len(starts))
        found = np.repeat(firsts, np.diff(starts, append=x.size))
        rows = np.atleast_2d(found.reshape(x.shape))
        hits = [np.zeros(0, np.int64)]
        for n, grams, targets in tables:
            for step in range(1, 2 if n == 1 else min(max_skip_count + 1, rows.shape[1]) + 1):
                row, start = np.nonzero(rows[:, : max(rows.shape[1] - (n - 1) * step, 0)] >= 0)
                keys = _as_keys(rows[row[:, None], start[:, None] + np.arange(n) * step])
                place = np.minimum(np.searchsorted(grams, keys), len(grams) - 1)
                hits.append((row * len(factors) + targets[place])[grams[place] == keys])
        cells, counts = np.unique(np.concatenate(hits), return_counts=True)
        y = np.zeros(len(rows) * len(factors), np.float32)
        y[cells] = factors[cells % len(factors)] * (1 if mode == "IDF" else counts)
        return y.reshape(*x.shape[:-1], len(factors))

    return run


def _as_keys(rows: Array) -> Array:
    """Each row as one element that can be sorted and compared."""
    return rows[:, 0] if rows.shape[1] == 1 else np.ascontiguousarray(rows).view(f"S{8 * rows.shape[1]}")[:, 0]


@kernel("com.microsoft.MurmurHash3")
def murmur_hash(node: Node, x: Array, *, positive: int, seed: int) -> Array:
    if x.dtype != object:
        data = np.ascontiguousarray(x.ravel(), x.dtype.newbyteorder("<")).view(np.uint8)
        return _murmur(data.reshape(x.size, x.itemsize), seed).reshape(x.shape)
    texts = np.array([text.encode(errors="surrogateescape") for text in x.flat], object)
    lengths = np.array([len(text) for text in texts])
    hashes = np.zeros(x.size, np.uint32)
    for length in np.unique(lengths):
        same = np.flatnonzero(lengths == length)
        hashes[same] = _murmur(np.frombuffer(b"".join(texts[same]), np.uint8).reshape(len(same), length), seed)
    return hashes.reshape(x.shape)


def _murmur(rows: Array, seed: int) -> Array:
    """MurmurHash3's 32-bit hash of each row of bytes."""
    length = rows.shape[1]
    words = np.pad(rows, [(0, 0), (0, -length % 4)]).view("<u4") * np.uint32(0xCC9E2D51)
    words = (words << 15 | words >> 17) * np.uint32(0x1B873593)
    state = np.full(len(rows), seed % 2**32, np.uint32)
    for i in range(words.shape[1]):
        state ^= words[:, i]
        if i < length // 4:
            state = (state << 13 | state >> 19) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(length)
    state = (state ^ state >> 16) * np.uint32(0x85EBCA6B)
    state = (state ^ state >> 13) * np.uint32(0xC2B2AE35)
    return state ^ state >> 16
