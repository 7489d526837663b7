"""Each task against the trainer that its users have: transformers', sentence-transformers' or TRL's."""

import contextlib
import runpy

import numpy as np
import pytest

import manual
from ferrule_ep_training import Settings
from ferrule_ep_training.preparation import prepare
from ferrule_ep_training.step.optimizer import learning_rate
from training import pretrained, task_data, tiny

pytestmark = pytest.mark.heavy
torch = pytest.importorskip("torch")
pytest.importorskip("trl")
pytest.importorskip("sentence_transformers")

STEPS = 20
CASES = {
    "texts": ("classification", "distilbert", lambda: tiny.labelled(48)),
    "pairs": ("classification", "bert", task_data.pairs),
    "multi-label": ("multi-label", "distilbert", task_data.multi_label),
    "regression": ("regression", "distilbert", task_data.regression),
    "entities": ("token-classification", "distilbert", task_data.tagged),
    "questions": ("question-answering", "bert", task_data.questions),
    "matches": ("embedding", "distilbert", task_data.matches),
    "hard negatives": ("embedding", "distilbert", task_data.triplets),
    "scored pairs": ("embedding", "distilbert", task_data.scored_pairs),
    "t5": ("seq2seq", "t5", task_data.translations),
    "bart": ("seq2seq", "bart", task_data.translations),
    "completions": ("causal-lm", "llama", task_data.completions),
    "preferences": ("preference", "llama", task_data.preferences),
    "vit": ("image-classification", "vit", None),
    "resnet": ("image-classification", "resnet", None),
}


def mask_padding(model):
    """transformers lets an answer start in the padding, so its loss depends on the longest text of the batch."""
    masks = []
    model.register_forward_pre_hook(lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True)
    model.qa_outputs.register_forward_hook(lambda _, __, scores: scores.masked_fill(masks[-1][..., None] == 0, -1e30))


def keep_statistics(model):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_pre_hook(lambda layer, _: layer.eval() and None)


@pytest.mark.parametrize("case", CASES)
def test_gradients_and_twenty_steps_match(case, folders, tmp_path):
    task, architecture, make = CASES[case]
    rows = make() if make else task_data.images(tmp_path / "images")
    # Small passes cut each batch into several, across which the negatives and the means must still reach.
    settings = Settings(
        task=task, steps=STEPS, batch_size=8, learning_rate=1e-3, dropout=0, eval_share=0, micro_batch_tokens=64
    )
    job = prepare(str(folders[architecture]), rows, None, tmp_path / "job", settings)
    peer = runpy.run_path(manual.ROOT / "benchmarks/peer_trainers.py")["Peer"](job, rows, tmp_path / "peer")
    pretrained.switch_off_dropout(peer.model)
    keep_statistics(peer.model)
    if task == "question-answering":
        mask_padding(peer.model)
    theirs = peer.train()

    examples, order = job.examples(), job.order()
    with contextlib.closing(job.worker()) as worker:
        worker.backward(examples, order.batch(1), 1)
        whole = np.linalg.norm(worker.state.gradients.data)
        assert peer.first_gradients.keys() == worker.state.gradients.views.keys()
        for name, ours in worker.state.gradients.views.items():
            exact = peer.first_gradients[name].numpy() * max(whole, 1)  # They were clipped.
            # The bias of the keys has no effect, so its gradient is all rounding error.
            assert np.linalg.norm(ours - exact) < 1e-4 * max(np.linalg.norm(exact), 1e-3 * whole), name
        ours = [
            worker.update(examples, order.batch(step), step, learning_rate(1e-3, step, STEPS, 0.1, "linear"))[0]
            for step in range(1, STEPS + 1)
        ]
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)
