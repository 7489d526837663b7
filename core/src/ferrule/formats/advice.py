"""What to export in place of the contributed operators that Ferrule lacks."""

import re

_ADVICE = {
    r"BeamSearch|GreedySearch|Sampling|NGramRepeatBlock": (
        "export the encoder and the decoder on their own, and run them with `ferrule generate`"
    ),
    r"Paged|Varlen": "build the model without use_paged_attention",
    r"Packed.*Attention|(Remove|Restore)Padding": "export it without converting it to packing mode",
    r"DecoderMasked|DecoderAttention": "export it without use_decoder_masked_attention",
    r"EPContext|Snpe": "use the model from before another runtime compiled it",
    r"QOrdered|WithOrder|BFP|FpQ4|Fp[48]|Float8": "quantize the float model with `ferrule quantize`",
    r"^Nhwc|Dropout|BiasSoftmax|^MatMulNBits.": "use the model from before onnxruntime optimized it for one provider",
}
_OTHERWISE = "export it with PyTorch's or Optimum's exporter, which write standard operators"


def advice(domain: str, op_type: str) -> str:
    if domain != "com.microsoft":
        return ""
    return next((text for pattern, text in _ADVICE.items() if re.search(pattern, op_type)), _OTHERWISE)
