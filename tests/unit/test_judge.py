"""The real `openai` client, against a server on loopback."""

import threading
import time

import polars as pl
import pytest

import visgain
from tests.benchmark_files import official
from tests.samples import parquet, read_lines, write_json
from tests.servers import GARBAGE, RATE_LIMIT, asked, completion
from visgain import VisgainError
from visgain.evaluation.judge import REASONING_TOKENS, Judge
from visgain.settings import JudgeSettings
from visgain.storage import digest

TEXTS = [f"text {number}" for number in range(12)]


def echo(request):
    return completion(asked(request).upper())


def ask(server, texts=TEXTS, run=0, **settings):
    return Judge(JudgeSettings(url=server.url, **settings), run).ask(texts, "official", temperature=0)


def test_calls_overlap_up_to_the_limit_and_replies_keep_their_order(serve):
    together, lock, active, seen = threading.Barrier(3, timeout=20), threading.Lock(), [], []

    def respond(request):
        with lock:
            active.append(request)
            seen.append(len(active))
        together.wait()
        with lock:
            active.remove(request)
        return echo(request)

    assert ask(serve(respond), concurrency=3) == [text.upper() for text in TEXTS]
    assert max(seen) == 3


def test_a_reply_is_asked_for_once_for_each_judge_and_run(serve):
    server = serve(echo)
    assert ask(server, ["a", "b", "a"]) == ask(server, ["a", "b", "a"]) == ["A", "B", "A"]
    assert len(server.requests) == 2
    ask(server, ["a"], model="another")
    ask(server, ["a"], run=1)
    assert [request.json["model"] for request in server.requests[2:]] == ["another", "official"]
    assert ask(serve(lambda _: completion("elsewhere")), ["a"]) == ["elsewhere"]


def hang(_):
    time.sleep(1)
    return completion("too late")


FAULTS = [hang, *(lambda _, reply=reply: reply for reply in [RATE_LIMIT, (500, {}, {"retry-after-ms": 1}), *GARBAGE])]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried_and_a_lasting_one_is_an_error(serve, fault):
    replies = iter([fault, fault, fault])
    server, patience = serve(lambda request: next(replies, echo)(request)), 0.5 if fault is hang else 60
    with pytest.raises(VisgainError, match=r"the judge at 127\.0\.0\.1:\d+ failed"):
        ask(server, ["a"], retries=1, timeout=patience)
    assert ask(server, ["a"], retries=1, timeout=patience) == ["A"]
    assert len(server.requests) == 4


def test_a_failure_stops_the_calls_and_keeps_the_replies_so_far(serve):
    refusals = iter([(400, {"error": {"message": "no credit"}})])
    server = serve(lambda request: next(refusals, echo(request)) if asked(request) == "text 5" else echo(request))
    with pytest.raises(VisgainError, match="no credit"):
        ask(server, concurrency=1)
    assert len(server.requests) == 6
    ask(server, concurrency=1)
    assert list(map(asked, server.requests[6:])) == TEXTS[5:]


def test_the_key_comes_from_the_environment_and_is_never_shown(serve, monkeypatch):
    monkeypatch.setenv("LAB_KEY", "sk-hunter2\n")
    server = serve(lambda request: (401, {"error": {"message": f"Refused: {request.headers['Authorization']}"}}))
    with pytest.raises(VisgainError, match=r"Refused: Bearer \[key\]") as caught:
        ask(server, key_variable="LAB_KEY")
    assert "hunter2" not in str(caught.value)
    assert server.requests[0].headers["Authorization"] == "Bearer sk-hunter2"


@pytest.mark.parametrize(
    "settings",
    [
        {"url": "https://me:hunter2@127.0.0.1/v1"},
        {"url": "http://127.0.0.1?key=hunter2"},
        {"key_variable": "sk-hunter2"},
        {"key": "hunter2"},
    ],
)
def test_a_secret_in_the_settings_is_refused_without_being_repeated(settings):
    with pytest.raises(VisgainError, match=r"grade\.judge") as caught:
        visgain.grade("mmvet", "data", "answers", settings={"grade.judge": settings})
    assert "hunter2" not in str(caught.value)


@pytest.fixture
def grade(tmp_path, assets):
    answers = write_json(tmp_path / "a.json", [{"question_id": id, "text": f"Because {id}."} for id in (1, 2)])
    data = official("llava-wild", tmp_path / "wild")
    return lambda **options: visgain.grade("llava-wild", data, answers, assets=assets, **options)


def test_a_key_alone_is_not_spent_and_an_endpoint_in_the_environment_is_used(grade, serve, monkeypatch):
    with pytest.raises(VisgainError, match="needs a key: set OPENAI_API_KEY"):
        grade(judge="any")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hunter2")
    assert Judge(JudgeSettings()).url is None
    with pytest.raises(VisgainError, match="not judged"):
        grade()
    server = serve(lambda _: completion("8 6", model="served"))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert grade()["judge"] == {
        "host": server.url.removeprefix("http://"),
        "models": ["served"],
        "runs": 1,
        "requests": [{"model": "gpt-4-0314", "temperature": 0.2, "max_tokens": 1024}],
    }
    assert server.requests[0].headers["Authorization"] == "Bearer sk-hunter2"


def test_a_judge_that_can_not_be_read_gives_no_score(grade, serve):
    """Officially each reply would count as -1 and -1, and their ratio as a score of 100."""
    with pytest.raises(VisgainError, match="can't read the judge's verdict on 2 of 2"):
        grade(judge_url=serve(lambda _: completion("Assistant 1: 8")).url)


def test_openais_key_goes_to_no_other_endpoint(grade, serve, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "hunter2")
    server = serve(lambda _: (401, {"error": {"message": "who are you"}}))
    with pytest.raises(VisgainError, match=r"grade\.judge\.key_variable"):
        grade(judge_url=server.url)
    assert server.requests
    assert [request for request in server.requests if "hunter2" in str(request.headers)] == []


def test_a_retired_official_judge_is_not_asked_of_openai(grade):
    with pytest.raises(VisgainError, match="the official judge, gpt-4-0314, is retired"):
        grade(judge_url="https://api.openai.com/v1")


def refuse_old_options(request):
    if refused := next((name for name in ("max_tokens", "temperature") if name in request.json), None):
        return 400, {"error": {"message": f"Unsupported parameter: '{refused}'.", "param": refused}}
    return completion("8 6")


def reason_past_the_limit(request):
    if "max_tokens" in request.json:
        return 200, {"choices": [{"finish_reason": "length", "message": {"content": "<think>Let me"}}]}
    return completion("<think>3 or 4?</think>\n8 6")


@pytest.mark.parametrize(("respond", "kept"), [(refuse_old_options, {}), (reason_past_the_limit, {"temperature": 0.2})])
def test_requests_adapt_to_a_reasoning_judge_and_are_recorded_as_sent(grade, serve, tmp_path, respond, kept):
    server, expected = serve(respond), {"model": "new", "max_completion_tokens": 1024 + REASONING_TOKENS, **kept}
    result = grade(judge="new", judge_url=server.url, out=tmp_path / "out")
    assert (result["metrics"]["relative"]["value"], result["judge"]["requests"]) == (75, [expected])
    sent = [request.json for request in server.requests]
    assert all(row["request"] in sent for row in read_lines(tmp_path / "out" / "llava-wild.judge.jsonl"))
    assert grade(judge="new", judge_url=server.url) == result
    assert len(server.requests) == len(sent)


def test_replies_that_were_saved_without_their_options_are_reused(serve, cache):
    ask(server := serve(echo), ["a"])
    [chunk] = cache.glob("judge/*/*.parquet")
    content = parquet(pl.read_parquet(chunk).drop("options"))
    chunk.unlink()
    chunk.with_stem(digest(content)).write_bytes(content)
    assert ask(server, ["a", "b"]) == ["A", "B"]
    assert len(server.requests) == 2
