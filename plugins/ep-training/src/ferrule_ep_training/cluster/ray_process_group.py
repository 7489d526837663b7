"""Workers on Ray. Between nodes, tensors go through its object store."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Mapping
from typing import Any

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from ferrule.graph import Array
from ferrule.providers import Device, Exchange
from ferrule_ep_training.cluster import shared_memory
from ferrule_ep_training.cluster.host_exchange import HostExchange, Transport
from ferrule_ep_training.step.process_group import ProcessGroup

_BYTES_AT_ONCE = 1 << 25  # Over all workers. The object store's pages count as the memory of each that maps them.
_LEAST_BYTES = 1 << 20  # For each worker.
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
    """With `halves`, gradients travel as bfloat16."""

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
        self._channel: shared_memory.Channel | None = None
        self._through_host: HostExchange | None = None
        self._transport: Transport = _ObjectStore(self)
        is_one_node = self.size > 1 and set(self.gather(self.node)) == {self.node}
        if is_one_node and (met := shared_memory.meet(self.rank, self.size, self.gather)):
            self._channel, self._transport = met

    def _post(self, event: dict[str, Any]) -> None:
        self._reply = self._mailbox.post.remote(event)

    def _is_asked_to_stop(self) -> bool:
        return self._reply is not None and ray.get(self._reply)

    def swap(self, items: list[Any], channel: str = "tensors") -> list[Any]:
        return ray.get(self._rendezvous.swap.remote(channel, self.rank, items))

    def gather(self, item: Any) -> list[Any]:
        return self._channel.gather(item) if self._channel else self.swap([item] * self.size, "items")

    def exchange(self, device: Device | None) -> Exchange | None:
        if self.size == 1:
            return None
        own = device and device.connect(self.rank, self.size, lambda data: self.gather(data)[0])
        if own and self._halves and self.rank == 0:
            self.publish({"note": f"{device} exchanges gradients by its own collectives, which are float32"})
        if not own:
            self._through_host = HostExchange(self._transport, self.rank, self.size, halves=self._halves)
        return own or self._through_host

    def take_sent_bytes(self) -> int | None:
        return None if self._through_host is None else self._through_host.take_sent_bytes()


class _ObjectStore(Transport):
    """Only references to the tensors go through the rendezvous."""

    def __init__(self, group: RayProcessGroup) -> None:
        self._group = group
        self.most_bytes = max(_BYTES_AT_ONCE // group.size // _LEAST_BYTES, 1) * _LEAST_BYTES

    def _received(self, references: list[Any]) -> list[Array]:
        found = self._group.swap(references)
        del found[self._group.rank]
        return ray.get(found)

    def deal(self, parts: Mapping[int, Array]) -> list[Array]:
        return self._received([ray.put(parts[rank]) if rank in parts else None for rank in range(self._group.size)])

    def share(self, part: Array) -> list[Array]:
        return self._received([ray.put(part)] * self._group.size)
