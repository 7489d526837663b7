"""Build real models, each with its feeds, for race.py.

    python benchmarks/zoo.py DIR [NAME ...]

Writes DIR/NAME/model.onnx and DIR/NAME/feeds_CASE.npz; a model that is already there is left alone.
Needs: torch transformers onnxscript onnxruntime onnxruntime-genai skl2onnx onnxmltools lightgbm xgboost-cpu pandas
pillow. The detectors fetch torchvision into a temporary folder by themselves: do not install it.
smollm2 and sklearn_text read shakespeare.txt and banking77/train.csv from the folder in FERRULE_DATA.
"""

import argparse
import atexit
import csv
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

Cases = dict[str, dict[str, np.ndarray]]
Builder = Callable[[Path], Cases]

DATA = Path(os.environ.get("FERRULE_DATA", "data"))
BUILDERS: dict[str, Builder] = {}


def model(build: Builder) -> Builder:
    BUILDERS[build.__name__] = build
    return build


def download(repo: str, name: str, target: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repo, name), target)


def export(module: Any, example: dict[str, np.ndarray], dynamic: dict[int, str], target: Path, *, dynamo: bool) -> None:
    """Export the first output of a Hugging Face model, with either of PyTorch's exporters."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(example, values, strict=True)))[0]

    shapes: dict[str, Any] = (
        {"dynamic_shapes": (tuple(dynamic for _ in example),), "external_data": False}
        if dynamo
        else {"dynamic_axes": dict.fromkeys(example, dynamic), "opset_version": 17}
    )
    values = tuple(torch.from_numpy(value) for value in example.values())
    names = {"input_names": list(example), "output_names": ["output"]}
    torch.onnx.export(FirstOutput().eval(), values, target, dynamo=dynamo, verbose=False, **names, **shapes)


def tokens(batch: int, length: int, *, ragged: bool = False, types: bool = True) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = np.ones_like(ids)
    for row in range(1, batch if ragged else 0):
        mask[row, length // (row + 1) :] = 0
    feeds = {"input_ids": ids * mask, "attention_mask": mask}
    return feeds | ({"token_type_ids": np.zeros_like(ids)} if types else {})


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


def images(batch: int) -> dict[str, np.ndarray]:
    return {"pixel_values": noise(batch, 3, 224, 224)}


@model
def minilm(target: Path) -> Cases:
    download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", target)
    return {
        "1x16": tokens(1, 16),
        "1x128": tokens(1, 128),
        "32x128": tokens(32, 128),
        "3x37": tokens(3, 37, ragged=True),
    }


@model
def minilm_int8(target: Path) -> Cases:
    download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", target)
    return {"1x128": tokens(1, 128)}


@model
def minilm_fp16(target: Path) -> Cases:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    minilm(target)
    converted = OnnxModel(convert_float_to_float16(onnx.load(target), keep_io_types=True))
    converted.topological_sort()
    onnx.save(converted.model, target)
    return {"1x128": tokens(1, 128)}


@model
def distilbert(target: Path) -> Cases:
    from transformers import AutoModelForSequenceClassification

    module = AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    export(module, tokens(2, 9, ragged=True, types=False), {0: "batch", 1: "length"}, target, dynamo=True)
    return {"1x32": tokens(1, 32, types=False), "4x128": tokens(4, 128, types=False)}


@model
def vit(target: Path) -> Cases:
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export(module, images(2), {0: "batch"}, target, dynamo=True)
    return {"b1": images(1)}


@model
def resnet50(target: Path) -> Cases:
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    export(module, images(2), {0: "batch"}, target, dynamo=False)
    return {"b1": images(1), "b8": images(8)}


@model
def mobilenet(target: Path) -> Cases:
    """MobileNetV2's architecture with seeded random weights, its batch norms calibrated on noise."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    module = MobileNetV2ForImageClassification(config).train()
    with torch.no_grad():
        for _ in range(3):
            module(torch.randn(8, 3, 224, 224))
    export(module, images(2), {0: "batch"}, target, dynamo=False)
    return {"b1": images(1)}


@model
def whisper_encoder(target: Path) -> Cases:
    from transformers import WhisperModel

    module = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(module, {"input_features": noise(2, 80, 3000)}, {0: "batch"}, target, dynamo=False)
    return {"30s": {"input_features": noise(1, 80, 3000)}}


def decoder(target: Path, precision: str) -> Cases:
    """SmolLM2 as onnxruntime's own builder writes it: a 128-token prompt, and one token after 256 cached ones."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    for name in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ):
        source = str(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent)
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision, "-i", source]
    folders = ["-o", str(target.parent), "-c", str(target.parent / "cache")]
    subprocess.run([*builder, *folders, "--extra_options", "hf_token=false"], check=True)
    session = onnxruntime.InferenceSession(target)
    caches = [value.name for value in session.get_inputs() if value.name.startswith("past")]
    text = (DATA / "shakespeare.txt").read_text()[:2000]
    ids = np.array([Tokenizer.from_file(f"{source}/tokenizer.json").encode(text).ids])

    def feeds(start: int, end: int) -> dict[str, np.ndarray]:
        presents = [name.replace("past_key_values", "present") for name in caches]
        past = session.run(presents, feeds(0, start)) if start else [noise(1, 3, 0, 64)] * len(caches)
        tokens = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        return tokens | dict(zip(caches, past, strict=True))

    return {"prefill": feeds(0, 128), "decode": feeds(256, 257)}


@model
def smollm2(target: Path) -> Cases:
    return decoder(target, "fp32")


@model
def smollm2_q4(target: Path) -> Cases:
    return decoder(target, "int4")


@model
def piper(target: Path) -> Cases:
    """Text to speech with both noise scales at zero, so that runs can be compared."""
    download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", target)
    phonemes = np.zeros((1, 101), np.int64)
    phonemes[0, ::2] = np.random.default_rng(0).integers(14, 60, 51)
    return {
        "sentence": {"input": phonemes, "input_lengths": np.array([101]), "scales": np.array([0, 1, 0], np.float32)}
    }


def table() -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import make_classification

    rows, labels = make_classification(20000, 50, n_informative=30, random_state=0)
    rows[np.random.default_rng(0).random(rows.shape) < 0.02] = np.nan
    return rows.astype(np.float32), labels


def boosted(classifier: Any, convert: Callable[..., Any], target: Path, **options: Any) -> Cases:
    from onnxmltools.convert.common.data_types import FloatTensorType

    rows, labels = table()
    classifier.fit(rows[:10000], labels[:10000])
    proto = convert(classifier, initial_types=[("rows", FloatTensorType([None, 50]))], **options)
    target.write_bytes(proto.SerializeToString())
    return {"1": {"rows": rows[-1:]}, "10000": {"rows": rows[10000:]}}


@model
def lightgbm(target: Path) -> Cases:
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm

    return boosted(LGBMClassifier(n_estimators=300, verbose=-1), convert_lightgbm, target, zipmap=False)


@model
def xgboost(target: Path) -> Cases:
    from onnxmltools import convert_xgboost
    from xgboost import XGBClassifier

    return boosted(XGBClassifier(n_estimators=300, max_depth=6), convert_xgboost, target)


@model
def sklearn_pipeline(target: Path) -> Cases:
    """Named columns of mixed types, imputed and encoded, into a forest; the output is a list of maps."""
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    rows, labels = table()
    frame = pd.DataFrame(rows[:3000, :6], columns=list("abcdef"))
    frame["city"] = pd.Series(
        np.array(["Oslo", "São Paulo", "京都"])[(labels[:3000] + np.arange(3000) % 2)], dtype=object
    )
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), list("abcdef")), (OneHotEncoder(), ["city"])
    )
    pipeline = make_pipeline(columns, RandomForestClassifier(100, max_depth=10, random_state=0))
    pipeline.fit(frame[:2000], np.array(["no", "yes"])[labels[:2000]])
    target.write_bytes(to_onnx(pipeline, frame[:1]).SerializeToString())
    return {
        "1000": {
            name: np.array(frame[name][2000:].tolist(), str if name == "city" else np.float32)[:, None]
            for name in frame
        }
    }


@model
def sklearn_text(target: Path) -> Cases:
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    with (DATA / "banking77" / "train.csv").open(encoding="utf-8", newline="") as file:
        texts, intents = zip(*((row["text"], row["category"]) for row in csv.DictReader(file)), strict=True)
    pipeline = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, intents)
    options = {LogisticRegression: {"zipmap": False}, TfidfVectorizer: {"locale": "C.UTF-8"}}
    proto = to_onnx(pipeline, initial_types=[("text", StringTensorType([None, 1]))], options=options)
    target.write_bytes(proto.SerializeToString())
    return {"200": {"text": np.array(texts[::50][:200])[:, None]}}


@model
def sklearn_svc(target: Path) -> Cases:
    from skl2onnx import to_onnx
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    rows, labels = table()
    pipeline = make_pipeline(SimpleImputer(), StandardScaler(), SVC()).fit(rows[:3000], labels[:3000])
    target.write_bytes(to_onnx(pipeline, rows[:1], options={SVC: {"zipmap": False}}).SerializeToString())
    return {"1000": {"X": rows[-1000:]}}


def trace(module: Any, feeds: dict[str, np.ndarray], outputs: list[str], target: Path) -> dict[str, np.ndarray]:
    """Export a PyTorch module for the shapes of these feeds, and return them."""
    import torch

    values = tuple(torch.from_numpy(value) for value in feeds.values())
    names = {"input_names": list(feeds), "output_names": outputs}
    torch.onnx.export(module.eval(), values, target, dynamo=False, opset_version=17, **names)
    return feeds


def photos(batch: int, size: int) -> np.ndarray:
    """Blocks of colour at several scales, in [0, 1]. A batch starts with the pictures of any smaller one."""
    layers = (noise(batch, 3, n, n).repeat(size // n, 2).repeat(size // n, 3) for n in (1, 2, 4, 8, 16, 32, size))
    return np.clip(0.5 + sum(layers) / 12, 0, 1)


def calibrate(module: Any, run: Callable[[], Any]) -> None:
    """Fit the batch norms to one run. Their bias keeps random weights from amplifying rounding at every layer."""
    import torch

    for layer in module.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.train().momentum = 1.0
            torch.nn.init.constant_(layer.bias, 1.0)
    with torch.no_grad():
        run()
    module.eval()


def quantize(target: Path, feeds: dict[str, np.ndarray]) -> None:
    """Static QDQ, in place. Weights get seven bits, since onnxruntime's sums saturate on CPUs without VNNI."""
    from onnxruntime.quantization import quant_pre_process, quantize_static

    batches = iter([feeds])
    quant_pre_process(target, target, skip_symbolic_shape=True)
    reader = mock.Mock(get_next=lambda: next(batches, None))
    quantize_static(target, target, reader, per_channel=True, reduce_range=True)


@functools.cache
def vision_models() -> Any:
    """torchvision.models. PyPI's wheel needs a CUDA build of torch, and breaks transformers beside a CPU build.

    An export records torchvision's compiled operators by name, so stand-ins of the right shape do.
    """
    import torch

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", folder]
    subprocess.run([*pip, "torchvision==0.28.0"], check=True)
    sys.path.insert(0, folder)
    stand_ins = {
        "_cuda_version() -> int": lambda: -1,
        "nms(Tensor boxes, Tensor scores, float iou) -> Tensor": lambda boxes, scores, iou: (-scores).argsort(),
        "roi_align(Tensor x, Tensor rois, float scale, int h, int w, int samples, bool aligned) -> Tensor": (
            lambda x, rois, scale, h, w, *_: torch.randn(len(rois), x.shape[1], h, w)
        ),
    }
    for signature, function in stand_ins.items():
        name, bracket, schema = f"torchvision::{signature}".partition("(")
        torch.library.define(name, bracket + schema)
        torch.library.impl(name, "default", function)
    sys.modules.update({f"torchvision._{kind}_registrations": mock.Mock() for kind in ("meta", "autograd")})
    with mock.patch.object(torch.ops, "load_library"):
        import torchvision
    return torchvision.models


@model
def mobilenet_int8(target: Path) -> Cases:
    import torch

    models = vision_models()
    torch.manual_seed(0)
    module = models.mobilenet_v2()
    calibrate(module, lambda: module(torch.from_numpy(photos(8, 224))))
    feeds = trace(module, {"image": photos(1, 224)}, ["logits"], target)
    quantize(target, feeds)
    return {"b1": feeds}


@model
def ssdlite(target: Path) -> Cases:
    """Thousands of candidates reach NonMaxSuppression; only the best 40 leave, whose scores lie well apart."""
    import torch

    models = vision_models()
    torch.manual_seed(0)
    module = models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, detections_per_img=40)
    for head in module.head.classification_head.module_list:
        head[1].bias.data[::91] = 7  # Most anchors see background, as after training.
    calibrate(module, lambda: module(torch.from_numpy(photos(8, 320))))
    return {"b1": trace(module, {"image": photos(1, 320)}, ["boxes", "scores", "labels"], target)}


@model
def faster_rcnn(target: Path) -> Cases:
    import torch

    models = vision_models()
    torch.manual_seed(0)
    module = models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None, box_detections_per_img=40)
    module.roi_heads.box_predictor.cls_score.weight.data *= 10  # Spreads the scores.
    calibrate(module, lambda: module(torch.from_numpy(photos(8, 320))))
    return {"b1": trace(module, {"image": photos(1, 320)}, ["boxes", "labels", "scores"], target)}


@model
def lstm_loop(target: Path) -> Cases:
    """A greedy decoder: a Loop of 100 steps, each of which feeds its ArgMax to the next and to a scan output."""
    import onnx

    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    decoder (int64 steps, int64[1, 1] start, float[1, 1, 128] h0, float[1, 1, 128] c0)
        => (int64[n, 1, 1] tokens, float[1, 1, 128] state) <bool go = {1}> {
        last, state, cell, tokens = Loop(steps, go, start, h0, c0) <body =
            step (int64 i, bool more, int64[1, 1] token, float[1, 1, 128] h, float[1, 1, 128] c)
                => (bool again, int64[1, 1] next, float[1, 1, 128] h1, float[1, 1, 128] c1, int64[1, 1] chosen) {
                x = Gather(embedding, token)
                y, h1, c1 = LSTM <hidden_size = 128> (x, w, r, b, "", h, c)
                logits = MatMul(h1, projection)
                next = ArgMax <axis = 2, keepdims = 0> (logits)
                chosen = Identity(next)
                again = Identity(more)
            }>
    }""")
    rng = np.random.default_rng(0)
    shapes = {"embedding": (1000, 64), "w": (1, 512, 64), "r": (1, 512, 128), "b": (1, 1024), "projection": (128, 1000)}
    for name, shape in shapes.items():
        values = rng.standard_normal(shape, np.float32) / (1 if name == "embedding" else 10)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(proto, target)
    return {"100": {"steps": np.array(100), "start": np.array([[1]]), "h0": noise(1, 1, 128), "c0": noise(1, 1, 128)}}


@model
def unet(target: Path) -> Cases:
    """Four levels with GroupNorm, which grow back by ConvTranspose and bilinear Resize in turn."""
    import torch
    from torch import nn

    def block(inputs: int, width: int) -> nn.Module:
        halves = ((nn.Conv2d(n, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()) for n in (inputs, width))
        return nn.Sequential(*(layer for half in halves for layer in half))

    class Level(nn.Module):
        def __init__(self, inputs: int, width: int) -> None:
            super().__init__()
            below = Level(width, 2 * width) if width < 128 else block(width, 2 * width)
            resize = nn.Sequential(nn.Conv2d(2 * width, width, 1), nn.Upsample(scale_factor=2, mode="bilinear"))
            grow = nn.ConvTranspose2d(2 * width, width, 4, 2, 1) if width in (32, 128) else resize
            self.enter, self.leave = block(inputs, width), block(2 * width, width)
            self.detour = nn.Sequential(nn.MaxPool2d(2), below, grow)

        def forward(self, x: Any) -> Any:
            x = self.enter(x)
            return self.leave(torch.cat([x, self.detour(x)], 1))

    torch.manual_seed(0)
    module = nn.Sequential(Level(3, 16), nn.Conv2d(16, 4, 1))
    return {"256": trace(module, {"image": photos(1, 256)}, ["logits"], target)}


def main(builders: dict[str, Builder] = BUILDERS) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(builders)}")
    args = parser.parse_args()
    if unknown := set(args.names) - set(builders):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"

    failed = []
    for name in args.names or builders:
        folder = args.zoo / name
        if any(folder.glob("feeds_*.npz")):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        try:
            cases = builders[name](folder / "model.onnx")
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        for case, feeds in cases.items():
            np.savez(folder / f"feeds_{case}.npz", **feeds)
        print(f"built {name}: {', '.join(cases)}", flush=True)
    if failed:
        print(f"could not build: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
