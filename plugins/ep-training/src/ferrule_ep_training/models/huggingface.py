"""Exports a Hugging Face model to ONNX with its dropout, ties and parameter names. PyTorch only traces it.

This runs as a process of its own, so that PyTorch's memory and threads are gone before training starts.
"""

from __future__ import annotations

import json
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

WEIGHTS_FILE = "weights.json"
UNUSED_FILE = "unused.safetensors"
ERROR_FILE = "error.txt"
CACHED_FILE = "with_cache.onnx"
ENCODER_FILE = "encoder.onnx"
DECODER_FILE = "decoder.onnx"
_SIDE_FILES = {
    "AutoModel": (
        "modules.json",
        "1_Pooling/config.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
    ),
    "AutoModelForImageClassification": ("preprocessor_config.json",),
}
_BATCH_AND_LENGTH = {0: "batch", 1: "length"}


class Unsuitable(Exception):
    """The model cannot do what is asked of it."""


def _load(request: Mapping[str, Any]) -> tuple[Any, set[str], Any]:
    """The hollow model, the names of its new weights, and its `Weights`."""
    import torch
    import transformers

    from ferrule_ep_training.torch_bridge.hollow import Weights, stored_dtype

    # A pickle can run code, so only safetensors are read.
    options: dict[str, Any] = {"attn_implementation": "eager", "use_safetensors": True}
    options |= {"output_loading_info": True, "trust_remote_code": False, "ignore_mismatched_sizes": True}
    config = transformers.AutoConfig.from_pretrained(request["source"], trust_remote_code=False)
    kind = getattr(transformers, request["auto_class"])
    if type(config) not in kind._model_mapping:
        raise Unsuitable(f"transformers has no {request['auto_class']} for the architecture {config.model_type!r}")
    if labels := request["labels"]:
        known = [str(config.id2label[n]) for n in sorted(config.id2label)]
        config.id2label = dict(enumerate(known if set(labels) <= set(known) else labels))
    torch.manual_seed(request["seed"])
    # A new layer of the first kind of job was drawn in float32, and must be drawn alike.
    options["dtype"] = torch.float32 if labels else stored_dtype(request["source"])
    model, report = kind.from_pretrained(request["source"], config=config, **options)
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}, Weights(model)


def _example_inputs(model: Any, request: Mapping[str, Any], folder: Path) -> tuple[dict[str, Any], list[Any]]:
    """And the free axes of each."""
    import torch

    if model.main_input_name == "pixel_values":
        from ferrule_ep_training.data.images import ImageProcessor

        processor = ImageProcessor.of(folder / "model.onnx")
        return {"pixel_values": torch.zeros(3, getattr(model.config, "num_channels", 3), *processor.shape)}, [
            {0: "batch"}
        ]
    if model.main_input_name != "input_ids":
        raise Unsuitable(f"it reads {model.main_input_name}, but only models of text and images can be trained")
    inputs = {"input_ids": torch.full((3, 5), 4), "attention_mask": torch.ones(3, 5, dtype=torch.int64)}
    inputs["attention_mask"][0, -1] = 0
    if request["pairs"] and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros(3, 5, dtype=torch.int64)
    axes = [_BATCH_AND_LENGTH] * len(inputs)
    if model.config.is_encoder_decoder:
        if not model.can_generate():
            raise Unsuitable("a model with an encoder and a decoder is trained only from text to text")
        inputs["decoder_input_ids"] = torch.full((3, 4), 4)
        axes.append({0: "batch", 1: "target_length"})
    return inputs, axes


def _require_causal(model: Any) -> None:
    import torch

    with torch.no_grad():
        scores = model.eval()(input_ids=torch.tensor([[1, 2, 3], [1, 2, 4]])).logits
    if not torch.allclose(scores[0, :2], scores[1, :2], rtol=1e-4, atol=1e-4):
        raise Unsuitable("it reads a text in both directions, so it is not a causal language model, as GPT-2 is")


def _trace(module: Any, inputs: Mapping[str, Any], axes: Any, outputs: Sequence[str]) -> Any:
    import torch

    rand = torch.rand
    # LayerDrop asks for one random number, and branches on it. No layer is dropped.
    with mock.patch("torch.rand", lambda *size, **options: 1.0 if size == ([],) else rand(*size, **options)):
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=(tuple(axes),),
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    return program


def _training_module(model: Any, names: Sequence[str], outputs: Sequence[str]) -> Any:
    import torch

    options = {"use_cache": False} if model.can_generate() or hasattr(model, "score") else {}

    class Outputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            found = self.model(**dict(zip(names, values, strict=True)), **options)
            return tuple(found[name] for name in outputs)

    module = Outputs().train()
    for layer in model.modules():  # These would make a result depend on how a batch is cut.
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) or "DropPath" in type(layer).__name__:
            layer.eval()
    return module


def export(request: Mapping[str, Any], folder: Path) -> None:
    """Write the model with the head of `auto_class`, its tokenizer and its configuration."""
    import torch
    from safetensors.torch import save_file

    model, new, real = _load(request)
    was_trained_so = type(model).__name__ in (model.config.architectures or ())
    _save_companions(model, request, folder)
    inputs, axes = _example_inputs(model, request, folder)
    if model.can_generate() and not model.config.is_encoder_decoder:
        with real.layer_by_layer():
            _require_causal(model)
    program = _trace(_training_module(model, list(inputs), request["outputs"]), inputs, axes, request["outputs"])
    first_names = {id(tensor): name for name, tensor in model.named_parameters()}
    names = {name: first_names[id(tensor)] for name, tensor in model.named_parameters(remove_duplicate=False)}
    used = _name_initializers(program.model.graph, names)
    real.put_into(program.model.graph, used)
    program.save(folder / "model.onnx", external_data=True)

    unused = {name: x for name, x in model.state_dict().items() if name not in used and names.get(name, name) == name}
    save_file(
        {name: (real.read(name) if name in real else x).clone() for name, x in unused.items()}, folder / UNUSED_FILE
    )
    weights = [name for name in first_names.values() if name in used]
    has_head = model.base_model is not model and not model.can_generate()
    added = [name for name in weights if has_head and not name.startswith(f"{model.base_model_prefix}.")]
    layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    last = next((layer for layer in reversed(layers) if f"{layer}.weight" in added), None)
    record: dict[str, Any] = {
        "weights": weights,
        "head": [name for name in weights if name in added or name in new],
        "stored": [name for name in model.state_dict() if name in used],
        "new": [name for name in weights if name in new],
        "output_layer": [name for name in added if name.rpartition(".")[0] == last],
        "knows_labels": was_trained_so and f"{last}.weight" not in new,
    }
    if model.can_generate():
        try:
            _export_for_generation(model.eval(), names, set(record["stored"]), real, folder)
        except Exception as error:  # Some architectures have no cache of keys and values. They train all the same.
            record["no_cache"] = first_line(error)
    (folder / WEIGHTS_FILE).write_text(json.dumps(record))


def _save_companions(model: Any, request: Mapping[str, Any], folder: Path) -> None:
    import transformers

    from ferrule_ep_training.torch_bridge.pretrained import find_file

    source = request["source"]
    for name in _SIDE_FILES.get(request["auto_class"], ()):
        if (found := find_file(source, name)) is not None:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(found, folder / name)
    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        if not model.can_generate() and getattr(model.config, "pad_token_id", None) is None:
            has_pad = tokenizer.pad_token is not None
            model.config.pad_token_id = tokenizer.pad_token_id if has_pad else tokenizer.eos_token_id
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        tokenizer.save_pretrained(folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    # transformers leaves out what has its default, such as the names of two classes.
    config = json.loads((folder / "config.json").read_bytes())
    if "Classification" in request["auto_class"]:
        config["id2label"] = model.config.id2label
    config["is_encoder_decoder"] = bool(model.config.is_encoder_decoder)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _export_for_generation(model: Any, names: dict[str, str], shared: set[str], real: Any, folder: Path) -> None:
    """Graphs with a key-value cache. They point into the training graph's file for the `shared` weights."""
    import onnx_ir
    import torch

    from ferrule_ep_training.torch_bridge.caches import decoder_tracing, seq2seq_tracings

    tokens = torch.full((2, 5), 4)
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            tracings = dict(zip((ENCODER_FILE, DECODER_FILE), seq2seq_tracings(model, tokens), strict=True))
        else:
            tracings = {CACHED_FILE: decoder_tracing(model, tokens)}
        programs = {
            file: _trace(found.module.eval(), found.inputs, found.axes.values(), found.output_names or ())
            for file, found in tracings.items()
        }
    stored = onnx_ir.load(folder / "model.onnx").graph.initializers
    for file, program in programs.items():
        graph = program.model.graph
        real.put_into(graph, used := _name_initializers(graph, names))
        for name in used & shared:
            graph.initializers[name].const_value = stored[name].const_value
        onnx_ir.save(program.model, folder / file)


def _name_initializers(graph: Any, names: dict[str, str]) -> set[str]:
    """Give initializers the model's own names, keep one of those that are tied, and return the names in use."""
    kept: dict[str, Any] = {}
    values = list(graph.initializers.values())
    graph.initializers.clear()
    for value in values:
        name = value.name.removeprefix("model.")
        value.replace_all_uses_with(kept.setdefault(names.get(name, name), value))
    for name, value in kept.items():
        if value.uses():
            value.name = name
            graph.register_initializer(value)
    return set(graph.initializers)


def first_line(error: BaseException) -> str:
    """Of the deepest cause: PyTorch wraps it in pages of advice."""
    while error.__cause__ is not None and type(error).__module__.startswith("torch"):
        error = error.__cause__
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


if __name__ == "__main__":
    try:
        export(json.load(sys.stdin), Path(sys.argv[1]))
    except Exception as problem:  # Libraries raise anything, and the parent process reports it.
        Path(sys.argv[1], ERROR_FILE).write_text(first_line(problem), "utf-8")
        sys.exit(1)
