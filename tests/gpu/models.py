"""Models with random weights, so that tests and benchmarks need no download."""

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


def encoder(layers=6, width=384, heads=12, vocabulary=30522, classes=0):
    """A BERT encoder, by default of MiniLM's size. With `classes` it also takes labels, and gives its loss."""

    def linear(y, x, name):
        return f"{y}_raw = MatMul({x}, {name}_w) {y} = Add({y}_raw, {name}_b)"

    lines = [
        "x0 = Gather(table, input_ids) seen = Cast<to=1>(attention_mask) unseen = Sub(one, seen)",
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
    weights |= {"middle": [1, 2], "split": [0, 0, heads, width // heads], "join": [0, 0, width]}
    inputs, output = "int64[b, s] input_ids, int64[b, s] attention_mask", f"float[b, s, {width}] x{layers}"
    if classes:
        weights |= {"head": np.random.default_rng(1).normal(0, 0.1, (width, classes)).astype("f"), "along": [1]}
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
