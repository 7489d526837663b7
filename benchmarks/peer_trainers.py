"""Each task in the trainer of transformers, sentence-transformers or TRL, on the batches of one of Ferrule's jobs.

A peer encodes the rows itself, and computes its own loss. It takes only the order, the rates and the first weights.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import torch
import transformers

from ferrule_ep_training.job import Job
from ferrule_ep_training.models.result import write_result
from ferrule_ep_training.step.optimizer import learning_rate

Rows = list[dict[str, Any]]
IGNORED = -100
WINDOW_OVERLAP = 128


class Peer(transformers.TrainerCallback):
    """`rows` have the columns that the manual names first for the task. The job holds none of them out."""

    def __init__(self, job: Job, rows: Rows, folder: Path) -> None:
        self.job = job
        self.folder = folder
        self.seconds: list[float] = []
        self.first_gradients: dict[str, torch.Tensor] = {}
        network = job.network()
        folder.mkdir()
        write_result(job, network, {name: x.read() for name, x in network.parameters.items()}, folder)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
        self.trainer = TRAINERS[job.settings.task](self, rows)
        self.trainer.remove_callback(transformers.PrinterCallback)

    def load(self) -> Any:
        self.model = getattr(transformers, self.job.task_class.head.auto_class).from_pretrained(self.folder)
        return self.model

    @property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder)

    def in_order(self, examples: list[Any]) -> list[Any]:
        assert len(examples) == self.job.counts[0], "the peer cuts the data into other examples"
        order = self.job.order()
        batches = [order.batch(step) for step in range(1, self.job.steps + 1)]
        assert {len(batch) for batch in batches} == {self.job.settings.batch_size}
        return [examples[sample] for batch in batches for sample in batch]

    def options(self, arguments: Callable[..., Any], **more: Any) -> dict[str, Any]:
        """In float32 and without recomputation, which is the fastest on a CPU."""
        settings = self.job.settings
        usual = {"per_device_train_batch_size": settings.batch_size, "max_steps": self.job.steps}
        usual |= {"max_grad_norm": settings.clip, "train_sampling_strategy": "sequential", "logging_steps": 1}
        usual |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "dataloader_pin_memory": False}
        usual |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        given = arguments(str(self.folder / "trainer"), **usual, **more)
        return {"args": given, "optimizers": self._optimizer(), "callbacks": [self]}

    def _optimizer(self) -> tuple[Any, Any]:
        settings = self.job.settings
        groups: dict[tuple[float, float], list[Any]] = {}
        for name, weight in self.model.named_parameters():
            is_head = name in self.job.source.new_layer and settings.head_learning_rate
            rate = settings.head_learning_rate if is_head else settings.learning_rate
            is_matrix = weight.ndim == 2 or sum(size > 1 for size in weight.shape) > 1
            decay = settings.weight_decay * settings.learning_rate / rate if is_matrix else 0
            groups.setdefault((rate, decay), []).append(weight)
        listed = [{"params": weights, "lr": rate, "weight_decay": decay} for (rate, decay), weights in groups.items()]
        optimizer = torch.optim.AdamW(listed, fused=True)
        steps = self.job.steps
        return optimizer, torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda done: learning_rate(1, min(done + 1, steps), steps, settings.warmup, settings.schedule)
        )

    def train(self) -> list[float]:
        """Returns each step's loss."""
        self.trainer.train()
        return [row["loss"] for row in self.trainer.state.log_history if "loss" in row]

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self.seconds:
            weights = self.model.named_parameters()
            self.first_gradients = {name: x.grad.clone() for name, x in weights if x.grad is not None}

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._began)


def _plain(peer: Peer, examples: Rows, collator: Any) -> Any:
    options = peer.options(transformers.TrainingArguments)
    return transformers.Trainer(peer.model, train_dataset=peer.in_order(examples), data_collator=collator, **options)


def _whole_texts(peer: Peer, rows: Rows, target: Callable[[dict[str, Any], dict[str, int]], Any]) -> Any:
    numbers = peer.load().config.label2id
    tokenizer = peer.tokenizer
    cut = {"truncation": True, "max_length": peer.job.settings.max_length}
    examples = [{**tokenizer(x["text"], x.get("text_pair"), **cut), "labels": target(x, numbers)} for x in rows]
    return _plain(peer, examples, transformers.DataCollatorWithPadding(tokenizer))


def classification(peer: Peer, rows: Rows) -> Any:
    return _whole_texts(peer, rows, lambda row, numbers: numbers[row["label"]])


def multi_label(peer: Peer, rows: Rows) -> Any:
    return _whole_texts(
        peer, rows, lambda row, numbers: [float(name in row["labels"]) for name in sorted(numbers, key=numbers.get)]
    )


def regression(peer: Peer, rows: Rows) -> Any:
    return _whole_texts(peer, rows, lambda row, _: row["score"])


def token_classification(peer: Peer, rows: Rows) -> Any:
    numbers = peer.load().config.label2id
    tokenizer = peer.tokenizer
    examples = []
    for row in rows:
        encoded = tokenizer(row["tokens"], is_split_into_words=True)
        words = encoded.word_ids()
        pairs = zip(words, [None, *words], strict=False)
        labels = [IGNORED if word in (None, before) else numbers[row["tags"][word]] for word, before in pairs]
        examples.append({**encoded, "labels": labels})
    return _plain(peer, examples, transformers.DataCollatorForTokenClassification(tokenizer))


def question_answering(peer: Peer, rows: Rows) -> Any:
    peer.load()
    tokenizer = peer.tokenizer
    length = peer.job.settings.max_length
    examples = []
    for row in rows:
        room = length - len(tokenizer(row["question"], "")["input_ids"]) - 1
        cut = {"truncation": "only_second", "max_length": length, "stride": min(WINDOW_OVERLAP, room // 2)}
        windows = tokenizer(row["question"], row["context"], return_overflowing_tokens=True, **cut)
        (answer, *_) = row["answers"]
        characters = answer["answer_start"], answer["answer_start"] + len(answer["text"]) - 1
        for n in range(len(windows["input_ids"])):
            span = [windows.char_to_token(n, character, 1) for character in characters]
            start, end = (0, 0) if None in span else span
            inputs = {name: windows[name][n] for name in tokenizer.model_input_names}
            examples.append(inputs | {"start_positions": start, "end_positions": end})
    return _plain(peer, examples, transformers.DataCollatorWithPadding(tokenizer))


def seq2seq(peer: Peer, rows: Rows) -> Any:
    tokenizer = peer.tokenizer
    examples = [dict(tokenizer(row["source"], text_target=row["target"])) for row in rows]
    return _plain(peer, examples, transformers.DataCollatorForSeq2Seq(tokenizer, peer.load()))


def image_classification(peer: Peer, rows: Rows) -> Any:
    from PIL import Image

    numbers = peer.load().config.label2id
    processor = transformers.AutoImageProcessor.from_pretrained(peer.folder, backend="pil")
    pixels = [processor(Image.open(row["image"]), return_tensors="pt")["pixel_values"][0] for row in rows]
    examples = [{"pixel_values": x, "labels": numbers[row["label"]]} for x, row in zip(pixels, rows, strict=True)]
    return _plain(peer, examples, transformers.default_data_collator)


def embedding(peer: Peer, rows: Rows) -> Any:
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    model = library.SentenceTransformer(str(peer.folder), device="cpu", local_files_only=True)
    peer.model = model[0].auto_model
    loss = losses.CoSENTLoss(model) if "score" in rows[0] else losses.MultipleNegativesRankingLoss(model)

    def in_order(dataset: Any, batch_size: int, **_: Any) -> Any:
        return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last=False)

    options = peer.options(library.SentenceTransformerTrainingArguments, batch_sampler=in_order)
    data = datasets.Dataset.from_list(peer.in_order(rows))
    return library.SentenceTransformerTrainer(model, train_dataset=data, loss=loss, **options)


def causal_lm(peer: Peer, rows: Rows) -> Any:
    import trl

    data = datasets.Dataset.from_list(peer.in_order(rows))
    return trl.SFTTrainer(
        peer.load(), train_dataset=data, processing_class=peer.tokenizer, **peer.options(trl.SFTConfig)
    )


def preference(peer: Peer, rows: Rows) -> Any:
    import trl

    reference, model = peer.load(), peer.load()
    options = peer.options(trl.DPOConfig, beta=peer.job.settings.beta)
    data = datasets.Dataset.from_list(peer.in_order(rows))
    return trl.DPOTrainer(model, reference.eval(), train_dataset=data, processing_class=peer.tokenizer, **options)


TRAINERS = {
    "classification": classification,
    "multi-label": multi_label,
    "regression": regression,
    "token-classification": token_classification,
    "question-answering": question_answering,
    "seq2seq": seq2seq,
    "image-classification": image_classification,
    "embedding": embedding,
    "causal-lm": causal_lm,
    "preference": preference,
}
