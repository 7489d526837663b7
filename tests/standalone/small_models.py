"""The models that these tests compile, and their feeds."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

VOCABULARY = 8000
WIDTH = 48


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def encoder(seed=0):
    """With BERT's inputs. The length of `kept` depends on data."""
    rng = np.random.default_rng(seed)

    def weight(*shape):
        return rng.normal(0, 0.3, shape).astype(np.float32)

    model = parse(
        f"""encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask,
                     int64[batch, length] token_type_ids) => (float[batch, length, {WIDTH}] states, int64[2, k] kept) {{
            [words] w = Gather(word_table, input_ids)
            [types] t = Gather(type_table, token_type_ids)
            [embed] x = Add(w, t)
            q = MatMul(x, wq)
            key = Transpose<perm = [0, 2, 1]>(x)
            raw = MatMul(q, key)
            flags = Cast<to = 1>(attention_mask)
            penalty = Log(flags)
            rows = Unsqueeze(penalty, one)
            [mask] scores = Add(raw, rows)
            p = Softmax(scores)
            mixed = MatMul(p, x)
            states = LayerNormalization(mixed, scale)
            kept = NonZero(attention_mask)
        }}""",
        word_table=weight(VOCABULARY, WIDTH),
        type_table=weight(2, WIDTH),
        wq=weight(WIDTH, WIDTH),
        scale=weight(WIDTH),
        one=[1],
    )
    model.metadata_props.add(key="licence", value="MIT ✓")
    return model


def tokens(batch=2, length=5):
    ids = np.random.default_rng(length).integers(0, VOCABULARY, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids % 2}


def mixed():
    """A convolution, an int8 product, a loop and calls of the C library: what differs most between targets."""
    rng = np.random.default_rng(1)
    return parse(
        """mixed (float[n, 8, 12, 12] image, int64 turns) => (float[n, 40] y, double[n, 40] z) {
            c = Conv<pads = [1, 1, 1, 1]>(image, filters)
            r = Relu(c)
            flat = Flatten(r)
            codes, step, zero = DynamicQuantizeLinear(flat)
            sums = MatMulInteger(codes, matrix, zero)
            wide = Cast<to = 1>(sums)
            scaled = Mul(wide, step)
            first = Mul(scaled, small)
            y = Loop(turns, , first) <body = turn (int64 i, bool go, float[n, 40] h) => (bool on, float[n, 40] next) {
                on = Identity(go)
                m = MatMul(h, square)
                next = Tanh(m)
            }>
            d = Cast<to = 11>(y)
            s = Sin(d)
            k = Cos(d)
            z = Pow(k, s)
        }""",
        filters=rng.normal(0, 0.2, (16, 8, 3, 3)).astype(np.float32),
        matrix=rng.integers(-127, 128, (16 * 144, 40), np.int8),
        square=rng.normal(0, 0.15, (40, 40)).astype(np.float32),
        small=np.float32(1e-4),
    )


def arithmetic():
    """Each operator and cast for which LLVM may call a function that a target's library must import."""
    unary = ("Ceil", "Cos", "Cosh", "Exp", "Floor", "Log", "Round", "Sin", "Sqrt", "Tan", "Tanh")
    lines = []
    for x in "fdh":
        lines += [f"{op}({x})" for op in unary] + [f"Pow({x}, {x})", f"Mod<fmod = 1>({x}, {x})", f"Max({x}, {x})"]
    lines += [f"{op}({x}, {x})" for op in ("Div", "Mod") for x in "iu"]
    lines += [f"Cast<to = {code}>({x})" for x in "fdiu" for code in (1, 7, 11, 13)]
    lines += ["Cast<to = 10>(f)", "Cast<to = 16>(f)"]
    outputs = ", ".join(f"y{n}" for n in range(len(lines)))
    body = " ".join(f"y{n} = {line}" for n, line in enumerate(lines))
    return parse(f"g (float[n] f, double[n] d, float16[n] h, int64[n] i, uint64[n] u) => ({outputs}) {{ {body} }}")


def images(count=3, turns=4):
    image = np.random.default_rng(count).normal(0, 1, (count, 8, 12, 12)).astype(np.float32)
    return {"image": image, "turns": np.array(turns)}
