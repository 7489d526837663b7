"""Damages the files that Ferrule reads: python tests/fuzz_files.py SECONDS [KIND ...] [--seed FIRST]

Each case runs in a fork, under a cap on memory. It must end in a result, or in an error that blames the input.
A damaged cache must give the right answer. A case's number is its seed.
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import click
import numpy as np

import ferrule
from ferrule import errors
from ferrule.cli import main as cli
from native import model

HERE = Path(__file__).parent
SECONDS_PER_CASE = 60
MOST_BYTES = 6 << 30  # Of address space.
VALUES = (
    None,
    True,
    0,
    -1,
    1,
    2**31,
    2**63,
    10**30,
    0.5,
    float("nan"),
    "",
    "x",
    "../x",
    [],
    [[]],
    [-1],
    {},
    {"a": None},
)
PIECES = (
    b"\0",
    b"\xff",
    b"\n",
    b"\r",
    b'"',
    b",",
    b"\t",
    b" ",
    b"{",
    b"]",
    b"-",
    b"\xef\xbb\xbf",
    b"9" * 25,
    b"[" * 5000,
)
FEED = {"x": np.arange(24, dtype=np.float32).reshape(3, 8)}
MODEL = model("(float[n, 8] x) => (float[n, 8] y) { p = MatMul(x, w) y = Softmax(p) }", w=np.eye(8, dtype="f") / 4)


def pick(rng, items):
    return items[rng.integers(len(items))]


def changed_json(rng, item):
    keys = list(item) if isinstance(item, dict) else range(len(item)) if isinstance(item, list) else ()
    if not keys or rng.random() < 0.1:
        return pick(rng, VALUES)
    key = pick(rng, keys)
    if rng.random() < 0.15:
        del item[key]
    else:
        item[key] = changed_json(rng, item[key])
    return item


def damaged(rng, path):
    data = path.read_bytes()
    if path.suffix in (".json", ".jsonl") and data and rng.random() < 0.7:
        records = data.splitlines() if path.suffix == ".jsonl" else [data]
        row = rng.integers(len(records))
        records[row] = json.dumps(changed_json(rng, json.loads(records[row]))).encode()
        return b"\n".join(records) + b"\n"
    # Headers and footers matter most.
    reach = min(len(data), pick(rng, (16, 300, len(data))))
    at = int(rng.integers(reach + 1))
    at = len(data) - at if rng.random() < 0.3 else at
    match rng.integers(4):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + pick(rng, PIECES) + data[at:]
        case 2:
            return data[:at] + data[at + rng.integers(1, 40) :]
    return data[:at] + rng.bytes(1) + data[at + 1 :]


def command(*arguments):
    cli([str(x) for x in arguments], standalone_mode=False)


class Cache:
    def make(self):
        Path("model.onnx").write_bytes(MODEL)
        np.save("expected.npy", ferrule.InferenceSession("model.onnx").run(None, FEED)[0])

    def files(self):
        return Path("cache").rglob("*")

    def use(self, path):
        try:
            (y,) = ferrule.InferenceSession("model.onnx").run(None, FEED)
        except errors.FerruleError as error:
            raise AssertionError("a damaged cache must be ignored") from error
        np.testing.assert_array_equal(y, np.load("expected.npy"))


class Compiled:
    """The library itself is code, which the system loads, and is left whole."""

    def make(self):
        Path("model.onnx").write_bytes(MODEL)
        command("compile", "model.onnx", "--out", "compiled")

    def files(self):
        return [path for path in Path("compiled").iterdir() if path.suffix not in (".so", ".h")]

    def use(self, path):
        session = ferrule.InferenceSession("compiled")
        session.get_inputs(), session.get_outputs(), session.get_modelmeta(), session.run(None, FEED)


class Checkpoint:
    def make(self):
        from training import tiny

        tiny.transformer(Path("base"))
        tiny.write_csv(Path("train.csv"), tiny.labelled(24))
        self.train(2)

    def train(self, steps):
        command(
            "finetune",
            "base",
            "--data",
            "train.csv",
            "--out",
            "out",
            "--steps",
            3,
            "--save-steps",
            1,
            *["--resume"] * (steps > 2),
        )

    def files(self):
        return [*Path("out/ferrule-checkpoints").rglob("*"), Path("out/metrics.jsonl")]

    def use(self, path):
        self.train(3)


class Data:
    def make(self):
        import openpyxl
        import pyarrow as pa
        import pyarrow.parquet

        from training import tiny

        rows = tiny.labelled(12)
        tiny.transformer(Path("base"))
        folder = Path("data")
        folder.mkdir()
        tiny.write_csv(folder / "a.csv", rows)
        (folder / "b.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "c.json").write_text(json.dumps(rows))
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), folder / "d.parquet")
        book = openpyxl.Workbook()
        for row in (rows[0], *(row.values() for row in rows)):
            book.active.append(list(row))
        book.save(folder / "e.xlsx")
        (folder / "f.conll").write_text(
            "\n".join("".join(f"{word} O\n" for word in row["text"].split()) + "x B-X\n" for row in rows)
        )
        answers = [{"id": str(n), "question": "a", "answers": [{"text": "b", "answer_start": 2}]} for n in range(9)]
        (folder / "g.json").write_text(json.dumps({"data": [{"paragraphs": [{"context": "a b c", "qas": answers}]}]}))

    def files(self):
        return Path("data").iterdir()

    def use(self, path):
        command("finetune", "base", "--data", path, "--out", "out", "--dry-run")


KINDS = {"cache": Cache(), "compiled": Compiled(), "checkpoint": Checkpoint(), "data": Data()}


def in_fork(title, work, allowed=()):
    """Whether it ended well."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status < 0:
            print(f"{title}: ended by {signal.Signals(-status).name}", flush=True)
        return status == 0
    signal.alarm(SECONDS_PER_CASE)
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            work()
    except BaseException as error:
        cause = error.__cause__ if isinstance(error, click.ClickException) and error.__cause__ else error
        if not isinstance(cause, allowed) or isinstance(cause, errors.EPFail | errors.RuntimeException):
            frame = [
                x for x in traceback.extract_tb(cause.__traceback__) if "ferrule" in x.filename or "fuzz" in x.filename
            ][-1]
            print(f"{title}: {frame.filename}:{frame.lineno}: {cause!r}"[:400], flush=True)
            os._exit(1)
    os._exit(0)


def fuzz(name, seconds, first):
    kind = KINDS[name]
    faults = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["FERRULE_CACHE_DIR"] = str(Path(folder, "cache"))
        assert in_fork(f"{name}, made", kind.make)
        files = sorted(path for path in kind.files() if path.is_file())
        shutil.copytree(".", kept := Path(folder + ".kept"))
        deadline = time.monotonic() + seconds
        for seed in itertools.count(first):
            rng = np.random.default_rng(seed)
            path = pick(rng, files)
            path.write_bytes(damaged(rng, path)) if rng.random() < 0.97 else path.unlink()
            allowed = (errors.FerruleError, click.ClickException, FileNotFoundError)
            faults += not in_fork(f"{name} {seed}, {path.name}", lambda path=path: kind.use(path), allowed)
            shutil.rmtree("out", ignore_errors=True)
            shutil.copytree(
                kept,
                ".",
                dirs_exist_ok=True,
                ignore=lambda _, names: [x for x in names if x in ("model.onnx", "base") and Path(_, x).parent == kept],
            )
            if time.monotonic() > deadline:
                break
        shutil.rmtree(kept)
    print(f"{name}: {seed + 1 - first} cases, {faults} faults", flush=True)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=int, help="For each kind.")
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for module in ("ferrule_ep_cpu.provider", "ferrule_ep_training.trainer"):  # Once, and not in every fork.
        __import__(module)
    return sum(fuzz(name, arguments.seconds, arguments.seed) for name in arguments.kinds or KINDS) > 0


if __name__ == "__main__":
    sys.exit(main())
