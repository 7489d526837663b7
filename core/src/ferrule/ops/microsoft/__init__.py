"""The `com.microsoft` operators that published models use, each in terms of standard ones."""

from ferrule.ops.microsoft import attention, early, experts, fused, grouped_attention, quant, states  # noqa: F401

# onnxruntime defines these without a domain of its own.
IN_STANDARD_DOMAIN = frozenset({"SimplifiedLayerNormalization"})
