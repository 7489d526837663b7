"""Jobs on a cluster of several nodes on this machine. CONTRIBUTING.md says where to run them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from ferrule_ep_training.metrics import read_metrics
from ferrule_ep_training.places import Place
from training import tiny
from training.jobs import SETTINGS, is_alive, stopped, workers_of

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="it signals process groups")]

# It does what each line of its input says, and answers with the process id of that node's raylet.
CLUSTER = """
import os, sys
from ferrule_ep_training.cluster.launch import loopback_only

with loopback_only():
    import ray
    from ray.cluster_utils import Cluster

    del os.environ["NCCL_SOCKET_IFNAME"]
    cluster = Cluster()
    options = {"resources": {"TPU": 0}, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
    soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    cluster.add_node(num_cpus=0, _system_config=soon, **options)
    nodes = []
    print("answer", cluster.address, flush=True)
    for verb, *number in map(str.split, sys.stdin):
        node = nodes[int(*number)] if number else None
        if verb == "add":
            nodes.append(node := cluster.add_node(num_cpus=1, **options))
        elif verb == "kill":
            node.kill_all_processes(check_alive=False)
        else:
            preemption = 2  # Of Ray's reasons to drain a node.
            ray._raylet.GcsClient(address=cluster.address).drain_node(node.node_id, preemption, "a test", 2**62)
        print("answer", *(x.process.pid for x in node.all_processes.get("raylet", ())), flush=True)
    cluster.shutdown()
"""
DATASET = """
import os, sys
from ferrule_ep_training import Settings, Trainer
from ferrule_ep_training.cluster.launch import _PRIVATE, connect

before = dict(os.environ)
with connect(Settings(address=sys.argv[1])):
    import ray.data

    assert not (os.environ.keys() - before.keys()) & _PRIVATE.keys()
    Trainer("model", ray.data.read_csv("data.csv", override_num_blocks=3), "out", **{settings}).fit()
"""


class Nodes:
    """A cluster whose head has no cores, as one that is scaled to zero."""

    def __init__(self, machine):
        self.process = machine.python("-c", CLUSTER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        (self.address,) = self._answer()
        machine.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # The drivers are on this machine too.

    def _answer(self):
        return next(line.split()[1:] for line in self.process.stdout if line.startswith("answer"))

    def ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return [psutil.Process(int(pid)) for pid in self._answer()]


def test_a_killed_worker_is_started_again_and_a_failing_one_tells_why(machine, alone):
    nodes = Nodes(machine)
    raylets = nodes.ask("add") + nodes.ask("add")
    assert machine.finetune("--workers=3", f"--address={nodes.address}", "--cluster-timeout=0").wait(120) == 1
    assert "needs 3 workers" in machine.said

    job = machine.logged("-c", DATASET.format(settings=SETTINGS | {"workers": 2}), nodes.address)
    machine.wait_for_step(job, 30)
    (_,), (worker,) = map(workers_of, raylets)
    assert "NCCL_SOCKET_IFNAME" not in worker.environ()
    worker.kill()
    assert job.wait(300) == 0, machine.said
    assert "A worker died.\nGoing on from step" in machine.said and "from step 0" not in machine.said
    machine.assert_result_is(alone)

    job = machine.finetune("--workers=2", f"--address={nodes.address}", "--overwrite", "--exchange-precision=bfloat16")
    machine.wait_until(job, lambda: (machine.folder / "out/ferrule-checkpoints/job/examples.arrow").exists())
    machine.wait_until(job, lambda: list(machine.folder.glob("out/*/run-*")))
    (run,) = machine.folder.glob("out/*/run-*")
    (run / "step-00000100/.shard-1.safetensors.partial/in the way").mkdir(parents=True)  # Of the second worker alone.
    assert job.wait(120) == 1
    assert "cannot write the checkpoint" in machine.said and "died" not in machine.said
    rounded = tiny.losses(read_metrics(machine.folder / "out/metrics.jsonl"))[:20]
    assert 0 < np.abs(np.subtract(rounded, tiny.losses(alone.metrics)[:20])).max() < 0.01
    nodes.process.communicate(timeout=60)


@pytest.fixture
def bucket(machine, monkeypatch):
    """The URL of a folder on a real S3 server, with {} for a name in it."""
    if (minio := shutil.which("minio")) is None:
        pytest.skip("there is no minio, the S3 server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    secret = os.urandom(8).hex()
    keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": secret, "AWS_EC2_METADATA_DISABLED": "true"}
    machine.environment |= keys
    for name, value in keys.items():
        monkeypatch.setenv(name, value)
    own = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": secret, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    (machine.folder / "store/bucket").mkdir(parents=True)
    command = [minio, "server", "--quiet", "--address", endpoint, machine.folder / "store"]
    machine.started.append(server := psutil.Popen(command, env=own | {"HOME": str(machine.folder)}))
    url = f"s3://bucket/{{}}?endpoint_override={endpoint}&scheme=http&region=us-east-1"

    def is_up():
        with contextlib.suppress(OSError):
            (Place.of(url.format("data")) / "a.csv").write_text((machine.folder / "data.csv").read_text())
            return True

    (machine.folder / "errors.log").touch()
    machine.wait_until(server, is_up)
    return url


def test_a_sharded_job_in_s3_waits_for_nodes_and_outlives_a_preempted_and_a_killed_one(machine, alone, bucket):
    nodes = Nodes(machine)
    machine.environment["RAY_ADDRESS"] = nodes.address
    flags = "--threads=1", "--workers=2", "--min-workers=1", "--shard=parameters"
    job = machine.finetune(*flags, data=bucket.format("data/*.csv"), out=bucket.format("run"))
    out = Place.of(bucket.format("run"))
    machine.wait_until(job, lambda: "Waiting up to" in machine.said)
    with stopped(job):
        raylets = nodes.ask("add") + nodes.ask("add") + nodes.ask("add")

    def busy():
        return [number for number, raylet in enumerate(raylets) if is_alive(raylet) and workers_of(raylet)]

    machine.wait_until(job, lambda: "split over 2 workers" in machine.said)
    nodes.ask(f"drain {busy()[0]}")
    machine.wait_until(job, lambda: "Going on from step" in machine.said)
    assert "about to be taken away" in machine.said and "died" not in machine.said
    assert "from step 0" not in machine.said
    nodes.ask(f"kill {busy()[-1]}")
    assert job.wait(300) == 0, machine.said
    assert "A worker died" in machine.said and "room for 1 of 2 workers" in machine.said
    assert not any(name.startswith("ferrule-checkpoints") for name in out.files())
    out.copy_to(Place.of(machine.folder / "out"))
    machine.assert_result_is(alone)
    nodes.process.communicate(timeout=60)
