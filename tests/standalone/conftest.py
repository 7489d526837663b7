"""Compiled folders that several test files share."""

import sys
from pathlib import Path

import pytest

pytest.importorskip("ferrule_standalone")
sys.path.insert(0, str(Path(__file__).parent))

import onnx
import small_models

from ferrule_standalone import compile_model


@pytest.fixture(scope="session")
def encoder_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "encoder.onnx"
    onnx.save(small_models.encoder(), path)
    return path


@pytest.fixture(scope="session")
def encoder(encoder_file, tmp_path_factory):
    return compile_model(encoder_file, tmp_path_factory.mktemp("encoder") / "modèle compilé", ort_api=True)


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    return compile_model(small_models.mixed(), tmp_path_factory.mktemp("mixed"), name="mixed")
