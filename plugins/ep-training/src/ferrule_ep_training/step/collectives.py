"""Moves buckets between workers, while the computation goes on."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from ferrule.errors import FerruleError
from ferrule.providers import assign
from ferrule_ep_training.step.optimizer import Optimizer
from ferrule_ep_training.step.process_group import PeerLost, ProcessGroup
from ferrule_ep_training.step.state import Store, TrainingState, host_zeros, view

ALL_GATHER = "ferrule.AllGather"
REDUCE_SCATTER = "ferrule.ReduceScatter"
_MOST_UNDER_WAY = 2  # Whole buckets of gradients that a split state holds while they wait for the network.

Calls: TypeAlias = tuple[tuple[str, str, int], ...]  # Each has an operator, a store's name and a bucket's number.


class Collectives:
    """They run in the order in which they are started, which must be the same in all workers.

    In host memory a thread runs them. A device's own are queued with its other work.
    """

    def __init__(self, group: ProcessGroup, state: TrainingState, optimizer: Optimizer) -> None:
        self._group = group
        self._state = state
        self._optimizer = optimizer
        self._exchange = group.exchange(state.device)
        self._thread = ThreadPoolExecutor(1, "collectives") if state.device is None else None
        self._under_way: deque[Future[Any]] = deque()
        self._unsent = len(state.gradients.buckets.all)
        self._ready: set[int] = set()

    def _start(self, work: Callable[[], Any]) -> Future[Any]:
        if self._thread is not None:
            return self._thread.submit(work)
        done: Future[Any] = Future()
        try:
            done.set_result(work())
        except FerruleError as error:
            raise PeerLost(str(error)) from error
        return done

    def _allocate(self, size: int) -> Any:
        device = self._state.device
        return host_zeros(size) if device is None else device.allocate((size,), np.dtype(np.float32))

    def all_gather(self, store: Store, number: int) -> Future[Any]:
        """The whole bucket. For a split store it is new, and lives as long as the caller holds it."""
        bucket = store.buckets.all[number]

        def gather() -> Any:
            whole = self._allocate(bucket.part * self._group.size) if store.is_split else store.whole(bucket)
            if store.is_split:
                assign(view(whole, store.rank * bucket.part, (bucket.part,)), store.part(bucket))
            if self._exchange is not None:
                self._exchange.all_gather(whole)
            return whole

        return self._start(gather)

    def blank_gradients(self, number: int) -> Any:
        """A whole bucket of zeros, for one pass of a split state."""
        whole = self._allocate(self._state.gradients.buckets.all[number].part * self._group.size)
        if self._state.device is not None:
            self._optimizer.clear(whole)
        return whole

    def reduce_scatter(self, number: int, whole: Any) -> None:
        """Add all workers' `whole` buckets to the gradients of a split state."""
        store = self._state.gradients
        bucket = store.buckets.all[number]

        def scatter() -> None:
            assert self._exchange is not None
            self._exchange.reduce_scatter(whole)
            self._optimizer.add(store.part(bucket), view(whole, store.rank * bucket.part, (bucket.part,)))

        self._under_way.append(self._start(scatter))
        self._wait(_MOST_UNDER_WAY)

    def release(self, number: int) -> None:
        """A bucket of a whole state has all its gradients. They leave from the last to the first, in any worker."""
        store = self._state.gradients
        self._ready.add(number)
        while self._exchange is not None and self._unsent - 1 in self._ready:
            self._unsent -= 1
            work = functools.partial(self._exchange.reduce_scatter, store.whole(store.buckets.all[self._unsent]))
            self._under_way.append(self._start(work))

    def finish_gradients(self) -> None:
        """Returns once this worker's parts hold the sums over all workers."""
        count = len(self._state.gradients.buckets.all)
        for number in range(0 if self._state.is_split else count):
            self.release(number)
        self.take_turn(None)
        self._wait(0)
        self._unsent = count
        self._ready = set()

    def _wait(self, most: int) -> None:
        while len(self._under_way) > most:
            self._under_way.popleft().result()

    def take_turn(self, calls: Calls | None) -> None:
        """Before a pass of a split state. Returns when the others will make its `calls` too.

        Workers may have different numbers and kinds of passes. So each says what it needs next, and stands in for any
        other need that comes first. With None it needs nothing, and returns when that holds for all.
        """
        while self._state.is_split:
            first = next((wanted for wanted in self._group.gather(calls) if wanted is not None), None)
            if first == calls:
                return
            for op, store, number in first or ():
                if op == ALL_GATHER:
                    self.all_gather(getattr(self._state, store), number).result()
                else:
                    self.reduce_scatter(number, self.blank_gradients(number))

    def close(self) -> None:
        """It waits for nothing, since a worker may be closing after a failure."""
        if self._thread is not None:
            self._thread.shutdown(wait=False, cancel_futures=True)
        if self._exchange is not None:
            self._exchange.close()
