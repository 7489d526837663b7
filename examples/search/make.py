"""Make a page that searches by meaning as you type. The model runs in the visitor's browser.

    python examples/search/make.py site --serve

The folder is static, and loads nothing from another site. It needs ferrule-standalone and huggingface_hub.
"""

import argparse
import contextlib
import functools
import http.server
import json
import shutil
import sys
from pathlib import Path

from ferrule.errors import FerruleError
from ferrule_standalone import compile_model

HERE = Path(__file__).parent
REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TEXTS = 2000  # Each visitor's browser encodes them all.


class Isolated(http.server.SimpleHTTPRequestHandler):
    """With these headers, a browser lets the model use several threads."""

    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


def read_lines(path: Path) -> list[str]:
    content = path.read_bytes()
    try:
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeError:
        sys.exit(f"'{path}' is not UTF-8. Save it in that encoding.")
    lines = list(dict.fromkeys(line.strip() for line in text.splitlines() if line.strip()))
    if not 0 < len(lines) <= MOST_TEXTS:
        sys.exit(f"'{path}' has {len(lines)} texts, but the page takes 1 to {MOST_TEXTS}, one on each line.")
    return lines


def model_files(folder: Path | None) -> tuple[Path, Path]:
    if folder is not None:
        return folder / "model.onnx", folder / "vocab.txt"
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, "onnx/model.onnx")), Path(hf_hub_download(REPOSITORY, "vocab.txt"))


def make(options: argparse.Namespace) -> None:
    texts = read_lines(options.texts)
    model, vocabulary = model_files(options.model)
    words = vocabulary.read_bytes()
    compile_model(model, options.out / "model", target=options.target)
    shutil.copytree(HERE / "page", options.out, dirs_exist_ok=True)
    (options.out / "vocab.txt").write_bytes(words)
    (options.out / "texts.json").write_text(json.dumps(texts))


def serve(folder: Path, port: int) -> None:
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), functools.partial(Isolated, directory=folder)) as server:
        print(f"Open http://127.0.0.1:{server.server_port}/ and stop with Ctrl-C.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument("--texts", type=Path, default=HERE / "texts.txt", help="what to search, one text on each line")
    parser.add_argument("--model", type=Path, help="a folder with an uncased BERT's model.onnx and vocab.txt")
    parser.add_argument("--target", choices=["wasm32", "webgpu"], default="wasm32", help="webgpu needs ferrule-simt")
    parser.add_argument(
        "--serve", type=int, nargs="?", const=8000, metavar="PORT", help="then serve it on this machine"
    )
    options = parser.parse_args()
    try:
        make(options)
        print(f"wrote {options.out}")
        if options.serve is not None:
            serve(options.out, options.serve)
    except (FerruleError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
