"""A plain PyTorch script. One line moves its forward and backward passes to Ferrule."""

import torch
from torch import nn

import ferrule_ep_training

torch.manual_seed(0)
points = torch.randn(2048, 8)
labels = (points[:, 0] * points[:, 1] > 0).long()

model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 2))
model = ferrule_ep_training.accelerate(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

for _ in range(3):
    for x, y in zip(points.split(100), labels.split(100), strict=True):
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(f"final loss {loss.item():.5f}")
