"""The OpenVINO provider, on the CPU."""

import os

import pytest

from ferrule.testing import EngineSuite


class TestOpenVino(EngineSuite):
    provider = "openvino"

    def node_test_names(self):
        return super().node_test_names()[:: int(os.environ.get("FERRULE_TEST_NODES", "1"))]
