"""A whole training step of a MiniLM-sized encoder: PyTorch eager, with `accelerate`, and under `torch.compile`.

python benchmarks/torch_step.py [--inductor]
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

import ferrule_ep_training


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--inductor", action="store_true", help="also time torch.compile, which needs a C++ compiler")
    args = parser.parse_args()
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(num_labels=77, problem_type="single_label_classification", **sizes)
    eager = transformers.BertForSequenceClassification(config).train()
    models = {"eager": eager, "accelerate": ferrule_ep_training.accelerate(copy.deepcopy(eager), strict=True)}
    if args.inductor:
        models["torch.compile"] = torch.compile(copy.deepcopy(eager))
    optimizers = {name: torch.optim.AdamW(model.parameters(), 1e-5) for name, model in models.items()}
    tokens = torch.randint(config.vocab_size, (args.batch, args.length))
    feed = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens[:, 0] % 77}
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(args.steps + 2):
        for name, model in models.items():
            start = time.perf_counter()
            model(**feed).loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        ratio = statistics.median(a / b for a, b in zip(times["eager"][2:], seconds[2:], strict=True))
        print(f"{name:14} {1e3 * statistics.median(seconds[2:]):5.0f} ms  {ratio:.2f}x  first step {seconds[0]:.1f} s")


if __name__ == "__main__":
    main()
