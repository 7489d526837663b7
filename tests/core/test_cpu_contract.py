from ferrule.testing import ProviderSuite


class TestCpu(ProviderSuite):
    provider = "cpu"
    test_node = None  # The conformance run covers these.
