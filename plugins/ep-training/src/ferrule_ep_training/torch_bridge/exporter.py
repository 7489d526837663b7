"""Writes a PyTorch model as ONNX with free batch and sequence sizes, and checks it at another shape."""

from __future__ import annotations

import contextlib
import inspect
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import ferrule
from ferrule.errors import Fail, InvalidArgument
from ferrule_ep_training.places import local_path
from ferrule_ep_training.torch_bridge.caches import Tracing, decoder_tracing, seq2seq_tracings, speech_tracings
from ferrule_ep_training.torch_bridge.pretrained import find_file, load_pretrained

TOLERANCE = 1e-3  # Of an output's largest magnitude.
_SINGLE_FILE_BYTES = 1 << 30


def export(
    model: torch.nn.Module | str | os.PathLike[str],
    path: str | os.PathLike[str],
    inputs: Sequence[torch.Tensor] | Mapping[str, torch.Tensor] | torch.Tensor | None = None,
    *,
    axes: Mapping[str, Mapping[int, str]] | None = None,
    overwrite: bool = False,
) -> float:
    """Export a Hugging Face name or folder, or a module with example `inputs`. Returns the error against PyTorch.

    `axes` names the free sizes of each input. By default the first is "batch", and the second of an integer or
    boolean input is "sequence". Nothing is written unless the check passes. An encoder-decoder becomes
    `encoder.onnx` and `decoder.onnx`, in the folder `path` or beside the file `path`.
    """
    path = local_path(path, "the output")
    if path.is_file() and not overwrite:
        raise InvalidArgument(f"'{path}' exists. Choose another name, or ask to overwrite it.")
    if isinstance(model, torch.nn.Module):
        jobs = {path: _from_module(model, inputs, axes)}
    else:
        jobs = _from_hub(os.fspath(model), path)
    for path in jobs:
        if path.is_dir() or (path.exists() and not overwrite):
            raise InvalidArgument(f"'{path}' exists. Choose another name, or ask to overwrite it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, torch.no_grad():
        error = max(_write_and_check(job, Path(folder, target.name)) for target, job in jobs.items())
        if not error <= TOLERANCE:
            raise Fail(
                f"the exported model differs from PyTorch by {error:.1e} of an output's magnitude, so it was not "
                "saved. Look for randomness, or for Python code that depends on a tensor's size or value."
            )
        for companion in jobs[path].companions:
            companion.save_pretrained(folder)
        for file in Path(folder).iterdir():
            if (
                file.name.startswith(tuple(target.name for target in jobs))
                or overwrite
                or not (path.parent / file.name).exists()
            ):
                file.replace(path.parent / file.name)
    return error


def _write_and_check(job: Tracing, path: Path) -> float:
    modes = {module: module.training for module in job.module.modules()}
    try:
        job.module.eval()
        _write(job, path)
        return max(_error(job, path, feed) for feed in (job.inputs, job.second or _grown(job)))
    finally:
        for module, is_training in modes.items():
            module.training = is_training


class _ByName(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        self.names = list(names)

    def forward(self, *values: torch.Tensor) -> Any:
        if not self.names:
            return self.model(*values)
        return self.model(**dict(zip(self.names, values, strict=True)))


def _from_module(model: torch.nn.Module, inputs: Any, axes: Mapping[str, Mapping[int, str]] | None) -> Tracing:
    if inputs is None:
        raise InvalidArgument("to export a module, give example inputs: a tensor, a tuple of them, or a dict by name")
    names = list(inputs) if isinstance(inputs, Mapping) else []
    if not names:
        values = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        known = [p.name for p in inspect.signature(model.forward).parameters.values() if p.kind != p.VAR_POSITIONAL]
        inputs = {known[n] if n < len(known) else f"input_{n}": x for n, x in enumerate(values)}
    for name, x in inputs.items():
        if not isinstance(x, torch.Tensor):
            raise InvalidArgument(f"the example input '{name}' is a {type(x).__name__}, but must be a tensor")
    free = {name: dict(axes.get(name, {})) if axes is not None else _usual_axes(x) for name, x in inputs.items()}
    job = Tracing(_ByName(model, names), dict(inputs), free)
    if any(inputs[name].shape[axis] < 2 for name, found in free.items() for axis in found):
        job.inputs = _grown(job)  # PyTorch takes a size of 1 to be fixed.
    return job


def _usual_axes(x: torch.Tensor) -> dict[int, str]:
    return dict(enumerate(["batch", "sequence"][: min(x.dim(), 1 if x.is_floating_point() else 2)]))


def _grown(job: Tracing) -> dict[str, torch.Tensor]:
    """The inputs with one more along each free axis."""
    grown = dict(job.inputs)
    for name, found in job.axes.items():
        for axis in found:
            grown[name] = torch.cat([grown[name], grown[name].narrow(axis, 0, 1)], axis)
    return grown


def _from_hub(source: str, path: Path) -> dict[Path, Tracing]:
    import transformers

    try:
        model = load_pretrained(source)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"cannot load '{source}' as a Hugging Face name or folder: {error}") from None
    config = model.config
    companions = [config]
    is_whisper = config.model_type == "whisper"
    if config.is_encoder_decoder:
        is_known = model.can_generate() and (is_whisper or model.main_input_name == "input_ids")
    else:
        is_known = model.main_input_name in ("input_ids", "pixel_values")
    if not is_known:
        raise InvalidArgument(
            f"'{source}' is a {type(model).__name__}. By name, text encoders, decoders, encoder-decoders, Whisper and "
            "image models export. For others, call ferrule_ep_training.export(module, path, inputs) on each part."
        )
    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        image = torch.rand(2, getattr(config, "num_channels", 3), *(size if isinstance(size, Sequence) else [size] * 2))
        job = _from_module(model, {"pixel_values": image}, None)
    else:
        with contextlib.suppress(OSError, ValueError, TypeError):  # A folder need not hold a tokenizer.
            # An adapter may leave the tokenizer to its base.
            home = source if find_file(source, "tokenizer_config.json") else model.name_or_path
            companions.append(transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False))
        tokens = torch.randint(3, config.vocab_size, (2, 5), generator=torch.Generator().manual_seed(0))
        inputs = {"input_ids": tokens, "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}
        if config.is_encoder_decoder:
            with torch.no_grad():
                encoder, decoder = (speech_tracings if is_whisper else seq2seq_tracings)(model, tokens)
            decoder.companions = [*companions, model.generation_config]
            folder = path.parent if path.suffix.lower() == ".onnx" else path
            return {folder / "encoder.onnx": encoder, folder / "decoder.onnx": decoder}
        if model.can_generate():
            job = decoder_tracing(model, tokens)
            companions.append(model.generation_config)
        else:
            types = {"token_type_ids": 0 * tokens} if getattr(config, "type_vocab_size", 0) > 1 else {}
            job = _from_module(model, inputs | types, None)
    if job.output_names is None:
        job.output_names = list(model.eval()(**job.inputs))
    job.companions = companions
    return {path: job}


def _write(job: Tracing, path: Path) -> None:
    try:
        program = torch.onnx.export(
            job.module,
            tuple(job.inputs.values()),
            input_names=list(job.inputs),
            output_names=job.output_names,
            dynamic_shapes=(tuple(job.axes.values()),),
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()
        raise Fail("PyTorch cannot export this model: " + "\n".join(cause[:4])) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.save(path, external_data=sum(x.nbytes for x in job.module.state_dict().values()) > _SINGLE_FILE_BYTES)


def _error(job: Tracing, path: Path, inputs: Mapping[str, torch.Tensor]) -> float:
    session = ferrule.InferenceSession(path, providers=["cpu"])
    try:
        found = session.run(None, {x.name: inputs[x.name].detach().cpu().numpy() for x in session.get_inputs()})
    except (Fail, InvalidArgument) as error:
        raise Fail(f"the model fixes a size that was to be free. Name the free ones with `axes`. ({error})") from None
    errors = [0.0]
    for got, tensor in zip(found, [x for x in tree_leaves(job.module(*inputs.values())) if x is not None], strict=True):
        expected = tensor.cpu().double().numpy()
        if got.shape != expected.shape:
            return np.inf
        differs = (got != expected) & ~(np.isnan(got) & np.isnan(expected))
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        errors.append(float(np.nan_to_num(np.abs(got[differs] - expected[differs]), nan=np.inf).max(initial=0) / scale))
    return max(errors)
