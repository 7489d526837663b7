"""A language model behind Ray Serve: serve run examples.serve:application model=FOLDER

    curl localhost:8000 -d '{"prompt": "Once upon a time", "max_tokens": 40}'
    curl localhost:8000 -d '{"messages": [{"role": "user", "content": "Hello"}]}'

Each request waits in a thread of its own. The generator batches them: they share every step, and a new one joins
at the next.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

from ferrule.errors import InvalidArgument
from ferrule.generation import Generator

BATCH = 16
SETTINGS = {"max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop"}


@serve.deployment(max_ongoing_requests=BATCH)
class LanguageModel:
    def __init__(self, model: str) -> None:
        self.generator = Generator(model, max_batch=BATCH)
        self.threads = ThreadPoolExecutor(BATCH)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            body = await request.json()
            return JSONResponse(await asyncio.wrap_future(self.threads.submit(self.answer, body)))
        except (InvalidArgument, ValueError) as error:
            return JSONResponse({"error": str(error)}, status_code=400)

    def answer(self, body: Any) -> dict[str, str]:
        if not isinstance(body, dict) or not body.keys() & {"messages", "prompt"}:
            raise InvalidArgument("send an object with a prompt or with messages")
        settings = {name: body[name] for name in SETTINGS & body.keys()}
        if "messages" in body:
            found = self.generator.chat(body["messages"], **settings)
        else:
            found = self.generator.stream(body["prompt"], **settings)
        return {"text": found.text, "finish_reason": found.finish_reason}


def application(arguments: dict[str, str]) -> serve.Application:
    return LanguageModel.bind(arguments["model"])
