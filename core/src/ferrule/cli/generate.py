from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any

import click

from ferrule.cli.common import options_at, parse_provider, session_options
from ferrule.errors import InvalidArgument
from ferrule.generation import Generation, Generator


@click.command("generate")
@session_options
@click.option(
    "--prompt", help="The text to answer or continue. Without it, each line that you type is a turn of a chat."
)
@click.option("--audio", type=click.Path(dir_okay=False, path_type=Path), help="A WAV file, for a speech model.")
@click.option("--system", help="A system message for the chat.")
@click.option("--chat/--no-chat", default=None, help="Use the model's chat template. The default is to, if it has one.")
@click.option("--max-tokens", type=click.IntRange(1), default=256, show_default=True, help="The most to generate.")
@click.option("--temperature", type=click.FloatRange(0), default=0.0, help="0, the default, takes the likeliest token.")
@click.option(
    "--top-k", type=click.IntRange(0), default=50, show_default=True, help="Sample among this many; 0 is all."
)
@click.option("--top-p", type=click.FloatRange(0, 1), default=1.0, help="Sample among those that make up this share.")
@click.option(
    "--min-p", type=click.FloatRange(0, 1), default=0.0, help="Sample among those this likely, beside the best."
)
@click.option("--repetition-penalty", type=float, default=1.0, help="Above 1, earlier tokens become less likely.")
@click.option("--seed", type=click.IntRange(0), help="Makes sampling repeatable.")
@click.option("--stop", multiple=True, help="End before this text. It may be repeated.")
@click.option("--beams", type=click.IntRange(1), help="The width of a beam search.")
@click.option("--language", help="Of the speech, such as en. The default is to detect it.")
@click.option("--translate", is_flag=True, help="Write the speech down in English.")
def command(
    model: str,
    providers: list[str],
    level: str,
    threads: int,
    prompt: str | None,
    audio: Path | None,
    system: str | None,
    chat: bool | None,
    **settings: Any,
) -> None:
    """Stream text from a language model. MODEL is its folder, or the decoder's ONNX file, with a tokenizer.json."""
    if chat is False and system is not None:
        raise click.UsageError("--system is part of a chat, so it does not go with --no-chat")
    if audio is not None and (prompt is not None or system is not None or chat):
        raise click.UsageError("--audio takes the place of a prompt and a chat")
    generator = Generator(model, options_at(level, threads), [parse_provider(text) for text in providers])
    is_chat = chat or system is not None or (chat is None and generator._files.chat_template is not None)
    messages = [] if system is None else [{"role": "system", "content": system}]

    def answer(text: str) -> None:
        if not is_chat:
            _show(generator.stream(text, **settings))
            return
        turn = {"role": "user", "content": text}
        try:
            reply = generator.chat([*messages, turn], **settings)
        except InvalidArgument as error:
            advice = ". Use --no-chat to continue the prompt as it is." if "template" in str(error) else "."
            raise InvalidArgument(str(error).removesuffix(".") + advice) from None
        messages.extend([turn, {"role": "assistant", "content": _show(reply)}])

    if audio is not None:
        _show(generator.stream(audio, **settings))
    elif prompt is not None:
        answer(prompt)
    else:
        while (line := _next_line()) is not None:
            if line.strip():
                answer(line)


def _next_line() -> str | None:
    if sys.stdin.isatty():
        click.echo("> ", nl=False, err=True)
    line = sys.stdin.readline()
    return line.rstrip("\r\n") if line else None


def _show(generation: Generation) -> str:
    times = [time.perf_counter()]
    for text in generation:
        times.append(time.perf_counter())
        # A model's text must not steer the terminal.
        click.echo("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), nl=False)
    click.echo()
    count = len(generation.tokens)
    report = f"{count} tokens (the limit)" if generation.finish_reason == "length" else f"{count} tokens"
    if len(times) > 1:
        report += f"; the first after {times[1] - times[0]:.2f} s"
    if len(times) > 2 and generation._job.beams == 1:
        report += f", then {(count - 1) / (times[-1] - times[1]):.1f} a second"
    click.echo(report, err=True)
    return generation.text
