"""Not onnxruntime: Ferrule under its name. This folder is on the path only after `ferrule.replace_onnxruntime()`."""

import sys

from ferrule.compat import populate

populate(sys.modules[__name__])
