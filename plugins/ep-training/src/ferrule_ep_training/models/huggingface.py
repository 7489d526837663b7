"""Exports a Hugging Face model to ONNX with its dropout, ties and parameter names. PyTorch only traces it.

This runs as a process of its own, so that PyTorch's memory and threads are gone before training starts.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

WEIGHTS_FILE = "weights.json"
UNUSED_FILE = "unused.safetensors"


def _load(source: str, labels: list[str] | None) -> tuple[Any, set[str], list[str] | None]:
    """The model, the names of its new weights, and the order of its classes."""
    import torch
    import transformers

    # A pickle can run code, so only safetensors are read.
    options: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager", "use_safetensors": True}
    options |= {"output_loading_info": True, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if labels is None:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(source, **options)
        return loaded[0], set(loaded[1]["missing_keys"]), None
    known = [str(config.id2label[n]) for n in sorted(config.id2label)]
    labels = known if set(labels) <= set(known) else labels
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: n for n, label in enumerate(labels)}
    config.problem_type = "single_label_classification"
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, config=config, ignore_mismatched_sizes=True, **options
    )
    return model, set(report["missing_keys"]), labels


def export(source: str, folder: Path, labels: list[str] | None, seed: int, has_pairs: bool) -> None:
    """Write the model, its tokenizer and its configuration. With `labels` it classifies; without, it continues text."""
    import torch
    import transformers
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    model, new, labels = _load(source, labels)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if labels is not None and getattr(model.config, "pad_token_id", None) is None:
        model.config.pad_token_id = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"use_cache": False} if model.can_generate() or hasattr(model, "score") else {}

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Any:
            types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
            return self.model(input_ids=input_ids, attention_mask=attention_mask, **types, **options).logits

    inputs = {"input_ids": torch.full((3, 5), 4), "attention_mask": torch.ones(3, 5, dtype=torch.int64)}
    inputs["attention_mask"][0, -1] = 0
    if has_pairs and getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = torch.zeros(3, 5, dtype=torch.int64)
    program = torch.onnx.export(
        Logits().train(),
        tuple(inputs.values()),
        input_names=list(inputs),
        output_names=["logits"],
        dynamic_shapes=[{0: "batch", 1: "length"}] * len(inputs),
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert program is not None
    first_names = {id(tensor): name for name, tensor in model.named_parameters()}
    names = {name: first_names[id(tensor)] for name, tensor in model.named_parameters(remove_duplicate=False)}
    used = _name_initializers(program.model.graph, names)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.save(folder / "model.onnx", external_data=True)

    unused = {name: x.clone() for name, x in model.state_dict().items() if names.get(name, name) not in used}
    save_file({name: x for name, x in unused.items() if names.get(name, name) == name}, folder / UNUSED_FILE)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    weights = [name for name in first_names.values() if name in used]
    is_added = [labels is not None and not name.startswith(f"{model.base_model_prefix}.") for name in weights]
    head = [name for name, added in zip(weights, is_added, strict=True) if added or name in new]
    stored = [name for name in model.state_dict() if name in used]
    (folder / WEIGHTS_FILE).write_text(json.dumps({"weights": weights, "head": head, "stored": stored}))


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


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        export(request["source"], Path(request["folder"]), request["labels"], request["seed"], request["pairs"])
    except Exception as error:  # Libraries raise anything, and the parent process reports it.
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        Path(request["folder"], "error.txt").write_text(f"{error}{cause}")
        sys.exit(1)
