"""A whole training step in PyTorch eager, and with `accelerate`.

    python benchmarks/torch_step.py                 # a MiniLM-sized encoder
    python benchmarks/torch_step.py --inductor      # also under torch.compile, which needs a C++ compiler
    python benchmarks/torch_step.py --families      # five families in two sizes, with seeded weights

A ratio is the median over steps that take turns. The step's parts are the forward and the backward pass, and PyTorch's
AdamW, which is the same on both sides. With --cpu-time they run on one thread, and other programs matter less.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

import ferrule_ep_training

CLASSES = 77
WARM_STEPS = 2
SIZES = {"small": (256, 2), "large": (512, 2)}  # Width and layers.
FAMILIES = ("bert", "distilbert", "gpt2", "llama", "vit")


def build(family: str, width: int, layers: int, heads: int, batch: int, length: int) -> tuple[torch.nn.Module, dict]:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {{"distilbert": "hidden_dim", "gpt2": "n_inner"}.get(family, "intermediate_size"): 4 * width}
    sizes |= {"num_labels": CLASSES, "problem_type": "single_label_classification"}
    labels = torch.randint(CLASSES, (batch,))
    if family == "vit":
        config = transformers.ViTConfig(image_size=96, **sizes)
        model = transformers.AutoModelForImageClassification.from_config(config)
        return model, {"pixel_values": torch.randn(batch, 3, 96, 96), "labels": labels}
    is_decoder = family in ("gpt2", "llama")
    sizes |= {"vocab_size": 8192, "use_cache": False, "bos_token_id": 1, "eos_token_id": 2} if is_decoder else {}
    config = transformers.AutoConfig.for_model(family, **sizes)
    kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSequenceClassification
    tokens = torch.randint(config.vocab_size, (batch, length))
    feed = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens if is_decoder else labels}
    return kind.from_config(config), feed


def race(title: str, eager: torch.nn.Module, feed: dict, args: argparse.Namespace) -> None:
    clock = time.process_time if args.cpu_time else time.perf_counter
    torch.compiler.reset()
    models = {"eager": eager.train(), "accelerate": ferrule_ep_training.accelerate(copy.deepcopy(eager), strict=True)}
    if args.inductor:
        models["torch.compile"] = torch.compile(copy.deepcopy(eager))
    optimizers = {name: torch.optim.AdamW(model.parameters(), 1e-5) for name, model in models.items()}
    times: dict[str, list[list[float]]] = {name: [] for name in models}
    for _ in range(args.steps + WARM_STEPS):
        for name, model in models.items():
            start = clock()
            loss = model(**feed).loss
            forward = clock()
            loss.backward()
            backward = clock()
            optimizers[name].step()
            optimizers[name].zero_grad()
            times[name].append([forward - start, backward - forward, clock() - backward])
    for name, steps in times.items():
        pairs = list(zip(times["eager"], steps, strict=True))[WARM_STEPS:]
        ratio = statistics.median(sum(a) / sum(b) for a, b in pairs)
        parts = " + ".join(f"{1e3 * statistics.median(part):4.0f}" for part in zip(*steps[WARM_STEPS:], strict=True))
        print(f"{title:17} {name:14} {parts} ms  {ratio:.2f}x  first step {sum(steps[0]):.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--inductor", action="store_true")
    parser.add_argument("--families", nargs="*", choices=FAMILIES)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--cpu-time", action="store_true")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    if args.cpu_time:
        torch.set_num_threads(1)
    if args.families is None:
        race("MiniLM", *build("bert", 384, 6, 12, args.batch, args.length), args)
        return
    for family in args.families or FAMILIES:
        for size in args.sizes:
            width, layers = SIZES[size]
            race(f"{family} {size}", *build(family, width, layers, width // 64, args.batch, args.length), args)


if __name__ == "__main__":
    main()
