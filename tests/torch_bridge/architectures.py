"""Small models of each kind, and batches for them."""

import torch
import transformers as hf
from torch import nn

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
SMALL["problem_type"] = "single_label_classification"  # Or the first call would set it, and change the graph.


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 8, 3, 2, groups=2, bias=False), nn.BatchNorm2d(8), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
            *(nn.Flatten(), nn.Linear(8, 2)),
        )

    def forward(self, pixel_values, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(pixel_values), labels)}


def bert(dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return hf.BertForSequenceClassification(hf.BertConfig(vocab_size=50, **rates, **SMALL))


def gpt2():
    rates = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, **rates))


BUILDERS = {
    "bert": bert,
    "gpt2": gpt2,
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50, num_key_value_heads=2, **SMALL)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, **SMALL)),
    "convnet": ConvNet,
}


def batch(name, step):
    random, size, length = torch.Generator().manual_seed(step), 4 + step % 3, 4 + step % 7
    labels = torch.randint(2, (size,), generator=random)
    if name in ("vit", "convnet"):
        return {"pixel_values": torch.randn(size, 3, 16, 16, generator=random), "labels": labels}
    tokens, mask = torch.randint(50, (size, length), generator=random), torch.ones(size, length, dtype=torch.int64)
    mask[0, -2:] = 0
    labels = labels if name == "bert" else tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def train(model, name, steps=20):
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3), []
    for step in range(steps):
        loss = model(**batch(name, step))["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
