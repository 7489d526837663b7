"""Nothing that a user supplied is dropped or reinterpreted in silence."""

import json

import numpy as np
import pandas
import pytest
import tokenizers
from click.testing import CliRunner

from ferrule.cli import main
from ferrule.errors import InvalidArgument
from ferrule.generation.text import TextFiles
from ferrule_ep_training import Settings, Trainer
from ferrule_ep_training.data.encoding import encode_within
from ferrule_ep_training.preparation import prepare
from training import tiny
from training.tiny import rows_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.transformer(tmp_path_factory.mktemp("encoder"))


def written(path, text):
    path.write_text(text, "utf-8")
    return path


def invoke(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


STRAY = 'text\tlabel\nfine\ta\n"Open here\tb\nin between\tb\n27"\ta\nlast\tb\n'


def test_stray_quotes_that_pair_up_stop_the_job_until_a_flag_settles_it(tmp_path):
    path = written(tmp_path / "a.tsv", STRAY)
    with pytest.raises(InvalidArgument, match=r"line 3 opens a quote.*--quoting none"):
        rows_of(path, skip_bad_rows=True)
    assert [row["text"] for row in rows_of(path, quoting="none")] == ["fine", '"Open here', "in between", '27"', "last"]
    assert len(rows_of(path, quoting="standard")) == 3


def test_a_stray_quote_that_stays_open_is_text(tmp_path):
    path = written(
        tmp_path / "a.tsv", 'text\tlabel\n"Open\ta\nnext\tb\n"Good" it is\ta\n"two\nlines"\tb\n"End\ta\nx\tb'
    )
    assert [row["text"] for row in rows_of(path)] == ['"Open', "next", '"Good" it is', "two\nlines", '"End', "x"]


def test_stray_quotes_in_a_csv_are_reported_and_prose_with_commas_is_not(tmp_path):
    with pytest.warns(UserWarning, match="line 3 opens a quote"):
        rows_of(written(tmp_path / "a.csv", STRAY.replace("\t", ",")))
    assert len(rows_of(written(tmp_path / "b.csv", 'text,label\nx,a\n"Dear all, hello\nbye",b\n'))) == 2


def test_skipping_a_row_with_an_open_quote_keeps_those_below(tmp_path):
    with pytest.warns(UserWarning, match="left out: 1"):
        rows = rows_of(written(tmp_path / "a.csv", 'text,label\n"open,a\nx,b\ny,a\n'), skip_bad_rows=True)
    assert [row["text"] for row in rows] == ["x", "y"]


def test_a_table_under_a_title_is_not_taken_for_prose(tmp_path):
    with pytest.warns(UserWarning, match="header is at .* line 2"):
        assert rows_of(written(tmp_path / "a.txt", "May\ntext\tlabel\nx\ta\n")) == [{"text": "x", "label": "a"}]


def test_json_loses_no_row_or_value(tmp_path):
    row = {"text": "x", "label": "a"}
    with pytest.warns(UserWarning, match=r"left out: \['test'\]"):
        assert rows_of(written(tmp_path / "a.json", json.dumps({"train": [row], "test": [row]}))) == [row]
    lines = "\n".join(json.dumps(row | {"examples": extra}) for extra in ([], [{"text": "y", "label": "b"}]))
    assert rows_of(written(tmp_path / "b.jsonl", lines), ignore_column="examples") == [row, row]
    with pytest.raises(InvalidArgument, match="line 1 has the key 'label' twice"):
        rows_of(written(tmp_path / "c.jsonl", '{"text": "x", "label": "a", "label": "b"}'))
    with pytest.raises(InvalidArgument, match="line 1: 'text' is a list"):
        rows_of(written(tmp_path / "d.jsonl", '{"text": ["x", "y"], "label": ["a", "b"]}\n' * 2), task="classification")


@pytest.mark.parametrize("names", [("text", "Text Pair"), ("premise", "hypothesis"), ("sentence1", "sentence2")])
def test_a_pair_is_found_by_its_usual_names(names):
    assert rows_of([{names[0]: "x", names[1]: "y", "label": 1}]) == [{"text": "x", "text_pair": "y", "label": "1"}]


PROSE = ["the cat sat down", "a dog ran off", "猫が座っていました"]


@pytest.mark.parametrize(
    ("row", "flag", "role"),
    [({"text": "x", "label": "a"}, "text-pair", "text_pair"), ({"question": "x", "answer": "y"}, "context", "context")],
)
def test_a_second_text_under_any_name_stops_the_job_until_a_flag_settles_it(row, flag, role):
    data = [row | {"more": text} for text in PROSE]
    with pytest.raises(
        InvalidArgument, match=f"'more' at row 1 holds text.*--{flag}-column more.*--ignore-column more"
    ):
        rows_of(data)
    assert [found[role] for found in rows_of(data, **{f"{role}_column": "more"})] == PROSE
    assert all(role not in found for found in rows_of(data, ignore_column="More"))


def test_other_unused_columns_are_named(tmp_path):
    table = ",text,label,label_text\n0,x,0,out of stock\n1,y,1,on its way\n2,z,0,out of stock\n"
    with pytest.warns(UserWarning, match="not used: 'unnamed column 1', 'label_text'"):
        assert len(rows_of(written(tmp_path / "a.csv", table))) == 3


def test_a_column_that_repeats_a_message_is_no_second_text():
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "a"}] for text in PROSE]
    with pytest.warns(UserWarning, match="not used: 'prompt'"):
        assert rows_of({"prompt": PROSE, "messages": chats}) == [{"messages": chat} for chat in chats]


def test_labels_that_the_first_row_lacks_do_not_make_a_language_model():
    with pytest.raises(InvalidArgument, match="row 1: 'label' is missing"):
        rows_of([{"text": "x"}, {"text": "y", "label": "a"}])


def answers(column, values):
    return [{"prompt": "q", "completion": f"a{n}", column: value} for n, value in enumerate(values)]


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (answers("label", [True, False]), {}),
        (answers("Label", ["TRUE", "FALSE"]), {}),
        (pandas.DataFrame(answers("label", [True, False])), {}),
        (answers("liked", [1, 0]), {"verdict_column": "liked"}),
    ],
)
def test_rejected_answers_are_left_out_and_counted(data, settings):
    with pytest.warns(UserWarning, match="rejects their answer: 1, first at row 2"):
        assert rows_of(data, **settings) == [{"prompt": "q", "completion": "a0"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (answers("label", [1, 0]), "'label' is '1', which may rate the answer.*--verdict-column label"),
        (answers("article", PROSE[:1]), "'article' at row 1 holds text"),
        (answers("rating", [4.5, 1]), "--ignore-column rating"),
        (answers("liked", [True, False]), "may mark rejected answers.*--verdict-column liked"),
        ({"text": "xy", "label": "ab"}, "'text' is a str, but must be a list"),
        (pandas.DataFrame([["x", "y", "a"]], columns=["text", "text", "label"]), "'text' twice"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_remedy(data, message):
    with pytest.raises(InvalidArgument, match=message):
        rows_of(data)


def classes_of(labels, encoder, folder, eval_data=None, **settings):
    data = [{"text": "w1", "label": label} for label in labels]
    job = prepare(str(encoder), data, eval_data, folder, Settings(**settings))
    return job.task(job.network().model).classes.names, job.counts


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1, 2.5, 4], "look like scores, such as '2.5' at row 2"),
        (["0,5", "2,75", "n/a"], "look like scores"),
        (["$4.50", "$12.00"], "look like scores"),
        (["a;b", "c"], "several labels"),
        (["1 3", "2"], "several labels"),
        (["80%", "15%"], "look like scores"),
        (["tax", "rent", "rent, tax"], "several labels, such as 'rent, tax' at row 3"),
        (["a|b", "b|c"], "several labels"),
        (["tax", "rent", "rent tax"], "several labels"),
        (["['a', 'b']", "['c']"], "several labels"),
        ([0, 2, "0,2"], "several labels"),
    ],
)
def test_scores_and_sets_are_classes_only_on_request(labels, message, encoder, tmp_path):
    with pytest.raises(InvalidArgument, match=f"{message}.*--literal-labels"):
        classes_of(labels, encoder, tmp_path / "a", task="classification")
    assert set(classes_of(labels, encoder, tmp_path / "b", literal_labels=True)[0]) == set(map(str, labels))


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([1, 2.5, 4], "regression"),
        (["0,5", "2,75"], "regression"),
        ([1.0, 2.0, 4.0], "classification"),
        (["tax", "rent", "rent, tax"], "multi-label"),
        (["['a', 'b']", "['c']"], "multi-label"),
    ],
)
def test_plain_scores_and_sets_choose_their_task(labels, task, encoder, tmp_path):
    data = [{"text": "w1", "label": label} for label in labels]
    assert prepare(str(encoder), data, None, tmp_path / "a", Settings()).settings.task == task


@pytest.mark.parametrize(
    "labels", [[-1, 1], [-1, 0, 1], [-2, -1, 0, 1, 2], ["Food, drink", "Sci/Tech", "good", "very good"]]
)
def test_real_classes_stay(labels, encoder, tmp_path):
    assert classes_of(labels, encoder, tmp_path / "a") == (list(map(str, labels)), (len(labels), 0))


@pytest.mark.parametrize("labels", [["good", "Good."], ["caf\u00e9", "cafe\u0301"], ["01", "1"]])
def test_two_spellings_of_a_label_are_reported(labels, encoder, tmp_path):
    with pytest.warns(UserWarning, match="are different classes"):
        classes_of(labels, encoder, tmp_path / "a")


@pytest.mark.parametrize(("labels", "mark"), [([0, 1, 2], -1), ([0, 1], -100), (["a", "b"], "N/A"), (["a", "b"], -1.0)])
def test_unlabelled_rows_are_left_out_and_counted(labels, mark, encoder, tmp_path):
    held_out = [{"text": "w1", "label": label} for label in (labels[0], mark)]
    with pytest.warns(UserWarning, match="as unlabelled") as caught:
        found = classes_of([mark, *labels, mark], encoder, tmp_path / "a", held_out)
    assert found == (list(map(str, labels)), (len(labels), 1))
    assert ["2, first at row 1" in str(warning.message) for warning in caught] == [True, False]


def test_the_command_reads_every_file_and_says_what_each_column_is_for(encoder, tmp_path):
    first = written(tmp_path / "a.csv", "id,text,label\n1,w1,x\n2,w2,y\n")
    second = written(tmp_path / "b.jsonl", '{"sentence": "w3", "class": "z"}')
    files = ["--data", first, "--data", second, "--eval-data", first, "--eval-data", second]
    result = invoke("finetune", encoder, *files, "--out", tmp_path / "out", "--steps", 1, "--ignore-column", "id")
    assert f"2 rows of '{first}': 'text' as the text, 'label' as the class; not used: 'id'" in result.stderr
    assert "3 classes ('x', 'y', 'z'): 3 examples to train on, 3 to evaluate on" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out", "nowhere://bucket/x"], "cannot use 'nowhere://bucket/x'"),
        (["--out", "o", "--eval-data", "nowhere://b/a.csv"], "cannot use 'nowhere://b/a.csv'"),
        (["--out", "o", "--out", "p"], "takes one value"),
        (["--out", "o", "--text-column", "a", "--text-column", "b"], "takes one value"),
        (["--out", "o", "--data", "b.txt"], "'b.txt' is plain text, which has no labels"),
    ],
)
def test_a_doubtful_option_stops_the_job_and_writes_nothing(options, message, encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "a.csv", "text,label\nw1,x\nw2,y\n")
    written(tmp_path / "b.txt", "w1 w2")
    result = invoke("finetune", encoder, "--data", "a.csv", *options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert {path.name for path in tmp_path.rglob("*")} <= {"a.csv", "b.txt", "o"}


def pair_tokenizer():
    tokenizer = tiny.word_tokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    return tokenizer


@pytest.mark.parametrize("lengths", [(2, 3), (9, 2), (2, 9), (9, 8), (8, 9), (8, 8)])
def test_a_pair_is_cut_as_the_tokenizer_cuts_it(lengths, tmp_path):
    oracle = pair_tokenizer()
    oracle.save(str(tmp_path / "tokenizer.json"))
    oracle.enable_truncation(9)
    texts = [" ".join(tiny.WORDS[:length]) for length in lengths]
    found = encode_within(TextFiles(tmp_path / "model.onnx"), *texts, 9)
    expected = oracle.encode(*texts)
    assert (found.tokens, found.types, found.is_cut) == (expected.ids, expected.type_ids, sum(lengths) > 7)


def test_a_classifier_of_pairs_learns_which_text_a_word_is_in(tmp_path, rng):
    """The model has no positions, so only the token types tell the two orders apart."""
    body = "a = Gather(words, input_ids) b = Gather(types, token_type_ids) hidden = Mul(a, b)"
    weights = {"words": rng.normal(size=(tiny.VOCABULARY, 8)), "types": rng.normal(size=(2, 8))}
    signature = "(int64[b,n] input_ids, int64[b,n] token_type_ids) => (float[b,n,8] hidden)"
    model = tiny.save_model(tmp_path / "model.onnx", signature, body, weights)
    pair_tokenizer().save(str(tmp_path / "tokenizer.json"))
    data = {"text": ["w1", "w2"], "text_pair": ["w2", "w1"], "label": ["up", "down"]}
    out = tmp_path / "out"
    Trainer(model, data, out, steps=40, learning_rate=0.05, eval_share=0, progress=False).fit()
    assert invoke("classify", out, "w1", "w2", "w2", "w1").stdout.split()[::2] == ["up", "down"]
    assert invoke("classify", out, input="w2\tw1\n").stdout.split()[0] == "down"
    assert "two at a time" in invoke("classify", out, "w1").stderr


def test_a_graphs_own_inputs_keep_their_values_and_other_columns_are_named(tmp_path):
    body = "a = Cast<to=1>(flag) b = Cast<to=1>(count) c = Add(a, b) loss = Mul(c, w)"
    model = tiny.save_model(tmp_path / "m.onnx", "(bool[n] flag, int8[n] count) => (float[n] loss)", body, {"w": [1]})
    data = {"flag": ["False", "true"], "count": [1, 2], "weight": [1, 9]}
    with pytest.warns(UserWarning, match="no inputs of the model: 'weight'"):
        job = prepare(str(model), data, None, tmp_path / "a", Settings(loss="loss"))
    assert job.examples().rows("flag", np.arange(2)).tolist() == [False, True]
    with pytest.raises(InvalidArgument, match=r"row 2: 'count'.*300 does not fit"):
        prepare(str(model), data | {"count": [1, 300]}, None, tmp_path / "b", Settings(loss="loss"))
