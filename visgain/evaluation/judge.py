"""A judge behind any OpenAI-compatible endpoint. Replies are saved, so none is paid for twice."""

import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import polars as pl

from visgain.chunks import open_chunks
from visgain.errors import NotGraded, VisgainError
from visgain.evaluation.reasoning import strip_reasoning
from visgain.loops import progress
from visgain.settings import OPENAI_URL, JudgeSettings
from visgain.storage import fingerprint

REPLY_SCHEMA = {"model": pl.String, "reply": pl.String, "options": pl.String}  # the options as sent, in JSON
REASONING_TOKENS = 16_384  # added to an official limit, since max_completion_tokens counts hidden reasoning too


class Judge:
    def __init__(self, settings: JudgeSettings, run: int = 0) -> None:
        self.settings = settings
        self.run = run  # each run asks anew
        self.url = settings.resolve_url()
        self.log: list[dict[str, Any]] = []
        self.refused_options: set[str] = set()

    def require(self) -> None:
        if not self.url:
            raise NotGraded("not judged: name a judge with --judge and --judge-url, or with grade.judge in params.yaml")

    @property
    def host(self) -> str:
        return urlsplit(self.url or "").netloc.rpartition("@")[2]  # an address may hold a password

    @property
    def key_variable(self) -> str | None:
        """OPENAI_API_KEY goes only to the endpoints that it was set for."""
        own_urls = {url.rstrip("/") for url in (OPENAI_URL, os.environ.get("OPENAI_BASE_URL")) if url}
        return self.settings.key_variable or ("OPENAI_API_KEY" if str(self.url).rstrip("/") in own_urls else None)

    @property
    def is_openai(self) -> bool:
        return self.host == urlsplit(OPENAI_URL).netloc

    def ask(self, texts: list[str], model: str, system: str = "", attempt: int = 0, **options: Any) -> list[str]:
        """The reply to each text. `model` is the official judge, which the user's choice replaces."""
        self.require()
        if self.is_openai and not self.settings.model:
            raise NotGraded(f"not judged: the official judge, {model}, is retired by 2027-01-14: name one with --judge")
        opening = [{"role": "system", "content": system}] if system else []
        requests = [
            {
                "model": self.settings.model or model,
                "messages": [*opening, {"role": "user", "content": text}],
                **options,
            }
            for text in texts
        ]
        keys = [fingerprint(request, self.run, attempt) for request in requests]
        wanted = pl.LazyFrame({"key": keys}, {"key": pl.String})
        by_key = dict(zip(keys, requests, strict=True))
        with open_chunks("judge", fingerprint(self.url), REPLY_SCHEMA, self.host) as chunks:
            if pending := {key: by_key[key] for key in chunks.missing(wanted).sort("row").collect()["key"]}:
                chunks.save(progress(self.call_all(pending), "judge", "replies", len(pending)))
            replies = chunks.found(wanted).select(*REPLY_SCHEMA).collect().to_dicts()
        for request, got in zip(requests, replies, strict=True):
            # Null in replies that were saved before options were adapted, when the official ones were sent.
            sent_options = json.loads(got.pop("options") or "null")
            sent = {name: request[name] for name in ("model", "messages")}
            self.log.append(
                {"run": self.run, "request": request if sent_options is None else sent | sent_options, **got}
            )
        return [got["reply"] for got in replies]

    def call_all(self, requests: dict[str, dict[str, Any]]) -> Iterator[dict[str, str]]:
        """After a failure no new call starts, and the replies to those under way are still handed over."""
        import openai

        key = os.environ.get(self.key_variable or "", "").strip()
        if not key and self.is_openai:
            raise VisgainError(f"the judge at {self.host} needs a key: set {self.key_variable or 'key_variable'}")
        if not (key.isascii() and key.isprintable()):
            raise VisgainError(f"{self.key_variable} holds characters that no key has")
        failures: list[str] = []
        stop = threading.Event()
        # A local server needs no key, but the client does.
        client = openai.OpenAI(
            base_url=self.url, api_key=key or "none", timeout=self.settings.timeout, max_retries=self.settings.retries
        )
        if self.key_variable != "OPENAI_API_KEY":  # the client has taken these from the environment
            client.organization = client.project = None

        def call(request: dict[str, Any]) -> dict[str, str] | None:
            try:
                return None if stop.is_set() else self.complete(client, request)
            except (openai.OpenAIError, VisgainError) as error:
                lacks_key = isinstance(error, openai.AuthenticationError) and not self.key_variable
                failures.append("name its key's variable in grade.judge.key_variable. " * lacks_key + str(error))
                stop.set()
                return None

        with client, ThreadPoolExecutor(self.settings.concurrency) as pool:
            try:
                calls = {pool.submit(call, request): name for name, request in requests.items()}
                yield from ({"key": calls[done], **got} for done in as_completed(calls) if (got := done.result()))
            finally:
                stop.set()
        if failures:
            cause = failures[0].replace(key, "[key]") if key else failures[0]  # servers echo a key that they refuse
            raise VisgainError(f"the judge at {self.host} failed: {cause[:300]}\nIts replies so far are saved.")

    def complete(self, client: Any, request: dict[str, Any]) -> dict[str, str]:
        """Send the official options, and adapt those that the endpoint refuses or that leave no room to reason."""
        import openai

        empty_count = 0
        while empty_count <= self.settings.retries:
            options = adapt_options(request, self.refused_options.copy())
            try:
                response = client.chat.completions.with_raw_response.create(
                    model=request["model"], messages=request["messages"], **options
                ).http_response
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                if not (refused := {name for name in options if name in str(error)}):
                    raise
                self.refused_options |= refused
                continue
            # The client retries rate limits, timeouts and server errors, but takes any body that comes with a 200.
            with suppress(ValueError, LookupError, TypeError, AttributeError):
                body = response.json()
                choice = body["choices"][0]
                reply = strip_reasoning((choice["message"]["content"] or "").encode(errors="replace").decode())
                if reply.strip():
                    model = str(body.get("model") or request["model"])
                    return {"model": model, "reply": reply, "options": json.dumps(options)}
                if choice.get("finish_reason") == "length" and "max_tokens" in options:
                    self.refused_options.add("max_tokens")
                    continue
            empty_count += 1
        raise VisgainError(f"it sent no chat completion with text in it, in {empty_count} tries")


def adapt_options(request: dict[str, Any], refused_options: set[str]) -> dict[str, Any]:
    options = {name: value for name, value in request.items() if name not in ("model", "messages")}
    if "max_tokens" in options and "max_tokens" in refused_options:
        options["max_completion_tokens"] = options["max_tokens"] + REASONING_TOKENS
    return {name: value for name, value in options.items() if name not in refused_options}
