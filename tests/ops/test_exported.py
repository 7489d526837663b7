"""Small models of many architectures, through both of PyTorch's exporters, against PyTorch itself.

Each is exported at one size, and runs at that size and another.
"""

import numpy as np
import pytest

from ops.harness import integers, normal, session

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


class Program(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def hub_model(name, call, **config):
    """The architecture `name`, with random weights."""
    kind = getattr(transformers, name)
    return Program(call, kind(kind.config_class(**config)))


def first(x, model):
    return model(x)[0]


def uncached(x, model):
    return model(x, attention_mask=torch.ones_like(x), use_cache=False)[0]


def translate(x, model):
    return model(input_ids=x, decoder_input_ids=x[:, 1:], use_cache=False)[0]


def recurrent(x, embedding, lstm, gru):
    y, (_, cell) = lstm(embedding(x))
    return gru(y)[0].log_softmax(-1) + cell.mean(0)[:, None]


def diffusion_block(x, down, norm, attention, up):
    time = x.mean((1, 2, 3))[:, None] * torch.exp(-torch.arange(4) / 2)
    h = F.silu(norm(down(x) + torch.cat([time.sin(), time.cos()], 1)[..., None, None]))
    tokens = h.flatten(2).transpose(1, 2)
    query, key, value = attention(tokens)[:, None].chunk(3, -1)
    h = h + F.scaled_dot_product_attention(query, key, value)[:, 0].transpose(1, 2).reshape(h.shape)
    return up(h) + F.interpolate(h, scale_factor=2.0)[:, :3]


def restoration(x, flow, norm, activation):
    h = activation(norm(flow(F.pad(x, (1, 1, 1, 1), mode="reflect"))))
    warped = F.grid_sample(x, h[:, :2].permute(0, 2, 3, 1).tanh(), padding_mode="border", align_corners=True)
    return F.pixel_shuffle(h, 2) + F.interpolate(warped, scale_factor=2.0, mode="bicubic")


def detection_head(x, conv):
    boxes, scores = conv(x).flatten(2).transpose(1, 2).split([4, 2], -1)
    best, where = scores.sigmoid().amax(-1).topk(9)
    centre, size = boxes.gather(1, where[..., None].expand(-1, -1, 4)).chunk(2, -1)
    return torch.cat([centre - size.exp(), centre + size.exp(), best[..., None]], -1)[centre[..., 0] > 0]


def tokens(batch):
    return integers(3, 50, batch, 3 + 2 * batch)


def sentences(batch):
    return integers(3, 50, batch, 7)  # The dynamo exporter fixes the length of a recurrent layer.


def images(batch):
    return normal(batch, 3, 32, 32)


def audio(batch):
    return normal(batch, 150 * batch)


ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = ENCODER | {"vocab_size": 50}
EAGER = {"attn_implementation": "eager"}  # torch.export fails on these models' fused attention.
MODELS = {
    "yolos": (images, lambda: hub_model(
        "YolosForObjectDetection", lambda x, m: m(x).pred_boxes, image_size=[48, 48], patch_size=8, **ENCODER)),
    "segformer": (images, lambda: hub_model(
        "SegformerForSemanticSegmentation", first, num_encoder_blocks=2, depths=[1, 1], sr_ratios=[2, 1],
        hidden_sizes=[8, 16], patch_sizes=[7, 3], strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2],
        decoder_hidden_size=8)),
    "swin": (images, lambda: hub_model(
        "SwinModel", first, **EAGER, image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4)),
    "convnext": (images, lambda: hub_model(
        "ConvNextV2Model", first, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])),
    "wav2vec2": (audio, lambda: hub_model(
        "Wav2Vec2ForCTC", first, conv_dim=[8, 8], conv_stride=[5, 2], conv_kernel=[10, 3], num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, **TEXT)),
    "t5": (tokens, lambda: hub_model(
        "T5ForConditionalGeneration", translate, vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1,
        num_heads=2, **EAGER)),
    "deberta": (tokens, lambda: hub_model(
        "DebertaV2Model", first, relative_attention=True, pos_att_type=["c2p", "p2c"], position_buckets=4, **TEXT)),
    "gpt2": (tokens, lambda: hub_model("GPT2LMHeadModel", uncached, vocab_size=50, n_embd=16, n_layer=1, n_head=2)),
    "llama": (tokens, lambda: hub_model("LlamaForCausalLM", uncached, num_key_value_heads=1, **TEXT)),
    "recurrent": (sentences, lambda: Program(
        recurrent, nn.Embedding(50, 6), nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True),
        nn.GRU(10, 5, batch_first=True))),
    "diffusion": (images, lambda: Program(
        diffusion_block, nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.Linear(8, 24),
        nn.ConvTranspose2d(8, 3, 4, 2, 1))),
    "restoration": (images, lambda: Program(restoration, nn.Conv2d(3, 12, 3), nn.InstanceNorm2d(12), nn.PReLU(12))),
    "detection head": (images, lambda: Program(detection_head, nn.Conv2d(3, 6, 4, 4))),
}  # fmt: skip


@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_pytorch(name, dynamo, tmp_path):
    torch.manual_seed(0)
    example, module, path = MODELS[name][0], MODELS[name][1]().eval(), tmp_path / "model.onnx"
    axes = {0: "batch"} if example in (images, sentences) else {0: "batch", 1: "length"}
    options = {"dynamic_shapes": (axes,), "external_data": False} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(module, (torch.from_numpy(example(2)),), path, input_names=["x"], dynamo=dynamo, **options)
    ours = session(path.read_bytes())
    for x in map(example, (2, 3)):
        expected = module(torch.from_numpy(x)).detach().numpy()
        np.testing.assert_allclose(ours.run(None, {"x": x})[0], expected, atol=2e-5 * np.abs(expected).max())
