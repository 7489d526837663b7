"""Chat templates of our own, each with a feature of public ones, against transformers."""

import json
import warnings

import numpy as np
import pytest

from ferrule.errors import InvalidArgument
from ferrule.formats import read_model
from ferrule.generation.text import TextFiles
from ferrule_ep_training import Settings
from ferrule_ep_training.data.examples import IGNORED, Examples
from ferrule_ep_training.data.rows import RowReader
from ferrule_ep_training.tasks.causal_lm import CausalLanguageModel
from training import tiny

OPENING = "{% if add_generation_prompt %}[assistant]{% endif %}"


def each_turn(body, opening=OPENING):
    return "{% for m in messages %}[{{ m.role }}]" + body + ";{% endfor %}" + opening


PLAIN = each_turn("{{ m.content }}")
WITH_TOOLS = "{% if tools is not none %}{{ tools | tojson }}{% endif %}" + each_turn(
    "{% if m.reasoning_content is defined %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}call {{ call.function | tojson }}{% endfor %}"
)
TEMPLATES = {
    "tools": WITH_TOOLS,
    "generation": each_turn("{%- generation -%} {% set x = 1 %}{{ m.content }} {%- endgeneration %}{{ x }}"),
    "tojson": "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}{{ 'é' | tojson(true) }}"
    "{{ tools | tojson(separators=(',', ':')) }}{{ '<' + 'a' | tojson }}",
    "loop controls": each_turn("{% if loop.first %}{% continue %}{% elif loop.index > 3 %}{% break %}{% endif %}x"),
    "white space": "{% for m in messages %}\r\n   {% if m.content %}\n {{ m.content }}\n  {% endif %}\n{% endfor %}\n",
    "clock": "{{ strftime_now('%Y %z') }}",
    "tokens": "{{ bos_token }}{{ eos_token }}{{ sep_token }}"
    "{{ image_token }}{{ audio_token }}{{ pad_token is defined }}",
    "variables": "{{ documents is none }} {{ tools is none }} {{ enable_thinking is defined }}",
    "null fields": each_turn("{{ 'content' in m }} {{ 'name' in m }}"),
    "names of reasoning": each_turn("{{ m.thinking }}/{{ m.reasoning_content }}/{{ m.reasoning }}"),
    "namespace and macro": "{% macro up(x) %}{{ x | upper }}{% endmacro %}{% set s = namespace(n=0) %}"
    + each_turn("{% set s.n = s.n + 1 %}{{ up(m.role) }}{{ s.n }}{{ dict(a=s.n) }}"),
}
TOOLS = [{"type": "function", "function": {"name": "wind", "description": "<in knots> & more", "parameters": {}}}]
CALL = {"type": "function", "function": {"name": "wind", "arguments": {"town": "Tromsø"}}}


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


CHATS = [
    {"messages": turns("Is 1 < 2?", "It's so.", "Thé?", "Oui")},
    {"messages": [*turns("Why?"), {"role": "assistant", "content": "So.", "reasoning": "Hm.", "name": None}]},
    {
        "messages": [
            *turns("Windy?"),
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "content": "30"},
            {"role": "assistant", "content": "Very.", "reasoning_content": "30 is much."},
        ],
        "tools": TOOLS,
    },
]


def lay_out(folder, files):
    tiny.byte_tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return TextFiles(folder / "model.onnx")


def assert_as_transformers(folder, files):
    ours = lay_out(folder, files).chat_template
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(folder)
    for chat in CHATS:
        for options in ({}, {"add_generation_prompt": True}, {"enable_thinking": False}):
            expected = theirs.apply_chat_template(chat["messages"], chat.get("tools"), tokenize=False, **options)
            assert ours.render(**chat, **options) == expected


@pytest.mark.heavy
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(name, tmp_path):
    config = {
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "sep_token": "<sep>",
        "pad_token": None,
        "add_bos_token": True,
        "image_token": "<image>",
        "extra_special_tokens": {"audio_token": "<audio>"},
    }
    assert_as_transformers(tmp_path, {"tokenizer_config.json": config, "chat_template.jinja": TEMPLATES[name]})


NAMED = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": WITH_TOOLS}]
LAYOUTS = {
    "named": {"tokenizer_config.json": {"chat_template": NAMED}},
    "named files": {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": WITH_TOOLS},
    "a file wins": {"tokenizer_config.json": {"chat_template": NAMED}, "chat_template.jinja": "file"},
    "older tokens": {
        "tokenizer_config.json": {"chat_template": TEMPLATES["tokens"], "eos_token": "a"},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}, "eos_token": "</s>"},
    },
}


@pytest.mark.heavy
@pytest.mark.parametrize("name", LAYOUTS)
def test_templates_and_tokens_are_found_where_transformers_finds_them(name, tmp_path):
    assert_as_transformers(tmp_path, LAYOUTS[name])


def learnt(folder, template, rows, **given):
    """Each example's text, with what is in the loss between « and »."""
    files = lay_out(folder, {"chat_template.jinja": template})
    settings = Settings(**{"max_length": 500, **given})
    model = read_model(tiny.transformer(folder / "decoder", causal=True) / "model.onnx")
    task = CausalLanguageModel(model, folder / "model.onnx", settings)
    examples = Examples.of(task.encode(RowReader(settings).read(rows)))
    task.notices.report()
    texts = []
    for n in np.arange(len(examples))[:, None]:
        tokens, targets = (examples.padded(name, n, 0)[0][0].tolist() for name in ("tokens", "targets"))
        marked = tokens[:1]
        for following, target in zip([*tokens[1:], None], targets, strict=True):
            if target != IGNORED:
                marked += [*files.encode("«"), target, *files.encode("»")]
            elif following is not None:
                marked.append(following)
        texts.append(files.tokenizer.decode(_without(files.encode("»«"), marked)))
    return texts


def _without(gap, tokens):
    """Before decoding, since a gap may lie between the bytes of one character."""
    return [ord(c) for c in "".join(map(chr, tokens)).replace("".join(map(chr, gap)), "")]


REWRITING = {
    "nothing": (PLAIN, ["[user]q;[assistant]«a;»[user]r;[assistant]«b;»"]),
    "generation tags": (
        each_turn("{% generation %}{{ m.content }}{% endgeneration %}"),
        ["[user]q;[assistant]«a;»[user]r;[assistant]«b;»"],
    ),
    "only the last turn thinks": (
        each_turn("{% if loop.last and m.role == 'assistant' %}(){% endif %}{{ m.content }}"),
        ["[user]q;[assistant]«()a;»", "[user]q;[assistant]a;[user]r;[assistant]«()b;»"],
    ),
    "the prompt opens a thought": (
        each_turn("{{ m.content }}", "{% if add_generation_prompt %}[assistant]({% endif %}"),
        ["[user]q;[assistant]«a;»[user]r;[assistant]«b;»"],
    ),
    "the prompt ends as an answer begins": (
        each_turn("{{ m.content }}", "{% if add_generation_prompt %}[assistant]ah{% endif %}"),
        ["[user]q;[assistant]«a;»[user]r;[assistant]«b;»"],
    ),
    "the chat has an ending": (
        each_turn("{{ m.content }}", "{{ '[assistant]' if add_generation_prompt else '.' }}"),
        ["[user]q;[assistant]«a;.»", "[user]q;[assistant]a;[user]r;[assistant]«b;.»"],
    ),
    "the last question is marked": (
        each_turn("{% if loop.last and m.role == 'user' %}!{% endif %}{{ m.content }}"),
        ["[user]q;[assistant]«a;»[user]r;[assistant]«b;»"],
    ),
}


@pytest.mark.parametrize("name", REWRITING)
def test_every_answer_is_learnt_once_whatever_the_template_rewrites(name, tmp_path):
    template, expected = REWRITING[name]
    assert learnt(tmp_path, template, [{"messages": turns("q", "a", "r", "b")}]) == expected


@pytest.mark.parametrize("as_text", [False, True])
def test_calls_and_reasoning_are_in_the_loss_and_results_are_not(as_text, tmp_path):
    row = {name: json.dumps(value) if as_text else value for name, value in CHATS[2].items()}
    with warnings.catch_warnings(action="error"):
        first, second = learnt(tmp_path, WITH_TOOLS, [{"messages": turns("q", "é")}, row])
    assert first == "[user]q;[assistant]«é;»"
    assert second == json.dumps(TOOLS) + (
        '[user]Windy?;[assistant]«call {"name": "wind", "arguments": {"town": "Tromsø"}};»'
        "[tool]30;[assistant]«(30 is much.)Very.;»"
    )


@pytest.mark.parametrize(
    ("template", "row", "field"),
    [
        (PLAIN, CHATS[1], "reasoning"),
        (PLAIN, CHATS[2], "tools"),
        (PLAIN, {"messages": CHATS[2]["messages"]}, "tool_calls"),
        (each_turn("{{ m.content + '.' }}"), CHATS[2], "tool_calls"),
    ],
)
def test_what_a_template_cannot_render_is_refused_by_name(template, row, field, tmp_path):
    with pytest.raises(InvalidArgument, match=f"row 1: .*'{field}'"):
        learnt(tmp_path, template, [row])


def test_a_field_can_be_left_out_on_purpose(tmp_path):
    assert learnt(tmp_path, PLAIN, [CHATS[1]], ignore_column="reasoning") == ["[user]Why?;[assistant]«So.;»"]


def test_turns_that_are_not_learnt_are_counted(tmp_path):
    messages = turns("q", "wrong", "r", "right")
    messages[1]["weight"] = 0
    messages[2]["role"] = "critic"
    template = each_turn("{{ m.content if m.role != 'system' }}")
    with pytest.warns(UserWarning) as caught:
        (text,) = learnt(tmp_path, template, [{"system": "Be brief", "messages": messages}])
    assert text == "[system];[user]q;[assistant]wrong;[critic]r;[assistant]«right;»"
    system, weight, role = (str(warning.message) for warning in caught)
    assert "in a turn by 'system': 1" in system
    assert "weight is 0: 1" in weight
    assert "turns by 'critic'" in role


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([{"role": "assistant", "content": "hi"}, *turns("q", "a")], "opening turns by the assistant"),
        (turns("q", "a", "r"), "last turn has no answer"),
        ([*turns("q"), {"role": "assistant", "content": "b", "train": False}, *turns("q", "a")], "weight is 0"),
        ([*turns("q"), {"role": "assistant", "content": "a", "good": False}], "leaves out all or part of 'good'"),
    ],
)
def test_only_the_answer_is_learnt_and_the_rest_reported(messages, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        (text,) = learnt(tmp_path, PLAIN, [{"messages": messages}])
    assert [part.partition("»")[0] for part in text.split("«")[1:]] == ["a;"]


def test_a_prompt_gets_its_system_message_and_context_even_if_the_first_row_has_none(tmp_path):
    rows = [{"instruction": "i", "output": "o"}, {"instruction": "i", "Input": "x", "system": "s", "output": "o"}]
    assert learnt(tmp_path, PLAIN, rows) == ["[user]i;[assistant]«o;»", "[system]s;[user]i\n\nx;[assistant]«o;»"]


def test_an_answer_past_the_length_is_reported_and_the_earlier_one_learnt(tmp_path):
    template, _ = REWRITING["only the last turn thinks"]
    with pytest.warns(UserWarning, match="cut to 30 tokens: 1"):
        found = learnt(tmp_path, template, [{"messages": turns("q", "a", "r", "b")}], max_length=30)
    assert found == ["[user]q;[assistant]«()a;»"]
