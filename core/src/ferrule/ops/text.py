"""Operators on strings."""

from __future__ import annotations

import functools
import re
import sys
import unicodedata
import warnings

import numpy as np

from ferrule.graph import Checker, DType, TensorType, Value
from ferrule.graph.rules import type_rule
from ferrule.ops.common import INDICES, Floats, Ints, Strings

_STRING = frozenset({DType.STRING})
_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z", "alpha": "A-Za-z", "ascii": r"\x00-\x7f", "blank": r"\t ", "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9", "graph": "!-~", "lower": "a-z", "print": " -~", "punct": r"!-/:-@\[-`{-~", "space": r"\t-\r ",
    "upper": "A-Z", "word": r"\w", "xdigit": "0-9A-Fa-f",
}  # fmt: skip


# A Unicode category, a POSIX class, any other escape, or a bracket.
_SYNTAX = re.compile(r"\\([pP])(?:\{(\w+)\}|(\w))|\[:(\w+):\]|\\.|\[\^?\]?|\]", re.DOTALL)


@functools.lru_cache(64)
def _category(name: str, is_wanted: bool) -> str:
    """The characters in or outside a Unicode category, as the ranges of a class."""
    found = np.array([unicodedata.category(chr(code)).startswith(name) for code in range(sys.maxunicode + 1)])
    if not found.any():
        raise ValueError(f"{name} is not a Unicode category, such as L or Nd")
    runs = np.flatnonzero(np.diff(found == is_wanted, prepend=False, append=False)).reshape(-1, 2)
    return "".join(rf"\U{start:08x}-\U{end - 1:08x}" for start, end in runs)


def _translate(pattern: str) -> str:
    in_class = False

    def replace(match: re.Match[str]) -> str:
        nonlocal in_class
        if match[1]:
            ranges = _category(match[2] or match[3], match[1] == "p")
            return ranges if in_class else f"[{ranges}]"
        if match[4]:
            return _POSIX_CLASSES.get(match[4], match[0]) if in_class else match[0]
        if match[0][0] != "\\":
            in_class = match[0] != "]" and not (in_class and match[0].endswith("]"))
        return r"\Z" if match[0] == r"\z" else match[0]

    return _SYNTAX.sub(replace, pattern)


def compile_pattern(check: Checker, pattern: str) -> re.Pattern[str]:
    r"""ONNX's patterns are RE2's, in which `\w`, `\d`, `\s` and `\b` know only ASCII."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return re.compile(_translate(pattern), re.ASCII)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        check.fail(f"it cannot use the pattern {pattern[:200]!r}: {error}")


@type_rule("StringConcat")
def string_concat_type(check: Checker, a: Value, b: Value) -> TensorType:
    return TensorType(check.dtype(a, b, among=_STRING), check.broadcast(a.shape, b.shape))


@type_rule("RegexFullMatch")
def regex_full_match_type(check: Checker, x: Value, *, pattern: str = "") -> TensorType:
    check.dtype(x, among=_STRING)
    compile_pattern(check, pattern)
    return TensorType(DType.BOOL, x.shape)


@type_rule("StringSplit")
def string_split_type(check: Checker, x: Value, *, delimiter: str = "", maxsplit: int = -1) -> list[TensorType]:
    return [TensorType(check.dtype(x, among=_STRING), [*x.shape, check.unknown()]), TensorType(DType.INT64, x.shape)]


@type_rule("StringNormalizer")
def string_normalizer_type(
    check: Checker,
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Strings = (),
) -> TensorType:
    """Case follows Unicode's rules, whatever the locale."""
    check.choice("case_change_action", case_change_action, "NONE", "LOWER", "UPPER")
    *rows, _ = check.rank(x, 1, 2)
    if rows:
        check.shape(x, 1, x.shape[1])
    return TensorType(check.dtype(x, among=_STRING), [*rows, check.unknown()] if stopwords else x.shape)


@type_rule("com.microsoft.Tokenizer")
def tokenizer_type(
    check: Checker,
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Strings = (),
    tokenexp: str = "",
) -> TensorType:
    if bool(separators) == bool(tokenexp):
        check.fail("exactly one of separators and tokenexp must be given")
    for pattern in (*separators, tokenexp):
        compile_pattern(check, pattern)
    return TensorType(check.dtype(x, among=_STRING), [*check.rank(x, 1, 2), check.unknown()])


@type_rule("TfIdfVectorizer")
def tf_idf_type(
    check: Checker,
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> TensorType:
    check.choice("mode", mode, "TF", "IDF", "TFIDF")
    check.dtype(x, among=_STRING if pool_strings else INDICES)
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0 or min(ngram_indexes, default=-1) < 0:
        check.fail("the lengths of its n-grams, its skip count or its ngram_indexes are out of range")
    ends = (*ngram_counts[1:], len(pool_strings or pool_int64s))
    spans = [(end - start, n) for n, (start, end) in enumerate(zip(ngram_counts, ends, strict=True), 1)]
    if ngram_counts[0] < 0 or any(span < 0 or span % n for span, n in spans):
        check.fail("ngram_counts does not divide the pool into whole n-grams")
    if sum(span // n for span, n in spans) != len(ngram_indexes) or len(weights) not in (0, len(ngram_indexes)):
        check.fail("ngram_indexes and weights must have one entry for each n-gram in the pool")
    return TensorType(DType.FLOAT, [*check.rank(x, 1, 2)[:-1], max(ngram_indexes) + 1])


@type_rule("com.microsoft.MurmurHash3")
def murmur_hash_type(check: Checker, x: Value, *, positive: int = 1, seed: int = 0) -> TensorType:
    check.dtype(x, among=_STRING | INDICES | {DType.UINT32, DType.UINT64, DType.FLOAT, DType.DOUBLE})
    return TensorType(DType.UINT32 if positive else DType.INT32, x.shape)
