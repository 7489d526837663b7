"""Which samples go where. Order is a function of (seed, step); the rest changes only the time spent on padding."""

from __future__ import annotations

import numpy as np

from ferrule.graph import Array

_MOST_CUTS = 256  # Candidates for a micro-batch's end, which bounds the time to choose.


class Order:
    """With `packs`, which say where each starts among the samples, a batch holds so many packs."""

    def __init__(self, samples: Array, batch_size: int, seed: int, packs: Array | None = None) -> None:
        self._packs = None if packs is None else np.split(samples, packs[1:])
        self._samples = samples if packs is None else np.arange(len(packs))
        self._batch_size = batch_size
        self._seed = seed
        self.steps_per_epoch = -(-len(self._samples) // batch_size)
        self._epoch = -1
        self._shuffled = self._samples

    def batch(self, step: int) -> Array:
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffled = shuffled(self._samples, self._seed, epoch + 1)
        chosen = self._shuffled[position * self._batch_size :][: self._batch_size]
        return chosen if self._packs is None else np.concatenate([self._packs[pack] for pack in chosen])


def packed(lengths: Array, most_tokens: int) -> Array:
    """Where each pack of neighbours starts. Its examples still run as rows of their own, so none sees another."""
    starts = []
    room = 0
    for position, length in enumerate(lengths.tolist()):
        if length > room:
            starts.append(position)
            room = most_tokens
        room -= length
    return np.array(starts)


def shuffled(samples: Array, *seeds: int) -> Array:
    """NumPy promises the same numbers in every version only for a bit generator's raw output."""
    return samples[np.argsort(np.random.PCG64(list(seeds)).random_raw(len(samples)), kind="stable")]


def worker_share(lengths: Array, rank: int, workers: int, most_tokens: int, overhead: int) -> Array:
    """Positions of samples with neighbouring lengths, shortest first, that make a fair share of the work.

    Long samples are rarer, and so get more padding. Equal numbers of tokens would leave their worker behind.
    """
    order = np.argsort(lengths, kind="stable")
    if workers == 1:
        return order
    cuts, cost, _ = _cheapest_cuts(lengths[order], most_tokens, overhead, may_pad=True)
    middles = np.interp(np.arange(len(order)) + 0.5, cuts, np.maximum.accumulate(cost))
    return order[np.minimum(middles * workers // cost[-1], workers - 1) == rank]


def _cheapest_cuts(lengths: Array, most_tokens: int, overhead: int, *, may_pad: bool) -> tuple[Array, Array, Array]:
    """The places to cut at; the least cost of all before each; and the cut before each that gives that cost."""
    count = len(lengths)
    stride = 1 if not may_pad or count <= _MOST_CUTS else min(count // _MOST_CUTS, max(most_tokens // lengths[-1], 1))
    cuts = np.array([*range(0, count, stride), count])
    cost = np.zeros(len(cuts))
    previous = np.zeros(len(cuts), int)
    for n in range(1, len(cuts)):
        longest = lengths[cuts[n] - 1]
        first = cuts[n] - max(most_tokens // longest, 1)
        low = min(int(np.searchsorted(cuts, first if may_pad else max(first, lengths.searchsorted(longest)))), n - 1)
        options = cost[low:n] + (cuts[n] - cuts[low:n]) * longest
        previous[n] = low + options.argmin()
        cost[n] = options.min() + overhead
    return cuts, cost, previous


def micro_batches(lengths: Array, most_tokens: int, overhead: int, *, may_pad: bool = True) -> list[slice]:
    """Cut ascending `lengths` so as to run the fewest tokens, where each pass costs `overhead` more."""
    cuts, _, previous = _cheapest_cuts(lengths, most_tokens, overhead, may_pad=may_pad)
    pieces = []
    n = len(cuts) - 1
    while n:
        pieces.append(slice(cuts[previous[n]], cuts[n]))
        n = previous[n]
    return pieces[::-1]
