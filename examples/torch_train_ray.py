"""A PyTorch script under Ray Train and DistributedDataParallel. One line moves its passes to Ferrule."""

import tempfile

import ray
import ray.train.torch
import torch
from torch import nn

import ferrule_ep_training


def train() -> None:
    torch.manual_seed(0)
    context = ray.train.get_context()
    points = torch.randn(4096, 8)[context.get_world_rank() :: context.get_world_size()]
    labels = (points[:, 0] * points[:, 1] > 0).long()

    model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 2))
    model = ferrule_ep_training.accelerate(model)
    model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    for _ in range(3):
        for x, y in zip(points.split(100), labels.split(100), strict=True):
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.module.state_dict(), f"{folder}/rank{context.get_world_rank()}.pt")
        ray.train.report({"loss": loss.item()}, ray.train.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as storage:
        trainer = ray.train.torch.TorchTrainer(
            train,
            scaling_config=ray.train.ScalingConfig(num_workers=2),
            run_config=ray.train.RunConfig(storage_path=storage),
        )
        print(f"final loss {trainer.fit().metrics['loss']:.5f}")
