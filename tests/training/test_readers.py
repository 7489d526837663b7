"""Folders, CoNLL, SQuAD's JSON, saved data sets, spreadsheets and TRL's layouts."""

import json

import openpyxl
import pytest

from ferrule.errors import InvalidArgument
from ferrule_ep_training import Settings
from ferrule_ep_training.preparation import prepare
from training import tiny

ROWS = [{"text": "w1 w2", "label": "red"}, {"text": "w3", "label": "blue"}]
SENTENCES = [{"words": ["EU", "rejects", "#"], "tags": ["B-ORG", "O", "O"]}, {"words": ["Kim"], "tags": ["B-PER"]}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conll", "EU\tB-ORG\nrejects\tO\n#\tO\n\t\nKim\tB-PER"),
        ("a.conll", "\ufeffEU B-ORG\r\nrejects  O \r\n# O\r\n\r\n\r\nKim B-PER\r\n"),
        ("train.txt", "-DOCSTART- -X- O\n\nEU NNP B-ORG\nrejects VBZ O\n# SYM O\n\nKim NNP B-PER\n"),
        ("a.iob2", "# id = 1\n1\tEU\tB-ORG\n2\trejects\tO\n3\t#\tO\n\n# id = 2\n1\tKim\tB-PER\n"),
        ("a.tsv", "EU\tB-ORG\nrejects\tO\n#\tO\n\nKim\tB-PER\n"),
        ("a.conll", "Word\tTag\nEU\tB-ORG\nrejects\tO\n#\tO\n\nKim\tB-PER\n"),
        ("train.txt", "EU,B-ORG\nrejects,O\n#,O\n\nKim,B-PER\n"),
        ("train.txt", "EU|NNP|B-ORG\nrejects|VBZ|O\n#|SYM|O\n\nKim|NNP|B-PER\n"),
        ("train.txt", "EU B-ORG 0.9 x\nrejects O 0.8 x\n# O 1 x\n\nKim B-PER 0.7 x\n"),
        ("train.txt", "1\tEU\tB-ORG\t-\n2\trejects\tO\t-\n3\t#\tO\t-\n\n1\tKim\tB-PER\t-\n"),
        ("a.conll", "7;EU;B-ORG\n7;rejects;O\n7;#;O\n;;\n8;Kim;B-PER\n"),
        ("a.csv", "word,tag,note\nEU,B-ORG,\nrejects,O,sic\n#,O,\n,,\nKim,B-PER,\n"),
        ("a.csv", "tokens,ner_tags\n\"['EU', 'rejects', '#']\",['B-ORG' 'O' 'O']\n['Kim'],['B-PER']\n"),
    ],
)
def test_tagged_words_are_read_however_they_are_saved(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode())
    assert tiny.rows_of(tmp_path / name) == SENTENCES


def test_a_word_without_a_tag_is_named_by_its_line(tmp_path):
    (tmp_path / "a.conll").write_text("EU\tB-ORG\n\nKim\tB-PER\nsleeps\n")
    with pytest.raises(InvalidArgument, match="line 4 has 1 columns, but others have 2"):
        tiny.rows_of(tmp_path / "a.conll")


def test_a_title_does_not_turn_tagged_words_into_prose(tmp_path):
    (tmp_path / "a.txt").write_text("My corpus\n" + "Kim\tB-PER\nsleeps\tO\n\n" * 5)
    with pytest.raises(InvalidArgument, match="line 1 has 1 columns, but others have 2"):
        tiny.rows_of(tmp_path / "a.txt")


def test_squad_gives_a_row_for_each_question(tmp_path):
    questions = [
        {"id": "1", "question": "who", "answers": [{"text": "Kim", "answer_start": 4}]},
        {"id": "2", "question": "why", "answers": [], "is_impossible": True},
    ]
    squad = {"version": "v2.0", "data": [{"title": "t", "paragraphs": [{"context": "Ask Kim", "qas": questions}]}]}
    (tmp_path / "a.json").write_text(json.dumps(squad, indent=1))
    assert tiny.rows_of(tmp_path / "a.json", ignore_column="id") == [
        {"text": "who", "text_pair": "Ask Kim", "answers": [("Kim", 4)]},
        {"text": "why", "text_pair": "Ask Kim", "answers": []},
    ]


def test_a_folder_or_a_glob_gives_its_files_in_order(tmp_path):
    (tmp_path / "more").mkdir()
    tiny.write_csv(tmp_path / "a.csv", ROWS[:1])
    (tmp_path / "more/b.jsonl").write_text(json.dumps(ROWS[1]))
    (tmp_path / "README.md").write_text("About the data")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert tiny.rows_of(tmp_path) == tiny.rows_of(f"{tmp_path}/**/[ab].*") == ROWS


def test_a_folders_test_split_is_never_trained_on(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name, count in (("train", 9), ("dev", 4), ("test", 5)):
        tiny.write_csv(data / f"{name}.csv", tiny.labelled(count))
    assert prepare(str(tiny.transformer(tmp_path / "m")), data, None, tmp_path / "job", Settings()).counts == (9, 4)


@pytest.mark.heavy
def test_a_data_set_gives_its_classes_their_names_and_order(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["red", "x", "blue"]))
    data = datasets.Dataset.from_dict({"text": ["w1 w2", "w3"], "label": [0, 2]}, features)
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk(tmp_path / "saved")
    data.to_parquet(tmp_path / "a.parquet")
    for source in (data, tmp_path / "saved", tmp_path / "saved/train", tmp_path / "a.parquet"):
        assert tiny.rows_of(source) == ROWS
    prepare(str(tiny.transformer(tmp_path / "m")), tmp_path / "saved", None, tmp_path / "job", Settings())
    assert list(json.loads((tmp_path / "job/config.json").read_text())["id2label"].values()) == ["red", "x", "blue"]
    tags = datasets.List(datasets.ClassLabel(names=["O", "B-PER"]))
    tagged = datasets.Dataset.from_dict({"tokens": [["Kim"]], "ner_tags": [[1]]}).cast_column("ner_tags", tags)
    assert tiny.rows_of(tagged) == SENTENCES[1:]


def test_a_sheet_is_read_below_its_title_and_one_of_several_is_chosen(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Survey"], [], [None, "Text", "Label"], [None, "w1 w2", 1], [], [None, 17, 2.0]):
        book.active.append(row)
    book.save(path := tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="row 3"):
        assert tiny.rows_of(path) == [{"text": "w1 w2", "label": "1"}, {"text": "17", "label": "2"}]
    other = book.create_sheet("Other")
    for row in (ROWS[0].keys(), *(row.values() for row in ROWS)):
        other.append(list(row))
    book.save(path)
    with pytest.raises(InvalidArgument, match=r"'Sheet', 'Other'\. Choose one with --sheet"):
        tiny.rows_of(path)
    assert tiny.rows_of(path, sheet="Other") == ROWS


@pytest.mark.parametrize(
    "table",
    [
        'text,labels\nw1,"a,b"\nw2,b\nw3,\n',
        "text;tags\nw1;a|b\nw2;b\nw3;\n",
        "text,labels\nw1,\"['a', 'b']\"\nw2,['b']\nw3,[]\n",
        "text,a,b,c\nw1,1,1,0\nw2,0,1,0\nw3,0,0,0\n",
    ],
)
def test_several_labels_are_read_however_they_are_written(table, tmp_path):
    (tmp_path / "a.csv").write_text(table)
    assert [row["label"] for row in tiny.rows_of(tmp_path / "a.csv")] == [["a", "b"], ["b"], []]


def turn(role, content):
    return {"role": role, "content": content}


ASKED, GOOD, BAD = turn("user", "w1"), turn("assistant", "w2"), turn("assistant", "w3")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "w1", "chosen": "w2", "rejected": "w3"},
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"prompt": "w1", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    ],
)
def test_each_of_trls_layouts_of_preferences_gives_the_same_example(row, tmp_path):
    model = tiny.transformer(tmp_path / "model", causal=True, chat=True)
    job = prepare(str(model), [row], None, tmp_path / "job", Settings())
    assert list(job.task(job.network().model).show(job.examples(), 0).values()) == [
        f"<user> w1 </s> <assistant>«{answer} </s>»" for answer in ("w2", "w3")
    ]


def test_a_separator_may_be_a_word(tmp_path):
    (tmp_path / "a.txt").write_text('Kim,B-PER\n,,O\n",",O\n",O\n"1,000",O\n')
    assert tiny.rows_of(tmp_path / "a.txt") == [{"words": ["Kim", ",", ",", '"', "1,000"], "tags": ["B-PER", *"OOOO"]}]
