"""onnxruntime's own quantizer, which is Python and calibrates on Ferrule. Without it, that of ferrule-quantize."""

import sys

from ferrule.compat.quantization import populate

populate(sys.modules[__name__])
