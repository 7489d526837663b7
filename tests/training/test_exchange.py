"""The exchange between workers on one machine, which are threads here."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from ferrule_ep_training import Trainer
from ferrule_ep_training.cluster import shared_memory
from ferrule_ep_training.cluster.host_exchange import HostExchange
from ferrule_ep_training.step.process_group import PeerLost
from ferrule_ep_training.step.worker import Worker
from training import threads, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")


def in_each(size, work):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, range(size)))


def meet(size):
    meeting = threads.Meeting(size)
    return in_each(size, lambda rank: shared_memory.meet(rank, size, partial(meeting.gather, rank)))


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("halves", [False, True])
def test_parts_are_summed_and_gathered_over_several_rounds(size, halves, rng):
    met = meet(size)
    length = met[0][1].most_bytes // 4 * 3 + 7
    given = rng.normal(size=(size, size, length)).astype(np.float32)

    def work(rank):
        exchange = HostExchange(met[rank][1], rank, size, halves=halves)
        whole = given[rank].flatten()
        exchange.reduce_scatter(whole)
        exchange.all_gather(whole)
        return whole.reshape(size, length), exchange.take_sent_bytes()

    sent = given.astype(ml_dtypes.bfloat16 if halves else np.float32).astype(np.float64)
    sent[range(size), range(size)] = given[range(size), range(size)]
    for whole, count in in_each(size, work):
        np.testing.assert_allclose(whole, sent.sum(0), atol=1e-5)
        assert count == (size - 1) * length * (6 if halves else 8)


def test_items_larger_than_a_pipe_arrive_by_rank():
    met = meet(3)
    items = [bytes([rank]) * 1_000_000 for rank in range(3)]
    assert in_each(3, lambda rank: met[rank][0].gather(items[rank])) == [items] * 3


@pytest.mark.parametrize("lost", [0, 1])
def test_a_worker_that_ends_is_noticed(lost):
    met = meet(2)
    met[lost] = None
    gc.collect()
    channel, transport = met[1 - lost]
    for call in (partial(channel.gather, 1), partial(transport.share, np.zeros(4, np.uint8))):
        with pytest.raises(PeerLost):
            call()


def test_none_shares_memory_if_one_sees_another_process_and_no_file_stays_open(monkeypatch):
    genuine = shared_memory._Address.of
    inodes = iter([1])
    monkeypatch.setattr(shared_memory._Address, "of", lambda x: genuine(x)._replace(inode=next(inodes, genuine(x)[1])))
    gc.collect()
    before = os.listdir("/proc/self/fd")
    assert meet(3) == [None] * 3
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= len(before)


class Sharing(threads.Threads):
    def exchange(self, device):
        self.host = HostExchange(shared_memory.meet(self.rank, self.size, self.gather)[1], self.rank, 3, halves=False)
        return self.host

    def take_sent_bytes(self):
        return self.host.take_sent_bytes()


@pytest.mark.heavy
@pytest.mark.parametrize(("shard", "least", "most"), [("optimizer", 8, 8), ("parameters", 8.1, 12)])
def test_a_steps_traffic_is_the_manuals(shard, least, most, tmp_path, monkeypatch):
    """In bytes for each parameter. A bucket that the backward pass does not read, or still has, is gathered once."""
    threads.replace_ray(monkeypatch)
    monkeypatch.setattr(threads, "Threads", Sharing)
    states = []
    close = Worker.close
    monkeypatch.setattr(Worker, "close", lambda worker: (states.append(worker.state), close(worker)))
    model = tiny.transformer(tmp_path / "model", layers=2)
    settings = {"steps": 3, "batch_size": 3, "eval_steps": 1, "bucket_size": 0.0025, "progress": False}
    rows = Trainer(model, tiny.labelled(), tmp_path / "out", workers=3, shard=shard, **settings).fit().metrics
    (sent,) = {row["sent_bytes"] for row in rows if "loss" in row}
    assert least <= sent / (2 * states[0].parameters.buckets.shard_size) <= most
