"""ONNX's node tests fail only where docs/conformance.md says so, and no standard operator is missing."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from ferrule.formats.upgrades import OPSETS
from ferrule.graph import OPERATORS
from ferrule.ops import PRIMITIVES
from ferrule_ep_cpu.numpy_ops import KERNELS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "conformance.md").read_text(encoding="utf-8")


def test_the_installed_onnx_has_no_opset_that_ferrule_lacks():
    """After a release of onnx: follow its changelog in the rules and in `formats/upgrades`, then raise `OPSETS`."""
    schemas = onnx.defs.get_all_schemas()
    newer = {(schema.name, schema.since_version) for schema in schemas if schema.since_version > OPSETS[schema.domain]}
    assert newer == set()
    assert onnx.defs.onnx_opset_version() <= OPSETS[""]


@pytest.mark.skipif(sys.platform == "win32", reason="the runner forks")
@pytest.mark.parametrize("native", [1, 0])
def test_only_the_listed_node_tests_fail(native):
    command = [sys.executable, ROOT / "benchmarks" / "conformance.py", "--list-failures", "--at-least", "98"]
    done = subprocess.run([*command, "--option", f"native={native}"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    failed = set(re.findall(r"^(test_\S+):", done.stdout, re.MULTILINE))
    if importlib.util.find_spec("PIL") is None:
        failed = {name for name in failed if "image_decoder" not in name}
    listed = re.findall(r"`(test_[\w-]+)`", PAGE)
    assert failed == set(listed), done.stdout


def test_every_standard_operator_is_defined():
    names = {f"{schema.domain}.{schema.name}".lstrip(".") for schema in onnx.defs.get_all_schemas()}
    renamed_at_import = {"Scatter", "Upsample"}
    assert names - OPERATORS.keys() - renamed_at_import == {"ai.onnx.preview.training.Gradient"}


def test_the_page_lists_every_microsoft_operator():
    table = PAGE.partition("## Beyond")[2].partition("Two operators")[0]
    assert {f"com.microsoft.{name}" for name in re.findall(r"`(\w+)`", table)} == {
        op for op in OPERATORS if op.startswith("com.microsoft.")
    }


PINNED = """
Abs Acos Add And ArgMax ArgMin Asin Atan AveragePool BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
Ceil Compress Concat ConcatFromSequence Conv ConvTranspose Cos CumProd CumSum DFT DeformConv Det Div Equal Erf Exp
Expand Expm1 Floor Gather GatherElements GatherND ImageDecoder Less LessOrEqual Log Log1p LogCumSumExp MatMul
MatMulInteger Max MaxPool MaxRoiPool Min Mod Mul Neg NonMaxSuppression NonZero Not Optional OptionalGetElement
OptionalHasElement Or Pad Pow RandomNormalLike RandomUniformLike Range ReduceMax ReduceMin ReduceProd ReduceSum
RegexFullMatch Reshape RoiAlign Round ScatterElements ScatterND SequenceAt SequenceConstruct SequenceEmpty
SequenceErase SequenceInsert SequenceLength Sin Slice SplitToSequence Sqrt StringConcat StringNormalizer StringSplit
Sub Tanh TfIdfVectorizer TopK Transpose Unique Where Xor ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer
ai.onnx.ml.LabelEncoder ai.onnx.ml.OneHotEncoder ai.onnx.ml.ZipMap com.microsoft.MurmurHash3 com.microsoft.Tokenizer
ferrule.CouplePairs ferrule.Forest ferrule.GRUScan ferrule.LSTMScan ferrule.LinearAttentionScan ferrule.RNNScan
com.microsoft.Inverse
"""


def test_the_primitives_are_a_closed_list():
    """A new one is work for every provider, so prefer a decomposition."""
    assert set(PINNED.split()) == PRIMITIVES


def test_every_primitive_has_a_numpy_kernel():
    assert KERNELS.keys() >= PRIMITIVES


def test_the_tables_fill_without_onnx():
    code = "import sys, ferrule.ops; assert not {'onnx', 'ml_dtypes'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
