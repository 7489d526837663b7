"""Tests for any provider. Needs pytest."""

import pytest

pytest.register_assert_rewrite("ferrule.testing.engines", "ferrule.testing.suite", "ferrule.testing.node_tests")

from ferrule.testing.engines import EngineSuite  # noqa: E402
from ferrule.testing.node_tests import node_tests, run_node_test  # noqa: E402
from ferrule.testing.suite import ProviderSuite  # noqa: E402

__all__ = ["EngineSuite", "ProviderSuite", "node_tests", "run_node_test"]
