"""Workers on Ray. Tensors go through its object store, and only references to them through the rendezvous."""

from __future__ import annotations

import asyncio
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from ferrule.providers import Device, Exchange, assign, move
from ferrule_ep_training.step.process_group import ProcessGroup


class _Rendezvous:
    def __init__(self, size: int) -> None:
        self._size = size
        self._items: dict[int, Any] = {}
        self._round = asyncio.Event()

    async def swap(self, rank: int, items: list[Any]) -> list[Any]:
        """Each worker leaves an item for every worker, and gets those that were left for it."""
        left = self._items
        is_complete = self._round
        left[rank] = items
        if len(left) == self._size:
            self._items = {}
            self._round = asyncio.Event()
            is_complete.set()
        await is_complete.wait()
        return [left[sender][rank] for sender in range(self._size)]


class RayProcessGroup(ProcessGroup):
    def __init__(self, mailbox: Any) -> None:
        super().__init__(self._post, self._is_asked_to_stop)
        context = ray.train.get_context()
        self.rank = context.get_world_rank()
        self.size = context.get_world_size()
        self._mailbox = mailbox
        self._reply = None
        name = f"ferrule-{uuid.uuid4().hex}"
        if self.rank == 0:  # It ends with its owner, so restarted workers meet at a new one.
            here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
            actor: Any = ray.remote(num_cpus=0, label_selector=here)(_Rendezvous)
            actor = actor.options(name=name, max_concurrency=self.size + 1, scheduling_strategy="DEFAULT")
            self._own_rendezvous = actor.remote(self.size)
        self._rendezvous = ray.get_actor(broadcast_from_rank_zero(name))

    def _post(self, event: dict[str, Any]) -> None:
        self._reply = self._mailbox.post.remote(event)

    def _is_asked_to_stop(self) -> bool:
        return self._reply is not None and ray.get(self._reply)

    def swap(self, items: list[Any]) -> list[Any]:
        return ray.get(self._rendezvous.swap.remote(self.rank, items))

    def gather(self, item: Any) -> list[Any]:
        return self.swap([item] * self.size)

    def exchange(self, device: Device | None) -> Exchange | None:
        if self.size == 1:
            return None
        own = device and device.connect(self.rank, self.size, lambda data: self.gather(data)[0])
        return own or _ObjectStoreExchange(self)

    def store(self, folder: Path, write: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory() as local:
            write(Path(local))
            ray.train.report({}, ray.train.Checkpoint.from_directory(local), checkpoint_dir_name=folder.name)
        self.gather(None)


class _ObjectStoreExchange(Exchange):
    def __init__(self, group: RayProcessGroup) -> None:
        self._group = group

    def reduce_scatter(self, whole: Any) -> None:
        group = self._group
        host = move(whole, None)
        parts = host.reshape(group.size, -1)
        sent = [None if rank == group.rank else ray.put(part) for rank, part in enumerate(parts)]
        for part in ray.get([reference for reference in group.swap(sent) if reference is not None]):
            np.add(parts[group.rank], part, out=parts[group.rank])
        if host is not whole:
            assign(whole, host)

    def all_gather(self, whole: Any) -> None:
        group = self._group
        host = move(whole, None)
        parts = host.reshape(group.size, -1)
        references = dict(enumerate(group.gather(ray.put(parts[group.rank]))))
        del references[group.rank]
        for rank, part in zip(references, ray.get(list(references.values())), strict=True):
            parts[rank] = part
        if host is not whole:
            assign(whole, host)
