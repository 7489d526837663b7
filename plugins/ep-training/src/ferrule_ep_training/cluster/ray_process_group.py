"""Workers on Ray. Tensors go through its object store, and only references to them through the rendezvous."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from ferrule.graph import Array, DType
from ferrule.providers import Device, Exchange, assign, move
from ferrule_ep_training.step.process_group import ProcessGroup

_ELEMENTS_AT_ONCE = 1 << 23  # Over all workers. The object store's pages count as the memory of each that maps them.
_FEWEST_AT_ONCE = 1 << 18  # For each worker.
_CHANNELS = ("items", "tensors")  # Each has its own order, since another thread exchanges the tensors.


class _Rendezvous:
    def __init__(self, size: int) -> None:
        self._size = size
        self._rounds: dict[str, tuple[dict[int, Any], asyncio.Event]] = {}

    async def swap(self, channel: str, rank: int, items: list[Any]) -> list[Any]:
        """Each worker leaves an item for every worker, and gets those that were left for it."""
        left, is_complete = self._rounds.setdefault(channel, ({}, asyncio.Event()))
        left[rank] = items
        if len(left) == self._size:
            del self._rounds[channel]
            is_complete.set()
        await is_complete.wait()
        return [left[sender][rank] for sender in range(self._size)]


class RayProcessGroup(ProcessGroup):
    """With `halves`, gradients travel as bfloat16. Their sums are float32."""

    def __init__(self, mailbox: Any, *, halves: bool) -> None:
        super().__init__(self._post, self._is_asked_to_stop)
        context = ray.train.get_context()
        self.rank = context.get_world_rank()
        self.size = context.get_world_size()
        self.node = ray.get_runtime_context().get_node_id()
        self._mailbox = mailbox
        self._halves = halves
        self._reply = None
        name = f"ferrule-{uuid.uuid4().hex}"
        if self.rank == 0:  # It ends with its owner, so restarted workers meet at a new one.
            actor: Any = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": self.node})(_Rendezvous)
            actor = actor.options(name=name, max_concurrency=len(_CHANNELS) * self.size, scheduling_strategy="DEFAULT")
            self._own_rendezvous = actor.remote(self.size)
        self._rendezvous = ray.get_actor(broadcast_from_rank_zero(name))

    def _post(self, event: dict[str, Any]) -> None:
        self._reply = self._mailbox.post.remote(event)

    def _is_asked_to_stop(self) -> bool:
        return self._reply is not None and ray.get(self._reply)

    def swap(self, items: list[Any], channel: str = "tensors") -> list[Any]:
        return ray.get(self._rendezvous.swap.remote(channel, self.rank, items))

    def gather(self, item: Any) -> list[Any]:
        return self.swap([item] * self.size, "items")

    def exchange(self, device: Device | None) -> Exchange | None:
        if self.size == 1:
            return None
        own = device and device.connect(self.rank, self.size, lambda data: self.gather(data)[0])
        if own and self._halves and self.rank == 0:
            self.publish({"note": f"{device} exchanges gradients by its own collectives, which are float32"})
        return own or _ObjectStoreExchange(self, halves=self._halves)


class _ObjectStoreExchange(Exchange):
    def __init__(self, group: RayProcessGroup, *, halves: bool) -> None:
        self._group = group
        self._halves = halves

    def _rounds(self, whole: Any) -> Iterator[Array]:
        """Each has a stretch of every worker's part, to be changed in place."""
        host = move(whole, None)
        parts = host.reshape(self._group.size, -1)
        step = max(_ELEMENTS_AT_ONCE // len(parts), _FEWEST_AT_ONCE)
        yield from (parts[:, start : start + step] for start in range(0, parts.shape[1], step))
        if host is not whole:
            assign(whole, host)

    def reduce_scatter(self, whole: Any) -> None:
        group = self._group
        dtype = DType.BFLOAT16.numpy if self._halves else np.dtype(np.float32)
        for parts in self._rounds(whole):
            sent = [
                None if rank == group.rank else ray.put(part.astype(dtype, copy=False).view(np.uint8))
                for rank, part in enumerate(parts)
            ]
            for part in ray.get([reference for reference in group.swap(sent) if reference is not None]):
                np.add(parts[group.rank], part.view(dtype), out=parts[group.rank])

    def all_gather(self, whole: Any) -> None:
        group = self._group
        for parts in self._rounds(whole):
            references = dict(enumerate(group.swap([ray.put(parts[group.rank])] * group.size)))
            del references[group.rank]
            for rank, part in zip(references, ray.get(list(references.values())), strict=True):
                parts[rank] = part
