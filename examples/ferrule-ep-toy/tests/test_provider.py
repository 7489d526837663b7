from ferrule.testing import ProviderSuite


class TestToy(ProviderSuite):
    """The provider contract, and ONNX's own tests of each operator in the manifest."""

    provider = "toy"
