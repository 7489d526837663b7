from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np

from ferrule.cli.common import open_session, session_options
from ferrule.errors import InvalidArgument
from ferrule.generation.decoder import Decoder
from ferrule.generation.sampling import Sampler
from ferrule.generation.text import TextFiles


@click.command("generate")
@session_options
@click.option("--prompt", required=True, help="The text to answer or continue.")
@click.option("--system", help="A system message for the chat.")
@click.option("--chat/--no-chat", default=None, help="Use the model's chat template. The default is to, if it has one.")
@click.option("--max-tokens", type=click.IntRange(1), default=256, show_default=True, help="The most to generate.")
@click.option("--temperature", type=click.FloatRange(0), default=0.0, help="0, the default, takes the likeliest token.")
@click.option(
    "--top-k", type=click.IntRange(0), default=50, show_default=True, help="Sample among this many; 0 is all."
)
@click.option("--top-p", type=click.FloatRange(0, 1), default=1.0, help="Sample among those that make up this share.")
@click.option("--seed", type=click.IntRange(0), help="Makes sampling repeatable.")
def command(
    model: str,
    providers: list[str],
    level: str,
    threads: int,
    prompt: str,
    system: str | None,
    chat: bool | None,
    max_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int | None,
) -> None:
    """Stream text from a language model. MODEL is an ONNX file or its folder, with a tokenizer.json."""
    path = Path(model)
    if path.is_dir():
        path = next((p for p in (path / "model.onnx", path / "onnx/model.onnx") if p.exists()), path / "model.onnx")
    session = open_session(str(path), providers, level, threads)
    files = TextFiles(path)
    labels = files.settings.get("id2label")
    shape = session.get_outputs()[0].shape
    if isinstance(labels, dict) and shape and shape[-1] == len(labels) < files.tokenizer.get_vocab_size():
        raise InvalidArgument(f"'{model}' scores {len(labels)} labels, not the next token. Use `ferrule classify`.")
    if chat is False and system is not None:
        raise click.UsageError("--system is part of a chat, so it does not go with --no-chat")
    if chat or system is not None or (chat is None and files.chat_template):
        context = files.encode(_chat_prompt(files, system, prompt), add_special_tokens=False)
    else:
        context = files.encode(prompt)
    room = max_tokens if files.context_length is None else min(max_tokens, files.context_length - len(context))
    if not context or room < 1:
        most = f", and the model reads at most {files.context_length}" if context else ""
        raise InvalidArgument(
            f"the prompt has {len(context)} tokens{most}. Give a {'shorter' if context else 'longer'} one."
        )
    on_host = session.get_providers()[0] == "CPUExecutionProvider"
    shares = on_host and files.runtime.get("search", {}).get("past_present_share_buffer")
    decoder = Decoder(session, files.settings, len(context) + room if shares else None)
    sampler = Sampler(np.random.default_rng(seed), temperature, top_k, top_p)
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in decoder.generate(context, sampler, files.stop_tokens, room):
            times.append(time.perf_counter())
            yield token

    for text in files.stream(context, timed()):
        # A model's text must not steer the terminal.
        click.echo("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), nl=False)
    click.echo()
    count = len(times) - 1
    speed = f", then {(count - 1) / (times[-1] - times[1]):.1f} a second" if count > 1 else ""
    first = f"; the first after {times[1] - times[0]:.2f} s{speed}" if count else ""
    click.echo(f"{count} tokens{' (the limit)' * (count == room)}{first}", err=True)


def _chat_prompt(files: TextFiles, system: str | None, prompt: str) -> str:
    advice = "Use --no-chat to continue the prompt as it is."
    if files.chat_template is None:
        raise InvalidArgument(f"the model has no chat template. {advice}")
    messages = [{"role": "user", "content": prompt}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    try:
        return files.chat_template.render(messages, add_generation_prompt=True)
    except InvalidArgument as error:
        raise InvalidArgument(f"{str(error).removesuffix('.')}. {advice}") from None
