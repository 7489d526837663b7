"""Control characters in a model's names never reach the terminal."""

import logging
import traceback

import click
import onnx
import pytest
from click.testing import CliRunner

import ferrule
from core.support import model, session
from ferrule.cli import main

# Sets a terminal's title, returns to the line's start, starts a sequence in 8 bits, and reverses the text.
HOSTILE = "\x1b]0;marker\x07\r\x9b\u202e"
NODES = {"valid": "t = Add(x, z) y = Sin(t)", "invalid": "y = Softmax <axis = 4> (x)", "unknown": "y = my.Odd(x)"}
COMMANDS = [
    "run m.onnx -p toy", "run m.onnx -d absent=1", "inspect m.onnx --nodes", "bench m.onnx -n 1", "profile m.onnx",
    "check m.onnx -p toy", "explain m.onnx -p toy", "compare m.onnx", "optimize m.onnx out.onnx",
]  # fmt: skip


def hostile_model(kind):
    source = model(f"(float[a] x, float[b] z) => (float[c] y) {{ {NODES[kind]} }}")
    source.producer_name = source.graph.name = HOSTILE
    onnx.helper.set_model_props(source, {HOSTILE: HOSTILE})
    for info in (*source.graph.input, *source.graph.output):
        info.name += HOSTILE
        info.type.tensor_type.shape.dim[0].dim_param += HOSTILE
    for node in source.graph.node:
        node.name = node.op_type + HOSTILE
        node.op_type += HOSTILE if kind == "unknown" else ""
        for names in (node.input, node.output):
            names[:] = [name + HOSTILE for name in names]
    return source


def assert_shown(text):
    assert "marker" in text
    assert text.replace("\n", "").isprintable(), text


@pytest.mark.parametrize("kind", NODES)
@pytest.mark.parametrize("line", COMMANDS)
def test_commands(toy, tmp_path, monkeypatch, line, kind):
    monkeypatch.chdir(tmp_path)
    onnx.save(hostile_model(kind), "m.onnx")
    assert_shown(CliRunner().invoke(main, line, catch_exceptions=False, color=True).output)


def test_a_command_of_a_plugin(monkeypatch):
    def callback():
        print(HOSTILE)
        click.echo(f"a\tb {HOSTILE}")
        raise click.UsageError(HOSTILE)

    monkeypatch.setattr(main, "get_command", lambda *_: click.Command("odd", callback=callback))
    printed = CliRunner().invoke(main, "odd", color=True).output
    assert "a\tb" in printed and printed.count("marker") == 3
    assert_shown(printed.replace("\t", ""))


@pytest.mark.parametrize("kind", ["invalid", "unknown"])
def test_tracebacks(kind):
    with pytest.raises(ferrule.errors.FerruleError) as caught:
        session(hostile_model(kind))
    assert_shown("".join(traceback.format_exception(caught.value)))


def test_warnings_the_log_and_reports(toy, tmp_path, caplog, capsys, monkeypatch):
    onnx.save(hostile_model("valid"), path := tmp_path / HOSTILE)
    monkeypatch.setenv("FERRULE_DEBUG", "graph")
    with caplog.at_level(logging.DEBUG, "ferrule"), pytest.warns(UserWarning) as caught:
        running = session(path, ["toy"], optimized_model_filepath=str(tmp_path / "out.onnx"))
    assert len(caught) == 2
    for text in (*(w.message for w in caught), "".join(caplog.messages), running.explain(), capsys.readouterr().err):
        assert_shown(str(text))
