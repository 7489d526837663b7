import copy
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from ferrule.errors import InvalidArgument
from ferrule.errors import NotImplemented as Unsupported
from ferrule_ep_training import accelerate
from ferrule_ep_training.torch_bridge.backend import CaptureWarning
from ferrule_ep_training.torch_bridge.piece import Piece
from torch_bridge.architectures import BUILDERS, batch, bert, train

pytestmark = pytest.mark.heavy
EXAMPLES = Path(__file__).parents[2] / "examples"
F = nn.functional
# Ray's defaults would listen on the network, and ask cloud metadata services where it runs.
UNDER_PRIVATE_RAY = """
import os, runpy, sys
from ferrule_ep_training.cluster.launch import loopback_only
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
with loopback_only():
    import ray
    ray.init("local", num_cpus=2, include_dashboard=False, resources={"TPU": 0})
    runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.fixture
def pieces(monkeypatch):
    made, start = [], Piece.__init__
    monkeypatch.setattr(Piece, "__init__", lambda self, *args: (start(self, *args), made.append(self))[0])
    return made


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", BUILDERS)
def test_twenty_steps_match_pytorch_and_new_sizes_capture_nothing(name, pieces):
    model = BUILDERS[name]().train()
    plain = copy.deepcopy(model)
    np.testing.assert_allclose(train(accelerate(model, strict=True), name), train(plain, name), atol=1e-3, rtol=0)
    assert len(pieces) == 1
    assert model.state_dict().keys() == plain.state_dict().keys()
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), atol=1e-4, rtol=1e-4)
    if name in ("bert", "convnet"):
        with torch.no_grad():
            ours, theirs = (m.eval()(**batch(name, 99)) for m in (model, plain))
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours["loss"], theirs["loss"], atol=1e-3, rtol=0)


@torch.no_grad()
def frozen_exp(x):
    return x.exp()


FUNCTIONS = {
    "slices": lambda x: torch.cat([x[:, 1::2], x[:, -1:].tanh(), x.split([2, 3], 1)[1]], 1) * x[-1, 0],
    "indexing": lambda x: (
        x[None, :, :, None][:, torch.tensor([0, 1]), torch.tensor([2, 1])] + x[torch.arange(2), 3, None]
    ),
    "in place": lambda x: x.clone().index_put_((torch.tensor([0]),), torch.tensor(1.0)).mul_(x),
    "assignment": lambda x: (lambda y: (y[:, 1:3].copy_(x[:, :2] ** 2), y)[1])(x * 2),
    "detach": lambda x: x * x.detach() + frozen_exp(x),
    "statistics": lambda x: x.var(1, keepdim=True) + x.amax(0) + x.mean() + (x > 0.5).sum() + x.cumsum(1),
    "activations": lambda x: (
        F.leaky_relu(x) + F.gelu(x, approximate="tanh") + F.softplus(x) + F.relu6(x * 5) + F.elu(x)
    ),
    "norms": lambda x: F.group_norm(x[:, None], 1)[:, 0] + F.layer_norm(x, (5,)) + F.normalize(x) + x.log_softmax(0),
    "padding": lambda x: F.pad(x, (1, -1), value=2.0).repeat(2, 1).tril() / x.shape[0],
    "a view of a transposed result": lambda x: (x.t().abs() + 1).digamma().t().view(-1) * 2,
    "strides of a slice": lambda x: (x * 2)[:, 1:].as_strided((2, 2), (5, 2), 1) + 1,
    "padded embedding": lambda x: F.embedding(torch.tensor([0, 1, 1]), x, padding_idx=1),
}


@pytest.mark.filterwarnings("ignore::ferrule_ep_training.torch_bridge.backend.CaptureWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_match(name, pieces):
    fast = accelerate(Function(FUNCTIONS[name]))
    for rows in (3, 4):
        x = torch.randn(rows, 5, requires_grad=True)
        ours, theirs = fast(x), FUNCTIONS[name](x)
        weights = torch.randn_like(theirs)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, weights) for y in (ours, theirs)))
    assert pieces


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_under_autocast_it_is_as_near_to_float32_as_pytorch_is(name, pieces):
    model = BUILDERS[name]().train()
    plain = copy.deepcopy(model)
    accelerate(model, strict=True)

    def gradients(module, step, *, narrows):
        with torch.autocast("cpu", torch.bfloat16, enabled=narrows):
            result = module(**batch(name, step))
        assert result.logits.dtype == (torch.bfloat16 if narrows else torch.float32)
        return torch.cat([x.flatten() for x in torch.autograd.grad(result.loss, list(module.parameters()))])

    for step in range(2):
        exact = gradients(plain, step, narrows=False)
        ours, theirs = ((gradients(module, step, narrows=True) - exact).norm() for module in (model, plain))
        assert ours < 2 * theirs
    assert len(pieces) == 1


def test_checkpointed_layers_are_captured_and_save_less(pieces):
    model = BUILDERS["llama"]().train()
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    sizes = []
    for module in (accelerate(model, strict=True), accelerate(plain, strict=True)):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: (saved.append(x), x)[1], lambda x: x):
            loss = module(**batch("llama", 0), use_cache=False).loss
        loss.backward()
        sizes.append(sum(x.nbytes for x in saved[pieces[-1].tensor_count :]))
    assert len(pieces) == 2 and sizes[0] < sizes[1] / 2
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)), atol=1e-6, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::ferrule_ep_training.torch_bridge.backend.CaptureWarning")
def test_a_region_that_opts_out_of_autocast_stays_float32():
    def function(x):
        with torch.autocast("cpu", enabled=False):
            exact = torch.addbmm(x, x[None], x[None])  # PyTorch runs this one, and autocast would narrow it.
        return exact, x @ x

    x = torch.randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(accelerate(Function(function))(x), function(x))


def test_two_forward_passes_before_one_backward_pass():
    model = BUILDERS["convnet"]()
    plain = copy.deepcopy(model)
    for m in (accelerate(model), plain):
        (m(**batch("convnet", 0))["loss"] + 2 * m(**batch("convnet", 1))["loss"]).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)), atol=1e-5, rtol=1e-3)


def test_any_outputs_may_reach_the_loss():
    def function(pair):
        hidden = pair[0].tanh()
        return hidden, hidden.clone(), (hidden * pair[1]).softmax(1), pair[1].exp()

    fast = accelerate(Function(function), strict=True)
    pair = [torch.randn(3, 5, requires_grad=True) for _ in range(2)]
    for used in ([0], [1], [3], [1, 2], [0, 1, 2, 3], [0]):
        losses = (sum(outputs[n].square().sum() * (n + 1) for n in used) for outputs in (fast(pair), function(pair)))
        ours, theirs = losses
        expected = torch.autograd.grad(theirs, pair, materialize_grads=True)
        torch.testing.assert_close(torch.autograd.grad(ours, pair), expected)


def test_an_input_that_changed_before_the_backward_pass_is_refused():
    x = torch.randn(3, 5, requires_grad=True) * 1
    y = accelerate(Function(lambda x: x.t().sin()), strict=True)(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_dropout_follows_pytorchs_seed_and_its_gradient_the_same_mask():
    model, x = accelerate(nn.Dropout(0.25), strict=True), torch.ones(200, 300, requires_grad=True)
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        y = model(x)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
        masks.append(y == 0)
    assert masks[0].equal(masks[1])
    assert abs(masks[0].float().mean() - 0.25) < 0.01
    assert abs((masks[0] & masks[2]).float().mean() - 0.25**2) < 0.01
    assert model.eval()(x).equal(x)


def test_a_copy_uses_its_own_weights():
    model, x, stream = accelerate(nn.Linear(3, 2)), torch.randn(4, 3), io.BytesIO()
    model(x)
    torch.save(model, stream)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)):
        nn.init.zeros_(twin.weight)
        torch.testing.assert_close(twin(x), twin.bias.expand(4, 2))


def test_torch_compile_finds_the_back_end_by_name(pieces):
    model = bert().train()
    plain = copy.deepcopy(model)
    compiled = torch.compile(model, backend="ferrule")
    np.testing.assert_allclose(train(compiled, "bert", 4), train(plain, "bert", 4), atol=1e-3, rtol=0)
    assert pieces


def test_what_cannot_be_captured_is_named_and_runs_in_pytorch(pieces):
    def build():
        return nn.Sequential(nn.Tanh(), Function(lambda x: torch.digamma(x + 2)), nn.Sigmoid())

    x = torch.randn(3, 4, requires_grad=True)
    with pytest.warns(
        CaptureWarning, match=r"aten.digamma.default in 1 \(Function\), .*test_accelerate.py:\d+"
    ) as seen:
        y = accelerate(build())(x)
    assert len([w for w in seen if w.category is CaptureWarning]) == 1
    assert len(pieces) >= 2
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, build()(x))))
    with pytest.raises(Unsupported, match="digamma"):
        accelerate(build(), strict=True)(x)


def test_a_branch_on_data_is_reported_with_its_line():
    model = accelerate(Function(lambda x: x.exp() if x.sum() > 0 else -x))
    with pytest.warns(CaptureWarning, match=r"test_accelerate.py:\d+: Data.dependent"):
        torch.testing.assert_close(model(torch.ones(3)), torch.ones(3).exp())
    torch.testing.assert_close(model(-torch.ones(3)), torch.ones(3))


@pytest.mark.parametrize("token", [5, -1])
def test_a_token_outside_the_table_is_an_error(token):
    with pytest.raises(InvalidArgument, match="axis of size 5"):
        accelerate(nn.Embedding(5, 2))(torch.tensor([0, token]))


def test_lora_inside_the_hugging_face_trainer(tmp_path, pieces):
    peft = pytest.importorskip("peft")
    rows = [{name: x[n] for name, x in batch("bert", 2).items()} for n in range(6)]
    plain = peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=2))
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=3, gradient_accumulation_steps=2, max_steps=4, learning_rate=1e-2,
        report_to=[], use_cpu=True, save_strategy="no",
    )  # fmt: skip
    model = accelerate(copy.deepcopy(plain), strict=True)
    losses = [transformers.Trainer(m, arguments, train_dataset=rows).train().training_loss for m in (model, plain)]
    assert pieces
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


@pytest.mark.parametrize("script", ["torch_train.py", "torch_train_ray.py"])
def test_an_example_learns_as_it_does_without_the_line(script, tmp_path):
    lines = (EXAMPLES / script).read_text().splitlines()
    (tmp_path / script).write_text("\n".join(line for line in lines if ".accelerate(" not in line))
    assert sum(".accelerate(" in line for line in lines) == 1
    command = [sys.executable, "-c", UNDER_PRIVATE_RAY] if "ray" in script else [sys.executable]
    options = {"check": True, "capture_output": True, "text": True, "timeout": 400}
    outputs = [subprocess.run([*command, folder / script], **options).stdout for folder in (EXAMPLES, tmp_path)]
    ours, theirs = (float(output.rpartition("final loss ")[2].split()[0]) for output in outputs)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 0.3
