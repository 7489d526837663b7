"""Regions and sizes from data give the same in native code, in the interpreter, and stage by stage in NumPy."""

import os

import numpy as np
import pytest

import ferrule
from core.random_programs import random_program
from ferrule.errors import Fail, InvalidArgument
from native import open_session

SEEDS = range(*map(int, os.environ.get("FERRULE_TEST_SEEDS", "0:16").split(":")))


def outcome(session, feed):
    try:
        return [(y.dtype, y.shape, y.tolist()) for y in session.run(None, feed)]
    except (Fail, InvalidArgument):
        return "fails"


@pytest.mark.parametrize("seed", SEEDS)
def test_three_ways_agree(seed, tmp_path):
    data, rng = random_program(seed), np.random.default_rng(seed)
    profiled = ferrule.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    native, interpreted = open_session(data), ferrule.InferenceSession(data, profiled)
    oracle = open_session(data, 0, native=False)
    for lengths in ((5, 5), (9, 3), (1, 4), (0, 2), (17, 0), (6, 6)):
        feed = {name: rng.integers(-3, 5, length).astype("f4") for name, length in zip("xy", lengths, strict=True)}
        expected = outcome(oracle, feed)
        assert outcome(native, feed) == expected
        assert outcome(interpreted, feed) == expected
