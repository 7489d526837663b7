"""Random models with nested control flow and sizes from data, over vectors of whole numbers."""

import itertools

import numpy as np

from native import model

WEIGHTS = {
    "zero": np.array([0]),
    "one": np.array([1]),
    "rest": np.array([-1]),
    "limit": np.array([6]),
    "seven": np.float32(7),
    "two": np.float32(2),
    "yes": np.array(True),
    "table": np.arange(5, dtype=np.float32),
}


def random_program(seed):
    writer = _Writer(np.random.default_rng(seed))
    lines, vectors = writer.block(["x", "y", "table"], depth=0, length=7)
    results = [*vectors[-4:], writer.pick(vectors)]
    lines += [f"out{n} = Identity({name})" for n, name in enumerate(results)]
    return model(f"(float[n] x, float[m] y) => (out0, out1, out2, out3, out4) {{ {' '.join(lines)} }}", 21, **WEIGHTS)


class _Writer:
    def __init__(self, rng):
        self.rng = rng
        self._numbers = itertools.count()

    def pick(self, items):
        return items[max(self.rng.integers(len(items), size=2))]

    def block(self, vectors, depth, length):
        lines, vectors = [], list(vectors)
        steps = [self.arithmetic, self.filter, self.join, self.cut, self.top, self.pair, self.reshape, self.in_numpy]
        steps += [self.spread, self.branch, self.loop, self.loop, self.scan] if depth < 2 else []
        for _ in range(length):
            step = steps[self.rng.integers(len(steps))]
            number = next(self._numbers)
            a, b = self.pick(vectors), self.pick(vectors)
            lines.append(step(a, b, vectors, depth).replace("#", f"_{number}"))
            vectors.append(f"r_{number}")
        return lines, vectors

    def count(self, a):
        """`k#` is one integer from -6 to 6."""
        return f"s# = ReduceSum({a}) m# = Mod<fmod=1>(s#, seven) k# = Cast<to=7>(m#)"

    def test(self, a, name):
        kind = self.rng.integers(2)
        if kind == 0:
            return f"{name}s = ReduceSum<keepdims=0>({a}) {name} = Greater({name}s, two)"
        return f"{name}s = Shape({a}) {name}t = Greater({name}s, one) {name} = Squeeze({name}t, zero)"

    def arithmetic(self, a, b, *_):
        return f"s# = ReduceSum({b}) t# = Sub({a}, s#) r# = Mod<fmod=1>(t#, seven)"

    def filter(self, a, *_):
        if self.rng.integers(2):
            return f"c# = Less({a}, two) r# = Compress({a}, c#)"
        return f"i# = NonZero({a}) t# = Transpose(i#) r# = GatherND({a}, t#)"

    def join(self, a, b, *_):
        return f"t# = Neg({b}) c# = Concat<axis=0>({a}, t#) r# = Slice(c#, zero, limit)"

    def cut(self, a, b, *_):
        return f"{self.count(b)} r# = " + (f"Slice({a}, k#, limit)" if self.rng.integers(2) else f"Slice({a}, one, k#)")

    def top(self, a, b, *_):
        return f"{self.count(b)} n# = Shape({a}) p# = Abs(k#) q# = Min(p#, n#) r#, i# = TopK({a}, q#)"

    def pair(self, a, b, *_):
        """Mostly of equal lengths. Otherwise it broadcasts, or fails."""
        if self.rng.integers(5) == 0:
            return f"t# = Slice({b}, zero, one) r# = Add({a}, t#)"
        lengths = f"n# = Shape({a}) m# = Shape({b}) k# = Min(n#, m#)"
        return f"{lengths} u# = Slice({a}, zero, k#) v# = Slice({b}, zero, k#) r# = Sub(u#, v#)"

    def reshape(self, a, *_):
        shape = f"n# = Shape({a}) s# = Concat<axis=0>(n#, one)"
        return f"{shape} u# = Unsqueeze({a}, zero) t# = Reshape<allowzero=1>(u#, s#) r# = Reshape(t#, rest)"

    def in_numpy(self, a, *_):
        return f"i# = Cast<to=7>({a}) t# = Cast<to=8>(i#) r# = Cast<to=1>(t#)"

    def spread(self, a, b, *_):
        return f"{self.count(b)} p# = Abs(k#) t# = ReduceSum({a}) u# = Mod<fmod=1>(t#, seven) r# = Expand(u#, p#)"

    def body(self, vectors, depth):
        lines, inner = self.block(vectors, depth + 1, length=self.rng.integers(4))
        return " ".join(lines), inner[-1] if self.rng.integers(4) else self.pick(inner), self.pick(inner)

    def branch(self, a, b, vectors, depth):
        graphs = []
        for name in ("then", "else"):
            lines, result, _ = self.body(vectors, depth)
            graphs.append(f"{name}_branch = g () => (float[?] {name}#) {{ {lines} {name}# = Identity({result}) }}")
        return f"{self.test(a, 'c#')} r# = If(c#) <{', '.join(graphs)}>"

    def loop(self, a, b, vectors, depth):
        number = next(self._numbers)
        first, second, turn = f"first_{number}", f"second_{number}", f"turn_{number}"
        lines, u, v = self.body([*vectors, turn, first, second], depth)
        goes_on = self.test(u, "d#") if self.rng.integers(3) == 0 else "d# = Identity(c#)"
        parameters = f"int64 i#, bool c#, float[?] {first}, float[?] {second}"
        body = f"""g ({parameters}) => (bool d#, float[?] u#, float[?] v#, float item#) {{
            f# = Cast<to=1>(i#) {turn} = Unsqueeze(f#, zero) {lines} {goes_on}
            u# = Identity({u}) v# = Identity({v}) item# = ReduceSum<keepdims=0>({v}) }}"""
        limit = f"{self.count(b)} l# = Squeeze(k#, zero)" if self.rng.integers(2) else "l# = Constant<value_int=3>()"
        return f"{limit} a#, b#, items# = Loop(l#, yes, {a}, {b}) <body = {body}> r# = Concat<axis=0>(a#, b#, items#)"

    def scan(self, a, b, vectors, depth):
        number = next(self._numbers)
        state, element = f"state_{number}", f"element_{number}"
        lines, u, v = self.body([*vectors, element, state], depth)
        body = f"""g (float[?] {state}, float e#) => (float[?] u#, float item#) {{
            {element} = Unsqueeze(e#, zero) {lines} t# = ReduceSum({u}) w# = Sub({state}, t#)
            u# = Mod<fmod=1>(w#, seven) item# = ReduceSum<keepdims=0>({v}) }}"""
        turns = f"scan_input_directions=[{self.rng.integers(2)}], scan_output_directions=[{self.rng.integers(2)}]"
        scan = f"a#, items# = Scan<num_scan_inputs=1, {turns}, body = {body}>({a}, h#)"
        return f"h# = Slice({b}, zero, limit) {scan} r# = Concat<axis=0>(items#, a#)"
