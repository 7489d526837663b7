"""What the tests of both back ends share."""

import numpy as np
from onnx import helper
from small_models import parse

import engines
import ferrule

WRONG_FEEDS = {
    "missing": "the feed lacks 'attention_mask', 'token_type_ids'",
    "unknown": "the model has no input named 'input_idz'",
    "type": "input 'input_ids' is float32, but the model expects tensor(int64)",
    "rank": "input 'input_ids' has the shape [3], but the model expects [batch, length]",
    "index": "4294967302 at [0, 1]",
    "unequal": "node 'embed'",
    "array": "input 'input_ids' must be a Tensor",
    "disposed": "input 'attention_mask': the tensor has been disposed",
    "list": "run takes an object with a Tensor for each input",
    "output": "the model has no output named 'statez'",
    "terminate": "the run was stopped",
    "nested": "must be a flat array",
    "count": "shape [3] cannot hold 2 elements",
    "released": "the session has been released",
}


def assert_messages(found, expected):
    assert {name: found[name] for name, part in expected.items() if part not in found[name]} == {}


def cases(root, name, model, *feeds):
    session = ferrule.InferenceSession(model.SerializeToString())
    return [engines.save_case(root, f"{name}{n}", session, feed) for n, feed in enumerate(feeds)]


def four_bits(accuracy_level):
    rng = np.random.default_rng(0)
    model = parse(
        f"""g (float[n, 64] x) => (float[n, 20] y) {{
            y = com.microsoft.MatMulNBits<K = 64, N = 20, bits = 4, block_size = 32,
                                          accuracy_level = {accuracy_level}>(x, codes, scales)
        }}""",
        codes=rng.integers(0, 256, (20, 2, 16), np.uint8),
        scales=rng.normal(0, 1, 40).astype(np.float32),
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model
