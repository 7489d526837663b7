"""The provider test kit. Each node test builds a program, so by default only a sample of them runs.

FERRULE_TEST_NODES=N runs every Nth.
"""

import os

import pytest

from ferrule.providers.discovery import find_provider
from ferrule.testing import ProviderSuite


class Sampled(ProviderSuite):
    options = {"use_tf32": False}  # noqa: RUF012

    def node_test_names(self):
        if find_provider(self.provider) is None:
            return []
        return super().node_test_names()[:: int(os.environ.get("FERRULE_TEST_NODES", "29"))]


@pytest.mark.usefixtures("opencl")
class TestOpenCl(Sampled):
    provider = "opencl"


@pytest.mark.usefixtures("cuda")
class TestCuda(Sampled):
    provider = "cuda"


@pytest.mark.usefixtures("webgpu")
class TestWebGpu(Sampled):
    provider = "webgpu"
