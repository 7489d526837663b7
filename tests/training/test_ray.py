"""Jobs on Ray. Every Python process in them refuses addresses other than loopback, and none may have tried one."""

import json
import os
import signal
import sys
import time

import numpy as np
import pyarrow.parquet
import pytest

import manual
from ferrule.generation import Generator
from ferrule_ep_training import Trainer, predict
from ferrule_ep_training.metrics import read_metrics
from training import task_data, tiny
from training.jobs import is_alive, kill, stopped, workers_of

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(sys.platform != "linux", reason="it signals process groups")]


def shares_memory(worker):
    return any("memfd:ferrule" in found.path for found in worker.memory_maps())


def stop_by_signal(machine, job, number):
    """To its whole group, as a terminal and `timeout` do. Returns the step that was saved."""
    with stopped(*workers_of(job)):
        os.killpg(job.pid, number)
        machine.wait_until(job, lambda: "Saving after this step" in machine.said)
        time.sleep(1)  # The driver passes it on.
    assert job.wait(120) == 130, machine.said
    saved = len(tiny.losses(read_metrics(machine.folder / "out/metrics.jsonl")))
    assert f"saved step {saved} of 120" in machine.said
    return saved


def test_a_job_survives_signals_and_killed_processes_with_other_numbers_of_workers(machine, alone):
    (deep := machine.folder / ("deep" * 20)).mkdir()
    machine.environment["TMPDIR"] = str(deep)
    job = machine.finetune("--workers=2", "--bucket-size=0.003")
    machine.wait_for_step(job, 5)
    with stopped(*(workers := workers_of(job))):
        sockets = [found for process in (job, *job.children(recursive=True)) for found in process.net_connections()]
        assert len(workers) == 2 and all(map(shares_memory, workers))
    assert {found.laddr.ip.removeprefix("::ffff:") for found in sockets} <= {"127.0.0.1", "::1"}
    assert any(found.status == "LISTEN" for found in sockets)
    saved = stop_by_signal(machine, job, signal.SIGINT)

    job = machine.finetune("--workers=2", "--resume", "--shard=parameters")
    machine.wait_for_step(job, saved + 5)
    workers_of(job)[1].kill()
    machine.wait_until(job, lambda: "A worker died" in machine.said and "Going on from step" in machine.said)
    assert f"Resuming from step {saved}" in machine.said
    saved = stop_by_signal(machine, job, signal.SIGTERM)

    machine.environment["WITHOUT_MEMFD"] = "1"
    job = machine.finetune("--workers=3", "--resume")
    machine.wait_for_step(job, saved + 25)
    children = job.children(recursive=True)
    workers = workers_of(job)
    assert not any(map(shares_memory, workers))
    job.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    outlived = list(filter(is_alive, workers))
    kill(children)  # Ray's own agents take their time to notice.
    assert len(workers) == 3 and not outlived

    assert machine.finetune("--resume").wait(120) == 0, machine.said
    assert "Resuming from step" in machine.said
    machine.assert_result_is(alone)


@pytest.mark.parametrize("page", manual.pages(HOME := "training/test_ray.py"))
def test_a_reader_can_follow(machine, page):
    tiny.lay_out_manual(machine.folder)
    code = manual.program(page, HOME, after="assert printed[-1].split()[0] in ('red', 'green', 'blue')")
    assert machine.logged("-c", code).wait(300) == 0, machine.said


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
    job = machine.logged("-c", EMBED_AND_PREDICT.format(settings=settings))
    expected = Trainer(folder / "model", triplets, folder / "alone", **settings, progress=False).fit()
    assert job.wait(600) == 0, machine.said
    machine.assert_result_is(expected)
    predict(folder / "out", texts, folder / "alone.parquet", progress=False)
    ours, alone = (pyarrow.parquet.read_table(folder / f"{name}.parquet").to_pydict() for name in ("found", "alone"))
    np.testing.assert_allclose(ours.pop("embedding"), alone.pop("embedding"), atol=1e-5)
    assert ours == alone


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
