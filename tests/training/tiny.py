"""Small models, a tokenizer and data, made without PyTorch."""

import csv
import json

import numpy as np
import onnx
import tokenizers
from onnx import numpy_helper

WORDS = [f"w{n}" for n in range(40)]
SPECIAL = ["<unk>", "<pad>", "<s>", "</s>", "<user>", "<assistant>", "<system>"]
VOCABULARY, WIDTH = len(WORDS) + len(SPECIAL), 16
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def word_tokenizer():
    vocabulary = {word: n for n, word in enumerate(SPECIAL + WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def save_model(path, signature, body, weights, opset=17):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> tiny {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(x), name) for name, x in weights.items())
    onnx.save(model, path)
    return path


def transformer(folder, *, causal=False, chat=False, layers=1, seed=0):
    """Attention layers with dropout. An encoder gives hidden states; a decoder, logits from its tied embedding."""
    rng, folder = np.random.default_rng(seed), folder
    folder.mkdir(exist_ok=True)
    weights = {"embedding": rng.normal(0, 0.5, (VOCABULARY, WIDTH)), "position": rng.normal(0, 0.5, (32, WIDTH))}
    body = f"""
        zero = Constant<value_int=0>() one = Constant<value_int=1>() axis = Constant<value_ints=[1]>()
        ratio = Constant<value_float=0.1>() low = Constant<value_float=-1e9>()
        shape = Shape(input_ids) length = Gather(shape, one) places = Range(zero, length, one)
        words = Gather(embedding, input_ids) where = Gather(position, places) x0 = Add(words, where)
        real = Cast<to=9>(attention_mask) keys = Unsqueeze(real, axis)
        rows = Unsqueeze(places, axis) past = LessOrEqual(places, rows) seen = And(keys, {"past" if causal else "keys"})
    """
    for n in range(layers):
        weights |= {f"layer{n}.{name}.weight": rng.normal(0, 0.25, (WIDTH, WIDTH)) for name in "qkvo"}
        weights |= {f"layer{n}.norm.weight": np.ones(WIDTH), f"layer{n}.norm.bias": np.zeros(WIDTH)}
        body += " ".join(f'{name}{n} = MatMul(x{n}, "layer{n}.{name}.weight")' for name in "qkv")
        body += f"""
            t{n} = Transpose<perm=[0,2,1]>(k{n}) s{n} = MatMul(q{n}, t{n}) m{n} = Where(seen, s{n}, low)
            p{n} = Softmax(m{n}) d{n} = Dropout(p{n}, ratio) a{n} = MatMul(d{n}, v{n}) h{n} = Tanh(a{n})
            o{n} = MatMul(h{n}, "layer{n}.o.weight") e{n} = Dropout(o{n}, ratio) r{n} = Add(x{n}, e{n})
            x{n + 1} = LayerNormalization(r{n}, "layer{n}.norm.weight", "layer{n}.norm.bias")
        """
    if causal:
        output, body = (
            f"[b,n,{VOCABULARY}] logits",
            f"{body} head = Transpose(embedding) logits = MatMul(x{layers}, head)",
        )
    else:
        output, body = f"[b,n,{WIDTH}] hidden", f"{body} hidden = Identity(x{layers})"
    save_model(
        folder / "model.onnx", f"(int64[b,n] input_ids, int64[b,n] attention_mask) => (float{output})", body, weights
    )
    word_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 32, "pad_token_id": 1}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE * chat}))
    return folder


def labelled(count=97, seed=0):
    """Texts of 2 to 20 words. Half of a text's words come from the five that belong to its class."""
    rng, rows = np.random.default_rng(seed), []
    for n in range(count):
        length = rng.integers(1, 11)
        words = rng.permutation([*rng.integers(15, 40, length), *rng.integers(0, 5, length) + 5 * (n % 3)])
        rows.append({"text": " ".join(WORDS[word] for word in words), "label": ("red", "green", "blue")[n % 3]})
    return rows


def rows_of(data, **settings):
    """As the trainer reads them, without their places."""
    from ferrule_ep_training import Settings
    from ferrule_ep_training.data.rows import RowReader

    rows = RowReader(Settings(**settings)).read(data)
    return [{key: x for key, x in row.items() if key != "place"} for row in rows]


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def lay_out_manual(folder):
    """The models and data that the manual names. A folder wins over a Hugging Face name."""
    for name in ("encoder", "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"):
        (folder / name).mkdir(parents=True)
        transformer(folder / name, causal="gpt" in name)
    write_csv(folder / "train.csv", labelled(30))  # One step in an epoch.
    write_csv(folder / "test.csv", labelled(9, seed=1))
    (folder / "plays.txt").write_text("\n".join(row["text"] for row in labelled()))


def initializers(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def losses(rows):
    return [row["loss"] for row in rows if "loss" in row]


def assert_same_weights(first, second):
    ours, theirs = initializers(first), initializers(second)
    assert ours.keys() == theirs.keys()
    for name, weight in ours.items():
        np.testing.assert_allclose(weight, theirs[name], atol=1e-4, rtol=0, err_msg=name)


def byte_tokenizer():
    """A token for each byte, so that examples decode to exactly the text that was rendered."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
