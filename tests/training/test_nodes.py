"""Jobs on a cluster of several nodes on this machine. CONTRIBUTING.md says where to run them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from ferrule_ep_training.metrics import read_metrics
from ferrule_ep_training.places import Place
from training import tiny
from training.jobs import FLAGS, SETTINGS, is_alive, stopped, workers_of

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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def bucket(machine, monkeypatch):
    """The URL of a folder on a real S3 server, with {} for a name in it."""
    if (minio := shutil.which("minio")) is None:
        pytest.skip("there is no minio, the S3 server")
    endpoint = f"127.0.0.1:{free_port()}"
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


# A head with Ray's job server, and its autoscaler, whose nodes are processes of this machine.
AUTOSCALING_HEAD = """
import json, os, sys

COMMANDS = "initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"
HEAD_ID = "f" * 51 + "0" * 5
os.environ |= {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
os.environ |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
from ray._private import services
from ray.cluster_utils import Cluster

def start_with_job_server_alone(command, kind, start=services.start_ray_process, **options):
    # The module for usage statistics would contact outside addresses.
    modules = ["--modules-to-load=JobHead,NodeHead"] if kind == "dashboard" else []
    return start([*command, *modules], kind, **options)

services.start_ray_process = start_with_job_server_alone
port, job_port = map(int, sys.argv[1:])
worker = {"resources": {"CPU": 1, "TPU": 0, "object_store_memory": 150 << 20}, "min_workers": 0, "max_workers": 2}
kinds = {"ray.head.default": {"resources": {"CPU": 0}, "max_workers": 0}, "worker": worker}
provider = {"type": "external", "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"}
provider |= {"gcs_address": f"127.0.0.1:{port}", "head_node_id": HEAD_ID}
provider |= dict.fromkeys(["launch_multiple", "use_node_id_as_ip", "disable_node_updaters"], True)
with open("autoscaling.json", "w") as file:
    json.dump({
        "cluster_name": "test", "max_workers": 2, "idle_timeout_minutes": 5, "auth": {}, "file_mounts": {},
        "cluster_synced_files": [],
        "provider": provider | {"disable_launch_config_check": True}, "head_node_type": "ray.head.default",
        "available_node_types": {name: kind | {"node_config": {}} for name, kind in kinds.items()},
    } | {f"{when}_commands": [] for when in COMMANDS}, file)
Cluster().add_node(
    num_cpus=0, resources={"TPU": 0}, node_ip_address="127.0.0.1", gcs_server_port=port,
    autoscaling_config="autoscaling.json", include_dashboard=True, dashboard_host="127.0.0.1", dashboard_port=job_port,
)
print("ready", flush=True)
sys.stdin.read()
"""


def test_a_submitted_job_scales_a_cluster_up_from_zero_and_resumes_after_ray_job_stop(machine, alone, bucket):
    machine.environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    machine.environment["RAY_JOB_STOP_WAIT_TIME_S"] = "120"
    machine.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    ports = str(free_port()), str(free_port())
    head = machine.python("-c", AUTOSCALING_HEAD, *ports, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert "ready\n" in head.stdout
    flags = [
        *FLAGS,
        f"--data={bucket.format('data/a.csv')}",
        f"--out={bucket.format('run')}",
        "--workers=2",
        "--resume",
    ]
    out = Place.of(bucket.format("run"))

    def ray_job(verb, *arguments):
        return "-m", "ray.scripts.scripts", "job", verb, f"--address=http://127.0.0.1:{ports[1]}", *arguments

    def submit(name):
        command = ray_job("submit", f"--submission-id={name}", "--", "ferrule", "finetune", "model", *flags)
        with (machine.folder / "errors.log").open("w") as log:
            return machine.python("-u", *command, stdout=log, stderr=log)

    job = submit("first")
    machine.wait_until(job, lambda: any(name.endswith("checkpoint.json") for name in out.files()))
    with stopped(*workers_of(head)):
        stop = machine.python(*ray_job("stop", "first"))
        machine.wait_until(job, lambda: "Saving after this step" in machine.said)
        time.sleep(1)  # The driver passes it on.
    assert stop.wait(120) == 0
    job.wait(120)
    assert "Stopped, and saved step" in machine.said

    assert submit("second").wait(300) == 0, machine.said
    assert "Resuming from step" in machine.said
    out.copy_to(Place.of(machine.folder / "out"))
    machine.assert_result_is(alone)
