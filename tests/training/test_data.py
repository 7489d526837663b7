"""Data as people have it."""

import gzip
import json
import tracemalloc

import numpy as np
import pandas
import pytest

from ferrule import errors
from ferrule_ep_training import Settings
from ferrule_ep_training.data.examples import IGNORED
from ferrule_ep_training.data.rows import RowReader
from ferrule_ep_training.preparation import prepare
from training import tiny
from training.tiny import rows_of

ROWS = [{"text": 'café, "au lait"', "label": "1"}, {"text": "two\nlines", "label": "b"}]
CSV = 'text,label\n"café, ""au lait""",1\n"two\nlines",b\n'
LINES = "\n".join(map(json.dumps, ROWS))
FILES = {
    "plain.csv": CSV.encode(),
    "excel.CSV": ("sep=;\n" + CSV.replace('",', '";').replace("text,label", " Text ;CATEGORY")).encode("utf-8-sig"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-16"),
    "gaps.csv": ("\n,\n" + CSV.replace("1\n", "1.0,,\n\n")).encode(),
    "tabs.tsv": CSV.replace('",', '"\t').replace("t,l", "t\tl").encode(),
    "table.txt": CSV.encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "rows.jsonl": (LINES.replace('"1"', "1") + "\n\n").encode(),
    "rows.json": LINES.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "pandas.json": pandas.DataFrame(ROWS).to_json().encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_form_gives_the_same_rows(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert rows_of(tmp_path / name) == ROWS


def test_prose_that_starts_with_the_name_of_a_column_is_still_prose(tmp_path):
    (tmp_path / "a.txt").write_text("Question, my lords, no further\n")
    assert rows_of(tmp_path / "a.txt") == [{"piece": "Question, my lords, no further\n"}]


def test_parquet_frames_and_named_columns(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pandas.DataFrame(ROWS).rename(columns={"text": "Label", "label": "Kind"})
    frame.to_parquet(tmp_path / "rows.parquet")
    for data in (frame, frame.to_dict("list"), tmp_path / "rows.parquet"):
        assert rows_of(data, text_column="label", label_column="kind") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "one, two,c\n", "line 5 has 3 cells, but the header has 2"),
        ("a.csv", CSV + '"open,c\nmore,d\n', "line 5 starts a row with a stray or unclosed quote"),
        ("a.csv", CSV + "words,\n", "line 5: 'label' is empty"),
        ("a.csv", CSV.encode("cp1252"), "line 2 is not utf-8 text.*--encoding"),
        ("a.csv", "hello,a\nbye,b\n", "columns at .* are 'hello', 'a'.*Add a header"),
        ("a.csv", "text,kind\nhello,a\n", "--label-column to classify"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", b"PK\x03\x04", "spreadsheet"),
        ("a.jsonl", LINES + '\n{"text": "cut\n' + LINES, "line 3 is not JSON"),
        ("a.jsonl", LINES + '\n{"text": "a"}', "line 3: 'label' is missing"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "hi"}]}', "line 1: 'messages' has no answer"),
        ("a.json", json.dumps(ROWS)[:-1], "is not JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_named_with_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(errors.InvalidArgument, match=message):
        rows_of(tmp_path / name)


def test_what_is_left_out_or_cut_is_reported(tmp_path):
    (path := tmp_path / "a.csv").write_text("Export of May\n\ntext,label\nw1 w2 w3 w4,a\nw1,\nw2,b\n")
    with pytest.warns(UserWarning) as caught:
        job = prepare(
            str(tiny.transformer(tmp_path / "m")),
            path,
            None,
            tmp_path / "job",
            Settings(skip_bad_rows=True, max_length=3),
        )
    header, skipped, cut = (str(warning.message) for warning in caught)
    assert "line 3" in header and "left out: 1" in skipped and "line 5" in skipped
    assert "cut to 3 tokens: 1" in cut and "line 4" in cut
    assert job.examples().lengths.tolist() == [3, 2]


def targets(data, tmp_path, **settings):
    model = tiny.transformer(tmp_path / "model", causal=True, chat=True)
    examples = prepare(str(model), data, None, tmp_path / "job", Settings(**settings)).examples()
    found = examples.padded("targets", np.arange(len(examples.lengths)), IGNORED)[0]
    return tiny.word_tokenizer().decode(found[found != IGNORED].tolist(), skip_special_tokens=False).split()


def test_only_the_answers_of_a_chat_are_targets(tmp_path):
    turns = zip(["system", "user", "assistant", "user", "assistant"], ["w0", "w1", "w2 w3", "w4", "w5"], strict=True)
    chat = {"messages": [{"role": role, "content": content} for role, content in turns]}
    assert targets([chat], tmp_path) == ["w2", "w3", "</s>", "w5", "</s>"]


def test_each_word_of_a_long_text_is_a_target_once(tmp_path, rng):
    words = rng.choice(tiny.WORDS, 50_000).tolist()
    (path := tmp_path / "a.txt").write_text("\n" * 40 + " ".join(words))
    assert targets(path, tmp_path, max_length=30) == words[1:]


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_file_is_streamed(name, tmp_path):
    rows = [{"text": "word " * 2000, "label": "a"}] * 2000
    (tmp_path / name).write_text(json.dumps(rows)) if name == "a.json" else tiny.write_csv(tmp_path / name, rows)
    tracemalloc.start()
    try:
        assert sum(1 for _ in RowReader(Settings()).read(tmp_path / name)) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 3
    finally:
        tracemalloc.stop()
