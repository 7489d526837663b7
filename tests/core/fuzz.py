"""Mutates models and feeds: python tests/core/fuzz.py SECONDS [FIRST_SEED]

Every outcome must be a result or an error that blames the input. It runs under a memory cap, and a case that
hangs ends the process. The seed of each case is its number.
"""

import contextlib
import faulthandler
import itertools
import resource
import signal
import sys
import time
import traceback
import warnings

import numpy as np
import onnx

import ferrule
from ferrule import errors
from ferrule.testing.node_tests import _plain, node_tests

NUMBERS = (0, 1, -1, 2, 3, -2, 7, 64, -100, 2**31, 2**40, 2**63 - 1, -(2**63))
# A mutated Loop may rightly never end, and a mutated size may rightly take long.
SECONDS_PER_CASE = 10


class TookLong(BaseException):
    pass


def pick(rng, items):
    return items[rng.integers(len(items))]


def mutate_node(rng, model, cases):
    node = pick(rng, model.graph.node)
    names = ["", *(value.name for value in model.graph.input), *(name for n in model.graph.node for name in n.output)]
    match rng.integers(7):
        case 0:
            node.op_type = pick(rng, cases).model.graph.node[0].op_type
        case 1 if node.input:
            node.input[rng.integers(len(node.input))] = pick(rng, names)
        case 2:
            node.input.append(pick(rng, names)) if rng.random() < 0.5 else node.output.append("extra")
        case 3 if node.attribute:
            del node.attribute[rng.integers(len(node.attribute))]
        case 4:
            model.opset_import[0].version = rng.integers(1, 30)
        case _ if node.attribute:
            attribute = pick(rng, node.attribute)
            if attribute.ints:
                attribute.ints[rng.integers(len(attribute.ints))] = pick(rng, NUMBERS)
                attribute.ints.extend([1] * (rng.random() < 0.2))
            elif attribute.type == attribute.INT:
                attribute.i = pick(rng, NUMBERS)
            elif attribute.type == attribute.FLOAT:
                attribute.f = pick(rng, (0, -1, np.nan, np.inf))
            else:
                attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, pick(rng, (1, "x", [0.5], [1, 2]))))


def mutate_array(rng, x):
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "biuf":
        return pick(rng, (None, [], 3, [x], {"a": 1}))
    match rng.integers(4):
        case 0:
            return np.resize(x, [pick(rng, (0, 1, size, size + 1)) for size in x.shape])
        case 1:
            return np.resize(x, rng.integers(0, 4, rng.integers(5)))
        case 2:
            return x.astype(pick(rng, ("f2", "f4", "f8", "i4", "i8", "u1", "?")))
    x = x.copy()
    if x.size:
        x.flat[rng.integers(x.size)] = np.array(pick(rng, (*NUMBERS, np.nan, np.inf))).astype(x.dtype)
    return x


def make_case(seed, cases):
    rng = np.random.default_rng(seed)
    case, model = pick(rng, cases), onnx.ModelProto()
    model.CopyFrom(case.model)
    feed = {info.name: _plain(x) for info, x in zip(model.graph.input, case.data_sets[0][0], strict=False)}
    kind = rng.integers(4)
    if kind == 1:
        mutate_node(rng, model, cases)
    elif kind > 1 and feed:
        name = pick(rng, list(feed))
        feed[name] = mutate_array(rng, feed[name])
        for info in model.graph.input:
            if info.name == name and info.type.HasField("tensor_type") and rng.random() < 0.9:
                info.type.tensor_type.Clear()  # Otherwise the declaration stops most feeds.
    if rng.random() < 0.4:  # As weights, inputs reach the tensor reader and constant folding.
        for info in list(model.graph.input):
            if isinstance(feed.get(info.name), np.ndarray) and rng.random() < 0.7:
                model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(info.name), info.name))
                model.graph.input.remove(info)
    data = bytearray(model.SerializeToString())
    if kind == 0:
        for position in rng.integers(len(data), size=rng.integers(1, 4)):
            data[position] = pick(rng, (0, 1, 255, data[position] ^ 1 << rng.integers(8)))
    return case.name, bytes(data), feed


def stop(*_):
    raise TookLong


def main(seconds, first=0):
    warnings.simplefilter("ignore")
    cases = [case for case in node_tests().values() if len(case.model.graph.node) < 12]
    resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
    signal.signal(signal.SIGALRM, stop)
    faulthandler.enable()
    deadline, faults = time.monotonic() + seconds, 0
    for seed in itertools.count(first):
        name, data, feed = make_case(seed, cases)
        faulthandler.dump_traceback_later(12 * SECONDS_PER_CASE, exit=True)
        signal.alarm(SECONDS_PER_CASE)
        try:
            with contextlib.suppress(TookLong if b"Loop" in data else ()):
                ferrule.InferenceSession(data).run(None, feed)
        except (Exception, TookLong) as error:
            if not isinstance(error, errors.FerruleError) or isinstance(error, errors.EPFail | errors.RuntimeException):
                faults += 1
                cause = error.__cause__ or error
                frame = [frame for frame in traceback.extract_tb(cause.__traceback__) if "ferrule" in frame.filename][
                    -1
                ]
                print(f"seed {seed}, {name}: {frame.filename}:{frame.lineno}: {cause!r}"[:400], flush=True)
        signal.alarm(0)
        if time.monotonic() > deadline:
            print(f"{seed + 1 - first} cases, {faults} faults")
            return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
