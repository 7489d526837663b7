"""The generator, on a small transformer whose every step a NumPy oracle repeats without a cache."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import log_softmax, softmax

from ferrule.cli import main
from ferrule.errors import Fail, InvalidArgument, NoSuchFile
from ferrule.generation import Generator, decoder
from native import model

tokenizers = pytest.importorskip("tokenizers")

SIZE = 23
TABLE, PLACES, HEAD = (
    np.random.default_rng(n).standard_normal(shape, np.float32)
    for n, shape in enumerate([(SIZE, 16), (600, 16), (16, SIZE)])
)
_BEGIN = """(int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids,
    float[b, 1, p, 16] "past_key_values.0.key", float[b, 1, p, 16] "past_key_values.0.value")
    => (float[b, s, 23] logits, float[b, 1, t, 16] "present.0.key", float[b, 1, t, 16] "present.0.value") {
    e = Gather(table, input_ids) f = Gather(places, position_ids) x = Add(e, f)"""
_CACHES = '"past_key_values.0.key", "past_key_values.0.value"'
_END = "h = Add(a, x) logits = MatMul(h, head) }"
GRAPHS = {
    "in place": f"""{_BEGIN}
        n = ReduceSum<keepdims=0>(attention_mask, one) m = Sub(n, one) last = Cast<to=6>(m)
        shape = Shape(attention_mask) width = Gather(shape, second) total = Cast<to=6>(width)
        a, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1,
            scale=0.05>(x, x, x, {_CACHES}, last, total) {_END}""",
    "growing": f"""{_BEGIN}
        flags = Cast<to=9>(attention_mask) mask = Unsqueeze(flags, middle)
        a, "present.0.key", "present.0.value" = Attention<q_num_heads=1, kv_num_heads=1, is_causal=1, scale=0.05>(
            x, x, x, mask, {_CACHES}) {_END}""",
}
PROMPTS = [[3, 4, 5], [7], [9, 1, 2, 8, 8, 6, 10], [3, 4, 6, 6]]


def oracle_logits(tokens):
    x = TABLE[tokens] + PLACES[: len(tokens)]
    return (softmax(x @ x[-1] * 0.05) @ x + x[-1]) @ HEAD


def greedy(prompt, count, change=lambda tokens, logits: logits):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(change(tokens, oracle_logits(tokens)).argmax()))
    return tokens[len(prompt) :]


def words(tokens):
    return "".join(f" w{token}" for token in tokens)


def save(folder, kind="in place", name="model.onnx"):
    constants = {"table": TABLE, "places": PLACES, "head": HEAD, "one": [1], "second": 1, "middle": [1, 2]}
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(model(GRAPHS[kind], **constants))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(SIZE)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": len(PLACES)}))
    template = "{% for tool in tools or [] %}{{ tool.name }} {% endfor %}"
    (folder / "chat_template.jinja").write_text(template + "{% for turn in messages %}{{ turn.content }} {% endfor %}")
    return folder


@pytest.fixture(scope="module", params=GRAPHS)
def folder(request, tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture
def generator(folder):
    return Generator(folder, max_batch=3)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes = []
    step = decoder.Batch.step
    monkeypatch.setattr(decoder.Batch, "step", lambda batch, new: sizes.append(len(new)) or step(batch, new))
    return sizes


def test_prompts_of_other_lengths_share_steps_and_give_their_own_tokens(generator, batch_sizes):
    found = generator.generate(PROMPTS, max_tokens=9)
    assert [each.tokens for each in found] == [greedy(prompt, 9) for prompt in PROMPTS]
    assert batch_sizes == [1] * 3 + [3] * 8 + [1] * 9


def test_a_long_prompt_is_read_in_pieces_and_outgrows_its_buffer(generator, rng):
    prompt = rng.integers(0, SIZE, 380).tolist()
    assert generator.generate(prompt, max_tokens=12).tokens == greedy(prompt, 12)
    assert generator.generate(prompt[:250], max_tokens=140).tokens == greedy(prompt[:250], 140)


def test_streams_join_and_leave_between_steps(generator, batch_sizes):
    first = generator.stream(PROMPTS[0], max_tokens=12)
    pieces = iter(first)
    shown = [next(pieces) for _ in range(4)]
    dropped = generator.stream(PROMPTS[1])
    second = generator.stream(PROMPTS[2], max_tokens=3)
    next(iter(dropped))
    del dropped
    gc.collect()
    assert second.tokens == greedy(PROMPTS[2], 3)
    assert "".join([*shown, *pieces]) == first.text == words(greedy(PROMPTS[0], 12))
    assert batch_sizes == [1] * 6 + [2] * 2 + [1] * 6


def test_threads_share_a_generator(generator):
    with ThreadPoolExecutor(6) as pool:
        texts = pool.map(lambda n: "".join(generator.stream(PROMPTS[n % 4], max_tokens=2 + n)), range(18))
        assert list(texts) == [words(greedy(PROMPTS[n % 4], 2 + n)) for n in range(18)]


def test_a_chat_reads_only_what_is_new_even_after_an_edit(generator):
    messages = [{"role": "user", "content": "w3 w4 w5"}]
    reply = generator.chat(messages, tools=[{"name": "w9"}], max_tokens=4)
    assert reply.tokens == greedy([9, 3, 4, 5], 4)
    messages += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "w7"}]
    later = generator.chat(messages, tools=[{"name": "w9"}], max_tokens=4)
    assert (later.reused_tokens, later.tokens) == (7, greedy([9, 3, 4, 5, *reply.tokens, 7], 4))
    edited = generator.generate("w9 w3 w8 w8", max_tokens=4)
    assert (edited.reused_tokens, edited.tokens) == (2, greedy([9, 3, 8, 8], 4))


def test_a_stop_text_may_span_tokens_and_is_never_shown(generator):
    whole = words(greedy(PROMPTS[0], 12))
    stop = whole[7:13]
    found = generator.stream(PROMPTS[0], stop=["never", stop], max_tokens=12)
    assert "".join(found) == whole[: whole.index(stop)] and found.finish_reason == "stop"
    assert generator.generate(PROMPTS[0], stop=whole[-3:] + "!", max_tokens=12).text == whole


def test_any_of_several_end_tokens_ends_it(generator):
    tokens = greedy(PROMPTS[0], 12)
    found = generator.generate(PROMPTS[0], end_tokens=[99, tokens[3]])
    assert (found.tokens, found.finish_reason) == (tokens[: tokens.index(tokens[3])], "end")


def test_repetition_penalty_hook_and_log_probabilities(generator):
    def penalised(tokens, logits):
        seen = list(set(tokens))
        logits[seen] *= np.where(logits[seen] < 0, 3, 1 / 3)
        return logits

    assert generator.generate(PROMPTS[0], repetition_penalty=3, max_tokens=9).tokens == greedy(PROMPTS[0], 9, penalised)
    counting = generator.generate("w1", process_logits=lambda tokens, x: np.eye(SIZE)[len(tokens)], max_tokens=3)
    assert counting.tokens == [0, 1, 2]
    (found,) = generator.generate(PROMPTS[0], log_probabilities=2, max_tokens=1).log_probabilities
    right = log_softmax(oracle_logits(PROMPTS[0]))
    assert found == pytest.approx({int(n): right[n] for n in np.argsort(-right)[:2]}, abs=1e-4)


def test_a_seed_repeats_a_text_whatever_shares_its_steps(generator):
    settings = {"temperature": 9.0, "max_tokens": 12}
    alone = generator.generate(PROMPTS[1], seed=1, **settings).tokens
    assert generator.generate(PROMPTS, seed=1, **settings)[1].tokens == alone
    assert generator.generate(PROMPTS[1], seed=2, **settings).tokens != alone


def test_a_beam_as_wide_as_the_vocabulary_finds_the_likeliest_pair(generator):
    for prompt in PROMPTS:
        first = log_softmax(oracle_logits(prompt))
        totals = np.array([first[n] + log_softmax(oracle_logits([*prompt, n])) for n in range(SIZE)])
        assert generator.generate(prompt, beams=SIZE, max_tokens=2).tokens == list(divmod(int(totals.argmax()), SIZE))


def test_a_length_penalty_of_0_compares_whole_scores(generator):
    scores = np.array([-1, -0.7, *[-9] * (SIZE - 2)])  # Ending at once beats two tokens in all, but not for each.
    for penalty in (0, 1):
        generation = generator.stream("w3", beams=2, max_tokens=2, end_tokens=[0], process_logits=lambda *_: scores)
        generation._job.own = {"length_penalty": penalty}
        assert generation.tokens == ([1, 1] if penalty else [])


def test_a_fault_in_one_prompt_spares_the_others(generator):
    hooked = generator.stream(PROMPTS[0], process_logits=lambda tokens, logits: logits / (1 // (2 - len(tokens)) + 1))
    foreign = generator.stream([SIZE])
    waiting = generator.stream("w1", process_logits=lambda *_: generator.generate("w2"))
    assert generator.generate(PROMPTS[1], max_tokens=6).tokens == greedy(PROMPTS[1], 6)
    for generation, error in ((hooked, ZeroDivisionError), (foreign, InvalidArgument), (waiting, Fail)):
        with pytest.raises(error):
            list(generation)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([1] * 600, {}, "has 600 tokens, and the model reads at most 600"),
        ([{"role": "user"}], {}, "Messages go to `chat`"),
        ([1, -1], {}, "a text or a list of tokens"),
        ("w1", {"top_p": 2}, "top_p is 2, but must be a number from 0 to 1"),
        ("w1", {"temperature": float("nan")}, "temperature is nan"),
        ("w1", {"max_tokens": 0}, "max_tokens is 0"),
        ("w1", {"stop": [""]}, "not empty"),
        ("w1", {"stop": None}, "stop is None"),
        ("w1", {"max_new_tokens": 4}, "no setting 'max_new_tokens'. Did you mean 'max_tokens'"),
        ("w1", {"beams": 2, "temperature": 1}, "does not sample"),
    ],
)
def test_bad_input_is_named(generator, prompt, settings, message):
    with pytest.raises(InvalidArgument, match=message):
        generator.generate(prompt, **settings)


def test_the_decoder_is_found_among_other_files(tmp_path):
    with pytest.raises(NoSuchFile, match="holds no ONNX file"):
        Generator(tmp_path)
    save(tmp_path, name="onnx/model_q4.onnx")
    assert Generator(tmp_path).generate([7], max_tokens=3).tokens == greedy([7], 3)
    (tmp_path / "onnx/model_fp16.onnx").write_text("not a model")
    with pytest.raises(InvalidArgument, match=r"several models: 'onnx/model_fp16.onnx', 'onnx/model_q4.onnx'"):
        Generator(tmp_path)
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "onnx/model_q4.onnx"}}}))
    assert Generator(tmp_path).generate([7], max_tokens=3).tokens == greedy([7], 3)


def test_each_line_is_a_turn_of_the_commands_chat(folder):
    result = CliRunner().invoke(main, ["generate", str(folder), "--max-tokens", "2"], input="w3 w4\n\nw7\n")
    first = greedy([3, 4], 2)
    assert result.stdout.splitlines() == [words(first), words(greedy([3, 4, *first, 7], 2))]
