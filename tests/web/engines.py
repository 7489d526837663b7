"""Runs compiled folders in Node and in Chromium. benchmarks/browser.py uses it too."""

import contextlib
import functools
import http.server
import json
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np

PROGRAMS = Path(__file__).parent / "programs"
MOST_SECONDS = 600

# Nothing but the test's own server can be reached.
CHROMIUM_OPTIONS = [
    "--disable-background-networking", "--disable-component-update", "--no-pings", "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--enable-unsafe-webgpu",
]  # fmt: skip


class Files(http.server.SimpleHTTPRequestHandler):
    """The page at / is isolated, so that it has threads, and the one at /plain is not."""

    def do_GET(self):
        if self.path in ("/", "/plain"):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(b'<!doctype html><link rel="icon" href="data:,">')
        else:
            with contextlib.suppress(ConnectionError):
                super().do_GET()

    def translate_path(self, path):
        return str(PROGRAMS / Path(path).name) if path.startswith("/programs/") else super().translate_path(path)

    def end_headers(self):
        if self.path != "/plain":
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(root):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_OPTIONS)
        yield browser
        browser.close()


class Node:
    """`call` runs a function of programs/, and gives it the URL of `root`."""

    def __init__(self, root):
        self.root = Path(root)

    def call(self, function, **arguments):
        program, name = function.split(".")
        script = f"""const module = await import({json.dumps((PROGRAMS / f"{program}.mjs").as_uri())});
            console.log(JSON.stringify(await module.{name}(JSON.parse(process.argv[1])) ?? null));"""
        request = json.dumps({"root": self.root.as_uri(), **arguments})
        command = ["node", "--input-type=module", "-e", script, request]
        done = subprocess.run(command, capture_output=True, text=True, timeout=MOST_SECONDS)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


class Page:
    def __init__(self, browser, root, url, path="/"):
        self.browser = browser
        self.root = Path(root)
        self.url = url
        self.path = path

    def call(self, function, **arguments):
        program, name = function.split(".")
        with self.browser.new_page() as page:
            page.goto(self.url + self.path)
            script = f"async (request) => (await import('/programs/{program}.mjs')).{name}(request)"
            return page.evaluate(script, {"root": self.url, **arguments})


def save_tensors(root, file, tensors):
    """Returns what `load` in programs/tensors.mjs takes."""
    listed = []
    with (root / file).open("wb") as stream:
        for name, x in tensors.items():
            listed.append({"name": name, "type": x.dtype.name, "dims": x.shape, "start": stream.tell()})
            stream.write(x.tobytes())
            listed[-1]["end"] = stream.tell()
    return {"file": file, "tensors": listed}


def save_case(root, name, session, feed):
    """A feed, and the session's answers."""
    answers = dict(zip((y.name for y in session.get_outputs()), map(np.asarray, session.run(None, feed)), strict=True))
    return {"feed": save_tensors(root, f"{name}.feed", feed), "answers": save_tensors(root, f"{name}.answers", answers)}
