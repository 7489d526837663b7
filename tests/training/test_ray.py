"""Jobs on Ray. Every Python process in them refuses addresses other than loopback, and none may have tried one."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import manual
from ferrule.generation import Generator
from ferrule_ep_training import Trainer, predict
from ferrule_ep_training.metrics import read_metrics
from ferrule_ep_training.places import Place
from training import task_data, tiny

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="it signals process groups")]
psutil = pytest.importorskip("psutil")

# 92 rows are left to train on, so each epoch ends with a batch of 2, which is fewer than 3 workers.
SETTINGS = {"steps": 120, "batch_size": 15, "learning_rate": 0.002, "save_steps": 20}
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


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return Trainer(
        tiny.transformer(folder / "model"), tiny.labelled(), folder / "out", **SETTINGS, progress=False
    ).fit()


class Machine:
    def __init__(self, folder):
        self.folder, self.started = folder, []
        path = [str(Path(__file__).with_name("offline")), os.environ.get("PYTHONPATH")]
        self.environment = {
            key: x for key, x in os.environ.items() if not key.startswith(("RAY_", "AWS_", "NCCL_"))
        } | {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "OUTSIDE_LOG": str(folder / "outside.log"),
            "HOME": str(folder),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
        }

    def python(self, *arguments, **options):
        options |= {"cwd": self.folder, "env": self.environment, "start_new_session": True, "text": True}
        self.started.append(psutil.Popen([sys.executable, *arguments], **options))
        return self.started[-1]

    def finetune(self, *more):
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
        with (self.folder / "errors.log").open("w") as log:
            return self.python(
                "-m", "ferrule", "finetune", "model", "--data=data.csv", "--out=out", *flags, *more, stderr=log
            )

    @property
    def said(self):
        return (self.folder / "errors.log").read_text()

    def wait_for_step(self, job, step):
        deadline = time.monotonic() + 300
        while len(tiny.losses(read_metrics(self.folder / "out/metrics.jsonl"))) < step:
            assert job.poll() is None and time.monotonic() < deadline, self.said
            time.sleep(0.02)

    def assert_result_is(self, expected):
        rows = read_metrics(self.folder / "out/metrics.jsonl")
        np.testing.assert_allclose(tiny.losses(rows), tiny.losses(expected.metrics), atol=1e-4, rtol=0)
        assert rows[-1] == pytest.approx(expected.metrics[-1], abs=1e-4)
        tiny.assert_same_weights(self.folder / "out/model.onnx", expected.model)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def machine(tmp_path):
    tiny.transformer(tmp_path / "model")
    tiny.write_csv(tmp_path / "data.csv", tiny.labelled())
    yield (machine := Machine(tmp_path))
    for process in machine.started:
        if process.poll() is None:
            kill([*process.children(recursive=True), process])
    assert not (tmp_path / "outside.log").exists(), (tmp_path / "outside.log").read_text()


def test_a_job_survives_ctrl_c_and_a_killed_driver_with_other_numbers_of_workers(machine, alone):
    job = machine.finetune("--workers=3", "--bucket-size=0.003")
    machine.wait_for_step(job, 25)
    sockets = [found for process in (job, *job.children(recursive=True)) for found in process.net_connections()]
    assert {found.laddr.ip.removeprefix("::ffff:") for found in sockets} <= {"127.0.0.1", "::1"}
    assert any(found.status == "LISTEN" for found in sockets)
    os.killpg(job.pid, signal.SIGINT)  # As a terminal does.
    assert job.wait(120) == 130, machine.said
    saved = len(tiny.losses(read_metrics(machine.folder / "out/metrics.jsonl")))
    assert f"saved step {saved} of 120" in machine.said

    job = machine.finetune("--workers=2", "--resume")
    machine.wait_for_step(job, saved + 30)
    children = job.children(recursive=True)
    workers = [child for child in children if "RayTrainWorker" in "".join(child.cmdline())]
    job.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    outlived = list(filter(is_alive, workers))
    kill(children)  # Ray's own agents take their time to notice.
    assert len(workers) == 2 and not outlived
    assert f"Resuming from step {saved}" in machine.said

    assert machine.finetune("--resume").wait(120) == 0, machine.said
    assert "Resuming from step" in machine.said
    machine.assert_result_is(alone)


@pytest.mark.parametrize("page", manual.pages(HOME := "training/test_ray.py"))
def test_a_reader_can_follow(machine, page):
    tiny.lay_out_manual(machine.folder)
    code = manual.program(page, HOME, after="assert printed[-1].split()[0] in ('red', 'green', 'blue')")
    with (machine.folder / "errors.log").open("w") as log:
        assert machine.python("-c", code, stderr=log).wait(300) == 0, machine.said


EMBED_AND_PREDICT = """
from ferrule_ep_training import Settings, Trainer, predict
from ferrule_ep_training.cluster.launch import connect

with connect(Settings(workers=2)):
    Trainer("model", "triplets.csv", "out", workers=2, **{settings}).fit()
    predict("out", "texts.csv", "found.parquet", workers=2)
"""


def test_negatives_reach_across_workers_and_ray_data_predicts_in_order(machine):
    folder, settings = machine.folder, {"steps": 6, "batch_size": 15, "learning_rate": 0.002}
    triplets = tiny.write_csv(folder / "triplets.csv", task_data.triplets())
    texts = tiny.write_csv(folder / "texts.csv", tiny.labelled(1500))
    with (folder / "errors.log").open("w") as log:
        job = machine.python("-c", EMBED_AND_PREDICT.format(settings=settings), stderr=log)
    expected = Trainer(folder / "model", triplets, folder / "alone", **settings, progress=False).fit()
    assert job.wait(600) == 0, machine.said
    machine.assert_result_is(expected)
    predict(folder / "out", texts, folder / "alone.parquet", progress=False)
    ours, alone = (pyarrow.parquet.read_table(folder / f"{name}.parquet").to_pydict() for name in ("found", "alone"))
    np.testing.assert_allclose(ours.pop("embedding"), alone.pop("embedding"), atol=1e-5)
    assert ours == alone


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


def workers_of(raylet):
    return [child for child in raylet.children() if "RayTrainWorker" in "".join(child.cmdline())]


def wait_until(holds, job, machine):
    deadline = time.monotonic() + 300
    while not holds():
        assert job.poll() is None and time.monotonic() < deadline, machine.said
        time.sleep(0.05)


def test_a_killed_worker_is_started_again_and_a_failing_one_tells_why(machine, alone):
    nodes = Nodes(machine)
    raylets = nodes.ask("add") + nodes.ask("add")
    assert machine.finetune("--workers=3", f"--address={nodes.address}", "--cluster-timeout=0").wait(120) == 1
    assert "needs 3 workers" in machine.said

    with (machine.folder / "errors.log").open("w") as log:
        job = machine.python("-c", DATASET.format(settings=SETTINGS | {"workers": 2}), nodes.address, stderr=log)
    machine.wait_for_step(job, 30)
    (_,), (worker,) = map(workers_of, raylets)
    assert "NCCL_SOCKET_IFNAME" not in worker.environ()
    worker.kill()
    assert job.wait(300) == 0, machine.said
    assert "A worker died.\nGoing on from step" in machine.said and "from step 0" not in machine.said
    machine.assert_result_is(alone)

    job = machine.finetune("--workers=2", f"--address={nodes.address}", "--overwrite", "--exchange-precision=bfloat16")
    wait_until(lambda: (machine.folder / "out/ferrule-checkpoints/job/examples.arrow").exists(), job, machine)
    wait_until(lambda: list(machine.folder.glob("out/*/run-*")), job, machine)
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
    wait_until(is_up, server, machine)
    return url


def test_a_sharded_job_in_s3_waits_for_nodes_and_outlives_a_preempted_and_a_killed_one(machine, alone, bucket):
    nodes = Nodes(machine)
    machine.environment["RAY_ADDRESS"] = nodes.address
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--data", bucket.format("data/*.csv"), "--out", bucket.format("run"), "--threads=1"]
    flags += ["--workers=2", "--min-workers=1", "--shard=parameters"]
    with (machine.folder / "errors.log").open("w") as log:
        job = machine.python("-m", "ferrule", "finetune", "model", *flags, stderr=log)
    out = Place.of(bucket.format("run"))
    wait_until(lambda: "Waiting up to" in machine.said, job, machine)
    with stopped(job):
        raylets = nodes.ask("add") + nodes.ask("add") + nodes.ask("add")

    def busy():
        return [number for number, raylet in enumerate(raylets) if is_alive(raylet) and workers_of(raylet)]

    wait_until(lambda: "split over 2 workers" in machine.said, job, machine)
    nodes.ask(f"drain {busy()[0]}")
    wait_until(lambda: "Going on from step" in machine.said, job, machine)
    assert "about to be taken away" in machine.said and "died" not in machine.said
    assert "from step 0" not in machine.said
    nodes.ask(f"kill {busy()[-1]}")
    assert job.wait(300) == 0, machine.said
    assert "A worker died" in machine.said and "room for 1 of 2 workers" in machine.said
    assert not any(name.startswith("ferrule-checkpoints") for name in out.files())
    out.copy_to(Place.of(machine.folder / "out"))
    machine.assert_result_is(alone)
    nodes.process.communicate(timeout=60)


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    yield
    process.resume()


SERVE = """
import json, socket, sys, urllib.error, urllib.request
from concurrent.futures import ThreadPoolExecutor
from ferrule_ep_training import Settings
from ferrule_ep_training.cluster.launch import connect

def ask(body):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return json.load(direct.open(f"http://127.0.0.1:{port}", json.dumps(body).encode()))
    except urllib.error.HTTPError as error:
        return json.load(error) | {"status": error.code}

with socket.create_server(("127.0.0.1", 0)) as probe:
    port = probe.getsockname()[1]
with connect(Settings(threads=2)):
    import runpy
    from ray import serve

    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(runpy.run_path(sys.argv[1])["application"]({"model": sys.argv[2]}))
    with ThreadPoolExecutor(8) as pool, open("answers.json", "w") as file:
        json.dump(list(pool.map(ask, json.loads(sys.argv[3]))), file)
    serve.shutdown()
"""


def test_the_example_serves_a_language_model(machine):
    folder = machine.folder / "decoder"
    tiny.transformer(folder, causal=True, chat=True)
    prompts = [row["text"] for row in tiny.labelled()[:6]]
    messages = [{"role": "user", "content": prompts[0]}]
    bodies = [{"prompt": prompt, "max_tokens": 5} for prompt in prompts]
    bodies += [{"messages": messages, "max_tokens": 5}, {"prompt": "a", "top_p": 7}]
    arguments = str(manual.ROOT / "examples/serve.py"), str(folder), json.dumps(bodies)
    assert machine.python("-c", SERVE, *arguments).wait(240) == 0
    *answers, refusal = json.loads((machine.folder / "answers.json").read_text())
    generator = Generator(folder)
    expected = [*generator.generate(prompts, max_tokens=5), generator.chat(messages, max_tokens=5)]
    assert [answer["text"] for answer in answers] == [each.text for each in expected] and any(map(str, expected))
    assert refusal["status"] == 400 and "top_p is 7" in refusal["error"]
