"""Models with random weights, so that tests and benchmarks need no download."""

import json

import numpy as np

from native import model


def encoder_weights(layers, width, vocabulary, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"q": (width, width), "k": (width, width), "v": (width, width), "o": (width, width)}
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    weights = {"table": rng.normal(size=(vocabulary, width))}
    for n in range(layers):
        for name, shape in shapes.items():
            weights[f"{name}{n}_w"] = rng.normal(size=shape) / shape[0] ** 0.5
            weights[f"{name}{n}_b"] = rng.normal(0, 0.1, shape[1])
        for name in ("first", "second"):
            weights |= {f"{name}{n}_w": rng.normal(1, 0.1, width), f"{name}{n}_b": rng.normal(0, 0.1, width)}
    return {name: x.astype(np.float32) for name, x in weights.items()}


def head_weight(width, classes):
    return np.random.default_rng(1).normal(0, 0.1, (width, classes)).astype("f")


def encoder(layers=6, width=384, heads=12, vocabulary=30522, classes=0, dtype=np.float32):
    """A BERT encoder, by default of MiniLM's size. With `classes` it also takes labels, and gives its loss."""

    def linear(y, x, name):
        return f"{y}_raw = MatMul({x}, {name}_w) {y} = Add({y}_raw, {name}_b)"

    lines = [
        "x0 = Gather(table, input_ids) seen = CastLike(attention_mask, one) unseen = Sub(one, seen)",
        "penalty = Mul(unseen, far) mask = Unsqueeze(penalty, middle)",
    ]
    for n in range(layers):
        for name, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            y = f"{name}{n}"
            lines += [linear(y, f"x{n}", y), f"{y}_s = Reshape({y}, split) {y}_t = Transpose<perm={perm}>({y}_s)"]
        lines += [
            f"qk{n} = MatMul(q{n}_t, k{n}_t) sc{n} = Mul(qk{n}, scale) ms{n} = Add(sc{n}, mask) p{n} = Softmax(ms{n})",
            f"pv{n} = MatMul(p{n}, v{n}_t) pt{n} = Transpose<perm=[0, 2, 1, 3]>(pv{n}) a{n} = Reshape(pt{n}, join)",
            linear(f"o{n}", f"a{n}", f"o{n}"),
            f"r{n} = Add(o{n}, x{n}) h{n} = LayerNormalization(r{n}, first{n}_w, first{n}_b)",
            linear(f"u{n}", f"h{n}", f"up{n}"),
            f"g{n} = Gelu(u{n})",
            linear(f"d{n}", f"g{n}", f"down{n}"),
            f"s{n} = Add(d{n}, h{n}) x{n + 1} = LayerNormalization(s{n}, second{n}_w, second{n}_b)",
        ]
    weights = encoder_weights(layers, width, vocabulary)
    weights |= {"one": np.float32(1), "far": np.float32(-10000), "scale": np.float32((width // heads) ** -0.5)}
    weights = {name: x.astype(dtype) for name, x in weights.items()}
    weights |= {"middle": [1, 2], "split": [0, 0, heads, width // heads], "join": [0, 0, width]}
    inputs, output = (
        "int64[b, s] input_ids, int64[b, s] attention_mask",
        f"{'float16' if dtype == np.float16 else 'float'}[b, s, {width}] x{layers}",
    )
    if classes:
        weights |= {"head": head_weight(width, classes), "along": [1]}
        inputs, output = inputs + ", int64[b] labels", "float loss"
        lines += [
            f"pooled = ReduceMean<keepdims=0>(x{layers}, along) logits = MatMul(pooled, head)",
            "loss = SoftmaxCrossEntropyLoss(logits, labels)",
        ]
    return model(f"({inputs}) => ({output}) {{ {' '.join(lines)} }}", 21, **weights)


def tokens(batch, length, vocabulary=30522, seed=0):
    """Every other sample ends in padding."""
    mask = np.ones((batch, length), np.int64)
    mask[1::2, length - length // 3 :] = 0
    return {"input_ids": np.random.default_rng(seed).integers(0, vocabulary, (batch, length)), "attention_mask": mask}


def convolutional(rng):
    shapes = {"stem": (10, 3, 3, 3), "bias": (10,), "each": (10, 1, 3, 3), "mix": (10, 10, 1, 1), "head": (7, 10)}
    text = """(float[n, 3, h, w] x) => (float[n, 7] y) {
        a = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(x, stem, bias) b = Relu(a)
        c = MaxPool<kernel_shape=[2, 2]>(b) d = Conv<pads=[1, 1, 1, 1], group=10>(c, each) e = Conv(d, mix, bias)
        f = Add(e, c) g = GlobalAveragePool(f) flat = Flatten(g) y = Gemm<transB=1>(flat, head) }"""
    return model(text, 21, **{name: rng.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()})


def llama(layers=2, width=64, heads=4, shared=2, vocabulary=97, *, weights="float32", loss=False):
    """With grouped attention and a cache, as onnxruntime-genai's builder writes it. With `loss`, as it is trained.

    `weights` is "float32", "float16" or "int4".
    """
    rng = np.random.default_rng(0)
    dtype = np.float16 if weights == "float16" else np.float32
    kind = "float16" if weights == "float16" else "float"
    size = width // heads
    angles = np.outer(np.arange(2048), 1e4 ** -np.linspace(0, 1, size // 2, endpoint=False))
    floats = {"table": rng.standard_normal((vocabulary, width), "f"), "cos": np.cos(angles), "sin": np.sin(angles)}
    others = {"one": [1], "second": 1, "zero": 0, "flat": [-1, vocabulary], "all": [-1]}

    def linear(y, x, depth, columns):
        if weights != "int4":
            floats[f"{y}_w"] = rng.standard_normal((depth, columns), "f") / depth**0.5
            return f"{y} = MatMul({x}, {y}_w)"
        others[f"{y}_w"] = rng.integers(0, 256, (columns, depth // 32, 16), np.uint8)
        floats[f"{y}_s"] = rng.normal(size=columns * depth // 32) / depth**0.5 / 5
        return f"{y} = com.microsoft.MatMulNBits<K={depth}, N={columns}, block_size=32>({x}, {y}_w, {y}_s)"

    def norm(y, x):
        floats[f"{y}_w"] = rng.normal(1, 0.1, width)
        return f"{y} = RMSNormalization({x}, {y}_w)"

    inputs = ["int64[b, s] input_ids", "int64[b, s] labels" if loss else "int64[b, t] attention_mask"]
    outputs = ["float loss" if loss else f"{kind}[b, s, {vocabulary}] logits"]
    lines = ["x0 = Gather(table, input_ids)"]
    if loss:
        lines.append("shape = Shape(input_ids) length = Gather(shape, second) row = Range(zero, length, second)")
        lines.append("places = Expand(row, shape)")
    else:
        lines.append("count = ReduceSum<keepdims=0>(attention_mask, one) end = Sub(count, one) last = Cast<to=6>(end)")
        lines.append("shape = Shape(attention_mask) length = Gather(shape, second) total = Cast<to=6>(length)")
    for n in range(layers):
        lines += [norm(f"n{n}", f"x{n}"), linear(f"q{n}", f"n{n}", width, width)]
        lines += [linear(f"{name}{n}", f"n{n}", width, shared * size) for name in "kv"]
        if loss:
            lines += [
                f"r{name}{n} = RotaryEmbedding<num_heads={count}>({name}{n}, cos, sin, places)"
                for name, count in (("q", heads), ("k", shared))
            ]
            lines.append(
                f"a{n} = Attention<q_num_heads={heads}, kv_num_heads={shared}, is_causal=1>(rq{n}, rk{n}, v{n})"
            )
        else:
            inputs += [f"{kind}[b, {shared}, p, {size}] past_{name}{n}" for name in "kv"]
            outputs += [f"{kind}[b, {shared}, u, {size}] present_{name}{n}" for name in "kv"]
            lines.append(
                f"a{n}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention<num_heads={heads}, "
                f"kv_num_heads={shared}, do_rotary=1>(q{n}, k{n}, v{n}, past_k{n}, past_v{n}, last, total, cos, sin)"
            )
        lines += [linear(f"o{n}", f"a{n}", width, width), f"h{n} = Add(o{n}, x{n})", norm(f"m{n}", f"h{n}")]
        lines += [linear(f"{name}{n}", f"m{n}", width, 3 * width) for name in ("gate", "up")]
        lines += [f"s{n} = Sigmoid(gate{n}) g{n} = Mul(gate{n}, s{n}) f{n} = Mul(g{n}, up{n})"]
        lines += [linear(f"d{n}", f"f{n}", 3 * width, width), f"x{n + 1} = Add(d{n}, h{n})"]
    lines += [norm("final", f"x{layers}"), linear("logits", "final", width, vocabulary)]
    if loss:
        lines.append(
            "rows = Reshape(logits, flat) right = Reshape(labels, all) loss = SoftmaxCrossEntropyLoss(rows, right)"
        )
    text = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}"
    return model(text, 23, **{name: x.astype(dtype) for name, x in floats.items()}, **others)


def language_folder(folder, **settings):
    """For a generator, whose prompts are then lists of tokens."""
    (folder / "model.onnx").write_bytes(llama(**settings))
    words = {
        "type": "WordLevel",
        "vocab": {f"w{n}": n for n in range(settings.get("vocabulary", 97))},
        "unk_token": "w0",
    }
    (folder / "tokenizer.json").write_text(json.dumps({"model": words}))
    return folder


def residual_network(blocks=(3, 4, 6, 3)):
    """ResNet-50, with its batch norms folded."""
    weights = {}
    lines = []

    def conv(y, x, inputs, outputs, side, stride=1):
        weights[f"{y}_w"] = np.full((outputs, inputs, side, side), 1 / (inputs * side * side), np.float32)
        weights[f"{y}_b"] = np.linspace(-1, 1, outputs, dtype=np.float32)
        lines.append(f"{y} = Conv<pads={[side // 2] * 4}, strides={[stride] * 2}>({x}, {y}_w, {y}_b) {y}_r = Relu({y})")

    conv("stem", "image", 3, 64, 7, 2)
    lines.append("x = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(stem_r)")
    x, channels = "x", 64
    for stage, count in enumerate(blocks):
        for block in range(count):
            y, inner, stride = f"b{stage}{block}", 64 << stage, 2 if stage and not block else 1
            conv(f"{y}a", x, channels, inner, 1)
            conv(f"{y}b", f"{y}a_r", inner, inner, 3, stride)
            conv(f"{y}c", f"{y}b_r", inner, 4 * inner, 1)
            if not block:
                conv(f"{y}s", x, channels, 4 * inner, 1, stride)
            lines.append(f"{y} = Add({y}c, {x if block else f'{y}s'}) {y}_r = Relu({y})")
            x, channels = f"{y}_r", 4 * inner
    lines.append(f"p = GlobalAveragePool({x}) f = Flatten(p) y = MatMul(f, head)")
    return model(
        f"(float[n, 3, 224, 224] image) => (y) {{ {' '.join(lines)} }}",
        21,
        head=np.ones((channels, 1000), "f"),
        **weights,
    )
