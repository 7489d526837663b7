"""Each gradient rule against central differences of the forward graph, in float64."""

import numpy as np
import onnx
import pytest

from ferrule import errors
from ferrule.formats import read_model
from ferrule.graph import Value
from ferrule.graph.specialize import specialize
from ferrule.plan.compiler import Compiler
from ferrule.providers.selection import open_providers
from ferrule_ep_training.gradients import Split, differentiate, equivalent, gradient

SIZES = {"n": 3, "m": 5, "h": 7, "w": 6}
UNARY = """Abs Neg Exp Expm1 Sin Cos Tan Atan Asinh Sinh Cosh Tanh Erf Sigmoid Softplus Softsign Relu LeakyRelu Elu Selu
    Celu HardSigmoid HardSwish Mish Gelu Gelu<approximate="tanh"> Swish<alpha=1.5> Softmax Softmax<axis=0> LogSoftmax
    Transpose Flatten LpNormalization ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2
    ReduceLogSumExp LogCumSumExp<axis=1> Trilu Cast<to=11>"""


def ints(name, *values):
    return f"{name} = Constant<value_ints={list(values)}>()"


# (shapes of a, b, c ..., body). The result is y.
CASES = [
    *(("n,m", f"y = {op}(a)") for op in UNARY.split()),
    *(("n,m", f"p = Sigmoid(a) y = {op}(p)") for op in ["Sqrt", "Reciprocal", "Log", "Log1p", "Asin", "Acos", "Atanh"]),
    *(("n,m", f"p = {op}(a) y = Mul(p, a)") for op in ["Floor", "Ceil", "Round", "Sign", "Hardmax"]),
    *(("n,1,m 4,1", f"y = {op}(a, b)") for op in ["Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "Mean"]),
    ("n,m m", "p = Sigmoid(b) y = Mod<fmod=1>(a, p)"),
    ("n,m", "p = Cosh(a) q = Exp(p) y = Acosh(q)"),
    ("n,m m", "p = Exp(a) y = Pow(p, b)"),
    ("n,m", "two = Constant<value=double{2}>() y = Pow(a, two)"),
    ("n,m m", "y = PRelu(a, b)"),
    ("n,m 1 1", "low = Tanh(b) high = Cosh(c) y = Clip(a, low, high)"),
    ("n,m m", "less = Less(a, b) y = Where(less, a, b)"),
    ("n,m", f"{ints('i', 1)} p = Unsqueeze(a, i) q = Squeeze(p, i) {ints('s', -1)} y = Reshape(q, s)"),
    ("n,m,2", "y = Transpose<perm=[2,0,1]>(a)"),
    ("n,1", f"{ints('s', 2, 1, 4)} y = Expand(a, s)"),
    ("n,m", f"{ints('s', 2, 3)} y = Tile(a, s)"),
    ("n,m n,2", "y = Concat<axis=-1>(a, b, a)"),
    ("n,6", "p, q = Split<axis=1,num_outputs=2>(a) y = Mul(p, q)"),
    *(("h,m", f"{ints('s', *s)} {ints('e', *e)} {ints('x', 0, 1)} {ints('t', *t)} y = Slice(a, s, e, x, t)")
      for s, e, t in [((1, 0), (6, -1), (1, 1)), ((1, 0), (99, 5), (3, 2)), ((-1, 3), (-99, 0), (-2, -1))]),
    ("n,m 1", f"{ints('p', 1, -1, 2, 1)} y = Pad(a, p, b)"),
    *(("n,m", f'{ints("p", 1, 2, 2, 0)} y = Pad<mode="{mode}">(a, p)') for mode in ("edge", "reflect", "wrap")),
    *(("n,m", f"i = Constant<value=int32[2,2]{{0,2,-1,0}}>() y = Gather<axis={axis}>(a, i)") for axis in (0, 1)),
    ("n,m", "i = Constant<value=int64[2,3]{0,2,-1,1,1,1}>() y = GatherElements<axis=1>(a, i)"),
    ("n,m,2", "i = Constant<value=int64[3,2]{0,2,-1,1,0,2}>() y = GatherND(a, i)"),
    ("3,m,2", "i = Constant<value=int64[3,2,1]{0,2,-1,1,2,2}>() y = GatherND<batch_dims=1>(a, i)"),
    ("n,m 2,m", "i = Constant<value=int64[2,1]{2,0}>() y = ScatterND(a, i, b)"),
    *(("n,m 2,2", f'i = Constant<value=int64[2,2]{{1,1,0,3}}>() y = ScatterElements<axis=1,reduction="{how}">(a, i, b)')
      for how in ("add", "mul", "max", "min")),
    ("n,m", f"{ints('k', 2)} y, i = TopK(a, k)"),
    ("n,m,2", f"{ints('x', 0, 2)} y = ReduceMean<keepdims=0>(a, x)"),
    ("n,m", f"{ints('x', 1)} p = Relu(a) q = Floor(p) s = Sign(q) r = Sub(a, s) y = ReduceProd<keepdims=0>(r, x)"),
    *(("n,m", f"x = Constant<value_int=1>() y = {op}<exclusive={e},reverse={r}>(a, x)")
      for op in ("CumSum", "CumProd") for e, r in ((0, 0), (1, 1))),
    *((pair, "y = MatMul(a, b)") for pair in ("n,m m,4", "2,n,m m,4", "m 2,m,4", "2,n,m m", "m m", "2,1,n,m 4,m,2")),
    ("n,m 4,m 4", "y = Gemm<transB=1,alpha=0.5,beta=2.0>(a, b, c)"),
    ("n,m,2 m,2,4", 'y = Einsum<equation="ijk,jkl->li">(a, b)'),
    ("2,n,m m m", "y = LayerNormalization(a, b, c)"),
    ("2,n,m n,m", "y = LayerNormalization<axis=1>(a, b)"),
    ("2,n,m m", "y = RMSNormalization(a, b)"),
    ("n,4,m 4 4", "y = GroupNormalization<num_groups=2>(a, b, c)"),
    ("n,4,m 4 4", "y = InstanceNormalization(a, b, c)"),
    ("n,4,m 4 4 4 4", "v = Exp(e) y, p, q = BatchNormalization<training_mode=1>(a, b, c, d, v)"),
    *(("3,m", f'{ints("t", 4, 2, 0)} y = SoftmaxCrossEntropyLoss<ignore_index=2,reduction="{r}">(a, t)')
      for r in ("none", "sum", "mean")),
    ("3,m m", "t = Constant<value=int64[3]{4,2,0}>() v = Exp(b) y = SoftmaxCrossEntropyLoss(a, t, v)"),
    ("2,4,m,3 2,2,m,3 2,2,m,2 m,m", "y = Attention<is_causal=1>(a, b, c, d)"),
    ("2,2,m,4 2,m,2 2,m,2", "y = RotaryEmbedding(a, b, c)"),
    ("n,4,h,w 6,2,3,2 6", "y = Conv<group=2,strides=[2,1],pads=[1,0,2,1]>(a, b, c)"),
    ("n,2,h,7 3,2,2,3", "y = Conv<strides=[2,3],pads=[1,0,0,0]>(a, b)"),
    ("n,2,h,w 3,2,2,2", "y = Conv<strides=[2,1]>(a, b)"),
    ("n,m,3 n,m,3", "t = Transpose<perm=[0,2,1]>(b) y = MatMul(a, t)"),
    ("n,3 m,3,4", "t = Transpose<perm=[0,2,1]>(b) u = Transpose(a) y = MatMul(t, u)"),
    *(
        ("3,4", f"i = Constant<value=int64{labels}>() p = LogSoftmax(a) y = GatherElements<axis={axis}>(p, i)")
        for labels, axis in (("[3,2]{1,1,0,-1,2,3}", 1), ("[2,1]{1,3}", 1), ("[3,1]{2,0,0}", 0))
    ),
    ("n,2,h 3,2,2", 'y = Conv<dilations=[2],strides=[3],auto_pad="SAME_LOWER">(a, b)'),
    ("n,4,m,3 4,3,3,2 6", "y = ConvTranspose<group=2,strides=[2,3],pads=[1,0,0,1],output_padding=[1,2]>(a, b, c)"),
    ("n,2,h,w", "y = MaxPool<kernel_shape=[3,2],strides=[2,2],pads=[1,0,1,0],ceil_mode=1>(a)"),
    ("n,2,h,w", "y = AveragePool<kernel_shape=[3,2],strides=[2,3],pads=[1,0,1,1]>(a)"),
    ("n,2,h", "y = AveragePool<kernel_shape=[3],strides=[2],pads=[1,0],ceil_mode=1,count_include_pad=1>(a)"),
    ("n,2,h,w", "y = GlobalAveragePool(a)"),
    ("3,2,m 1,4,m 1,4,4 1,8", 'y = RNN<hidden_size=4,direction="reverse",activations=["Softsign"]>(a, b, c, d)'),
    *(("n,2,m 2,6,m 2,6,2 2,12 2,2,2",
       f'p, y = GRU<direction="bidirectional",linear_before_reset={n}>(a, b, c, d, , e)')
      for n in (0, 1)),
    ("n,2,m 1,8,m 1,8,2 1,2,2 1,6",
     "k = Constant<value=int32[2]{3,1}>() p, q, r = LSTM<clip=2.0>(a, b, c, , k, , d, e) y = Add(p, r)"),
    ("1,2,3,4", f'{ints("s", 1, 2, 5, 7)} y = Resize<mode="linear">(a, , , s)'),
]  # fmt: skip


def typed(compiler, shapes, body, dtype="double"):
    inputs = ", ".join(f"{dtype}[{shape}] {name}" for name, shape in zip("abcde", shapes.split(), strict=False))
    text = f'<ir_version: 10, opset_import: ["" : 29]> g ({inputs}) => ({dtype} y) {{ {body} }}'
    model = read_model(onnx.parser.parse_model(text).SerializeToString())
    return model.graph


def sample(rng, shapes):
    return [rng.normal(size=[int(SIZES.get(d, d)) for d in shape.split(",")]) for shape in shapes.split()]


def backward(compiler, source, inputs, dy):
    graph = specialize(source, compiler.evaluator, inputs).graph
    cotangent = Value("dy", graph.outputs[0].type)
    found = differentiate(graph, {graph.outputs[0]: cotangent}, graph.inputs)
    graph.inputs.append(cotangent)
    graph.set_outputs(value for value in found if value is not None)
    results = iter(compiler.program(graph).run([*inputs, dy]))
    return [np.zeros_like(x) if value is None else next(results) for x, value in zip(inputs, found, strict=True)]


@pytest.fixture
def numpy_compiler():
    return Compiler(open_providers([("cpu", {"native": False})]))


@pytest.mark.parametrize(("shapes", "body"), CASES)
def test_gradient_matches_finite_differences(shapes, body, rng, numpy_compiler):
    source, inputs = typed(numpy_compiler, shapes, body), sample(rng, shapes)
    forward = numpy_compiler.program(source)
    dy = rng.normal(size=forward.run(inputs)[0].shape)
    gradients = backward(numpy_compiler, source, inputs, dy)
    for position, (x, found) in enumerate(zip(inputs, gradients, strict=True)):
        assert found.shape == x.shape
        for _ in range(3):
            step = rng.normal(size=x.shape) * 1e-6
            up, down = (forward.run([*inputs[:position], x + s, *inputs[position + 1 :]])[0] for s in (step, -step))
            assert np.sum(found * step) == pytest.approx(np.sum((up - down) * dy) / 2, rel=1e-5, abs=1e-12)

    if "double" not in body and "to=11" not in body:
        native = Compiler(open_providers([]))
        narrow = [x.astype(np.float32) for x in (*inputs, dy)]
        found = backward(native, typed(native, shapes, body, "float"), narrow[:-1], narrow[-1])
        for ours, exact in zip(found, gradients, strict=True):
            assert np.linalg.norm(ours - exact) <= 1e-4 * np.linalg.norm(exact) + 1e-6


def test_every_rule_has_a_case():
    bodies = " ".join(body for _, body in CASES)
    ops = {op.removeprefix("ferrule.").removesuffix("Scan") for op in (*gradient, *equivalent)}
    untested = {op for op in ops if f" {op}(" not in bodies and f" {op}<" not in bodies}
    untested.discard("Detach")  # The PyTorch bridge adds it when it is imported, and tests it.
    untested.discard("LinearCrossEntropy")  # test_sharding.py holds it against the plain layer and loss.
    assert untested == {"Dropout", "BitCast", "RandomUniformLike", "RandomNormalLike"}


def test_split_graphs_share_the_dropout_mask(rng, numpy_compiler):
    body = "r = Constant<value=double{0.25}>() t = Constant<value=bool{1}>() p = Dropout(a, r, t) y = Mul(p, b)"
    graph = specialize(typed(numpy_compiler, "n,m m 1", body), numpy_compiler.evaluator).graph
    split = Split(graph, range(3), [0])
    reverse, positions = split.backward([0])
    inputs = [rng.normal(size=shape) for shape in ((40, 5), (5,), (1,))]
    y, *saved = numpy_compiler.program(split.forward).run(inputs)
    da, db = numpy_compiler.program(reverse).run([*inputs, *saved, np.ones_like(y)])
    assert positions == [0, 1, None]
    assert 0 < (y == 0).sum() < y.size
    np.testing.assert_allclose(da, y / inputs[0])
    np.testing.assert_allclose(db, y.sum(0) / inputs[1])


def test_all_operators_without_a_gradient_are_named(rng, numpy_compiler):
    source = typed(numpy_compiler, "2,4,4,1", f"[fourier] p = DFT(a) {ints('s', 4, 4, 4)} q = Reshape(p, s) y = Det(q)")
    with pytest.raises(errors.NotImplemented, match=r"(?s)no gradient.*Det.*DFT: 'fourier'"):
        backward(numpy_compiler, source, sample(rng, "2,4,4,1"), np.ones(4))
