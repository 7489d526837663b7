"""Everything that a user can choose about a job. The command's options are made from these fields."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.errors import InvalidArgument
from ferrule_ep_training.tasks import TASKS


def _setting(
    default: Any, kind: type | tuple[str, ...], help: str, low: float = 0, high: float = math.inf, *, free: bool = False
) -> Any:
    """`kind` is a type or the choices. A `free` setting does not change the weights, so a resumed job may differ."""
    return dataclasses.field(default=default, metadata={"kind": kind, "help": help, "range": (low, high), "free": free})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice to the trainer."""

    task: str | None = _setting(None, tuple(TASKS), "By default, the data's columns decide.")
    loss: str | None = _setting(None, str, "The name of the graph's own loss, for data that are its inputs.")
    text_column: str | None = _setting(None, str, "The column with the text.", free=True)
    text_pair_column: str | None = _setting(None, str, "The column with the second text of a pair.", free=True)
    label_column: str | None = _setting(None, str, "The column with the class, labels, score or tags.", free=True)
    prompt_column: str | None = _setting(None, str, "The column with the prompt.", free=True)
    context_column: str | None = _setting(None, str, "A passage to answer from, or to add to the prompt.", free=True)
    completion_column: str | None = _setting(None, str, "The column with the answer.", free=True)
    messages_column: str | None = _setting(None, str, "The column with the chat.", free=True)
    chosen_column: str | None = _setting(None, str, "The column with the preferred answer.", free=True)
    rejected_column: str | None = _setting(None, str, "The column with the worse answer.", free=True)
    negative_column: str | None = _setting(None, str, "The column with texts that do not match.", free=True)
    image_column: str | None = _setting(None, str, "The column with the image, or its path.", free=True)
    verdict_column: str | None = _setting(None, str, "The column that accepts or rejects an answer.", free=True)
    ignore_column: Sequence[str] = _setting((), list, "A column, or a field of messages, to leave out.", free=True)
    literal_labels: bool = _setting(False, bool, "Each label is a class, even -1, 2.5 or 'a,b'.", free=True)
    quoting: str | None = _setting(None, ("standard", "none"), "Whether quotes enclose a table's cells.", free=True)
    encoding: str | None = _setting(None, str, "Of text files. The default is UTF-8, or what a BOM says.", free=True)
    sheet: str | None = _setting(None, str, "The sheet to read, if a workbook has several.", free=True)
    skip_bad_rows: bool = _setting(False, bool, "Count and report bad rows, in place of stopping.", free=True)
    max_length: int | None = _setting(None, int, "Tokens in an example. The default is the model's, up to 512.", 2)
    prefix: str | None = _setting(None, str, "Goes before each source of seq2seq, as in 'summarize: '.")
    pack: bool = _setting(False, bool, "Count short examples that fill max_length together as one of a batch.")
    eval_share: float = _setting(0.05, float, "The share held out, if no evaluation data is given.", 0, 0.9)

    epochs: int | None = _setting(None, int, "Passes over the data. The default depends on the task.", 1)
    steps: int | None = _setting(None, int, "The number of updates, in place of epochs.", 1)
    batch_size: int | None = _setting(None, int, "Examples in an update, over all workers: 8 to 32 by task.", 1)
    optimizer: str = _setting("adamw", ("adamw", "sgd"), "SGD has a momentum of 0.9.")
    learning_rate: float | None = _setting(None, float, "The peak. The default depends on the model's width.")
    head_learning_rate: float | None = _setting(None, float, "The peak for a new output layer.")
    class_weights: str | None = _setting(None, str, "'balanced', or LABEL=WEIGHT,... for those that are not 1.")
    beta: float = _setting(0.1, float, "How firmly DPO holds a model to what it was.", 1e-6)
    weight_decay: float = _setting(0.01, float, "It skips biases and normalisations.")
    warmup: float = _setting(0.1, float, "The share of the steps in which the rate rises.", 0, 1)
    schedule: str = _setting("linear", ("linear", "cosine", "constant"), "How the rate falls after that.")
    clip: float = _setting(1.0, float, "The largest global norm of the gradients; 0 is no limit.")
    dropout: float | None = _setting(None, float, "Replaces the ratio of each of the model's Dropout nodes.", 0, 0.99)
    freeze: Sequence[str] = _setting((), list, "Weights to leave as they are: a part of a name, or a glob.")
    lora: int = _setting(0, int, "The rank of LoRA adapters, which are trained in place of the weights.")
    lora_alpha: float | None = _setting(None, float, "Adapters are scaled by alpha / rank. The default is 2 * rank.")
    lora_targets: Sequence[str] = _setting((), list, "The layers to adapt, as for freezing. The default is all.")
    frozen_weights: str = _setting(
        "float32", ("float32", "bfloat16", "8bit", "4bit"), "How frozen matrices are held. With --lora, 4bit is QLoRA."
    )
    merge: bool = _setting(False, bool, "Write a whole model for transformers, in place of adapters.", free=True)
    seed: int = _setting(0, int, "For the order of the data, dropout and new weights.", 0, 2**32 - 1)

    provider: str = _setting("cpu", str, "NAME[:KEY=VALUE,...] of the provider that runs the step.", free=True)
    precision: str = _setting("float32", ("float32", "bfloat16"), "Of matrix products' factors.", free=True)
    micro_batch_tokens: int = _setting(1024, int, "The most tokens (or samples of a graph) in a pass.", 1, free=True)
    recompute: bool = _setting(False, bool, "Save memory by computing activations twice.", free=True)
    workers: int = _setting(1, int, "More than one starts a local Ray, unless an address is given.", 1, 4096, free=True)
    min_workers: int | None = _setting(None, int, "Go on with as few, while a cluster lacks nodes.", 1, 4096, free=True)
    shard: str = _setting(
        "auto", ("auto", "optimizer", "parameters"), "What workers split. auto is the least that fits.", free=True
    )
    worker_memory: float | None = _setting(None, float, "GiB for a worker, in place of its machine's.", 0.01, free=True)
    exchange_precision: str = _setting("float32", ("float32", "bfloat16"), "Of the gradients on their way.", free=True)
    bucket_size: float = _setting(32.0, float, "MiB of weights or gradients that travel together.", 1e-6, free=True)
    threads: int = _setting(0, int, "For each worker; 0 shares out this machine's cores.", 0, 4096, free=True)
    address: str | None = _setting(
        None, str, "The Ray cluster: HOST:PORT, auto or local. Else $RAY_ADDRESS.", free=True
    )
    cluster_timeout: float = _setting(600.0, float, "Seconds to wait for a cluster to have room.", free=True)
    max_restarts: int = _setting(3, int, "How often workers may die before the job gives up.", free=True)

    eval_steps: int | None = _setting(None, int, "Steps between evaluations. The default is an epoch.", 1, free=True)
    save_steps: int | None = _setting(None, int, "Steps between checkpoints. The default is 5 minutes.", 1, free=True)
    keep_best: bool = _setting(False, bool, "End with the weights that evaluated best.", free=True)
    best_metric: str | None = _setting(None, str, "The metric that says which are best. It keeps those.", free=True)
    patience: int | None = _setting(None, int, "Stop after so many evaluations with no new best.", 1, free=True)
    eval_first: bool = _setting(False, bool, "Also evaluate before the first step.", free=True)
    tensorboard: bool = _setting(False, bool, "Write TensorBoard's files into DIR/tensorboard.", free=True)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            kind = field.metadata["kind"]
            low, high = field.metadata["range"]
            if value is None and field.default is None:
                continue
            if isinstance(kind, tuple):
                fits = value in kind
                wanted = " or ".join(map(repr, kind))
            elif kind is list:
                value = [value] if isinstance(value, str) else value
                fits = isinstance(value, Sequence) and all(isinstance(x, str) for x in value)
                wanted = "a list of names"
                object.__setattr__(self, field.name, list(value) if fits else value)
            elif kind in (int, float):
                fits = isinstance(value, int | kind) and math.isfinite(value) and low <= value <= high
                wanted = "an integer" if kind is int else "a number"
                wanted += f" of at least {low}" if high == math.inf else f" from {low} to {high}"
            else:
                fits = isinstance(value, kind)
                wanted = f"a {kind.__name__}"
            if not fits:
                raise InvalidArgument(f"{field.name} is {value!r}, but must be {wanted}")
        if self.epochs is not None and self.steps is not None:
            raise InvalidArgument("give epochs or steps, not both")
        if self.task is not None and self.loss is not None:
            raise InvalidArgument("give a task or the name of a loss, not both")
        for name in (field.name for field in dataclasses.fields(self) if field.name.endswith("_column")):
            if name != "ignore_column" and getattr(self, name) in self.ignore_column:
                raise InvalidArgument(f"{getattr(self, name)!r} is both {name} and ignore_column")
            if name != "ignore_column" and getattr(self, name) and self.loss is not None:
                raise InvalidArgument(f"{name} is for text. With a loss, the columns are named after the inputs.")
        if not self.lora and (self.lora_targets or self.lora_alpha is not None):
            raise InvalidArgument("lora_targets and lora_alpha need a rank, such as --lora 8")
        if self.min_workers is not None and self.min_workers > self.workers:
            raise InvalidArgument(f"min_workers is {self.min_workers}, but workers, the most, is {self.workers}")
        if self.merge and not self.lora:
            raise InvalidArgument("merge is for adapters, so it needs a rank, such as --lora 8")

    @property
    def _keeps_best(self) -> bool:
        return self.keep_best or self.best_metric is not None or self.patience is not None

    def _deciding(self) -> dict[str, Any]:
        """The settings that the trained weights depend on."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if not f.metadata["free"]}
