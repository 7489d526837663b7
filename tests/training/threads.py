"""Workers as threads of this process, which start far faster than Ray's."""

import threading
from concurrent.futures import ThreadPoolExecutor

from ferrule.providers import Exchange, assign, move
from ferrule_ep_training import Trainer, loop
from ferrule_ep_training.step.process_group import ProcessGroup


class Meeting:
    def __init__(self, size):
        self.barrier = threading.Barrier(size, timeout=120)
        self.items = [None] * size

    def gather(self, rank, item):
        self.items[rank] = item
        self.barrier.wait()
        found = list(self.items)
        self.barrier.wait()
        return found


class Threads(ProcessGroup, Exchange):
    def __init__(self, rank, meetings, publish, is_stopping):
        super().__init__(publish, is_stopping)
        self.rank = rank
        self.size = len(meetings[0].items)
        self.meetings = meetings

    def gather(self, item):
        return self.meetings[0].gather(self.rank, item)

    def exchange(self, device):
        return self if self.size > 1 else None

    def _parts(self, op, whole):
        found = self.meetings[1].gather(self.rank, ((op, whole.shape), move(whole, None).reshape(self.size, -1).copy()))
        assert len({call for call, _ in found}) == 1
        return [parts for _, parts in found]

    def reduce_scatter(self, whole):
        total = sum(self._parts("reduce_scatter", whole))
        total[[rank != self.rank for rank in range(self.size)]] = float("nan")
        assign(whole, total.ravel())

    def all_gather(self, whole):
        found = self._parts("all_gather", whole)
        total = found[0].copy()
        for rank, parts in enumerate(found):
            total[rank] = parts[rank]
        assign(whole, total.ravel())


def run(job, checkpoints, log, show, is_stopping):
    meetings = [Meeting(job.settings.workers) for _ in range(2)]

    def work(rank):
        try:
            loop.train(job.with_settings(threads=1), checkpoints, log, Threads(rank, meetings, show, is_stopping))
        except threading.BrokenBarrierError:
            pass  # Another worker has the cause.
        except BaseException:
            for meeting in meetings:
                meeting.barrier.abort()
            raise

    with ThreadPoolExecutor(job.settings.workers) as pool:
        list(pool.map(work, range(job.settings.workers)))


def replace_ray(monkeypatch):
    monkeypatch.setattr(Trainer, "_launcher", lambda self, stack: run)
