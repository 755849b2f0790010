"""One model's answers to any number of benchmarks. A question that the cache has an answer to is not asked again."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from visgain.chunks import open_chunks
from visgain.data.records import MARKER, Turn
from visgain.data.shards import Shards
from visgain.decoding.answering import answer_groups, probe_prefill
from visgain.decoding.methods import Decoder, make_decoder
from visgain.decoding.requests import Request
from visgain.errors import BadRecord, VisgainError
from visgain.loops import map_ahead, progress
from visgain.models.compile_check import compile_with_check, should_compile
from visgain.models.features import Features, LoadImage
from visgain.models.memory import shrinking
from visgain.models.views import input_ids
from visgain.models.vlm import Vlm
from visgain.run import QuestionFolder, Run
from visgain.settings import Settings
from visgain.storage import code_fingerprint, fingerprint
from visgain.tables import read_facts, scan_table, write_table
from visgain.tasks import Task, together
from visgain.workers import Host, Work, ask, open_host, work_through

TASK_QUESTIONS = {"cpu": 128, "cuda": 512}
ANSWER_SCHEMA = {"text": pl.String, "tokens": pl.Int32, "hit_limit": pl.Boolean}


def generate_arm(run: Run, name: str, settings: Settings) -> dict[str, int]:
    """`name` is an arm's, the base model's, or that of an entry in `decode`."""
    arm = name
    if entry := settings.decode.get(name):
        arm, generate = entry.arm, settings.generate.model_copy(update={"decoding": entry.decoding})
        settings = settings.model_copy(update={"generate": generate})
    model = settings.model_of(arm, run.model(arm))
    folders = {benchmark: run.questions(benchmark) for benchmark in settings.questions}
    with open_host(settings.cluster, model) as host:
        return generate_answers(host, model.name, folders, run.answers(name), settings)


def generate_answers(
    host: Host, model: str, folders: Mapping[str, QuestionFolder], out: Path, settings: Settings
) -> dict[str, int]:
    facts = {name: read_facts(folder.table) for name, folder in folders.items()}
    questions = pl.concat(
        scan_table(folder.table)
        .select("id", "image", "prompt", benchmark=pl.lit(name), limit=pl.lit(facts[name]["max_new_tokens"]))
        # POPE's three splits ask about the same present objects, and so share those keys.
        .with_columns(key=pl.concat_str(pl.col("image").fill_null(""), "limit", "prompt", separator=" "))
        for name, folder in folders.items()
    )
    weights, stops, decoding = ask(host, lambda vlm: (vlm.fingerprint, vlm.stop_token_ids, decoding_of(vlm, settings)))
    code = code_fingerprint("decoding/*.py", "evaluation/generate.py")
    with open_chunks("answers", fingerprint(weights, stops, decoding, code), ANSWER_SCHEMA, model) as chunks:
        group = pl.coalesce("image", "key")
        pending = chunks.missing(questions).collect().with_columns(group=group, images=pl.concat_list("image"))
        task = Task(together(pending), [Shards(folder.images) for folder in folders.values()])
        start = partial(start_answering, settings, len(pending))
        rows = work_through(host, start, [task], len(pending), TASK_QUESTIONS)
        chunks.save(progress(rows, "generate", "answers", len(pending)))
        answered = chunks.found(questions).select("benchmark", "id", *ANSWER_SCHEMA, "cached").collect()
    model_facts = {"name": model, "fingerprint": weights}
    write_table(answered.drop("cached"), out, questions=facts, model=model_facts, decoding=decoding)
    sums = answered.select(from_cache=pl.sum("cached"), hit_limit=pl.sum("hit_limit")).row(0, named=True)
    return {"answers": len(answered), "generated": len(pending), **sums}


def decoding_of(vlm: Vlm, settings: Settings) -> dict[str, Any]:
    dtype = str(vlm.dtype).removeprefix("torch.")
    own = {"settings": facts} if (facts := make_decoder(vlm, settings.generate).facts) else {}
    return {"method": settings.generate.decoding, **own, "dtype": dtype, "image_options": vlm.image_options}


def start_answering(settings: Settings, question_count: int, vlm: Vlm, workers: int) -> Work:
    features = Features(vlm, settings.score.feature_budget_gb, workers)
    decoder = make_decoder(vlm, settings.generate)
    if should_compile(vlm, settings.generate.compile, question_count / workers):
        compile_with_check(vlm, probe_prefill)

    def answer_task(task: Task) -> Iterator[dict[str, Any]]:
        holders = {key: shards for shards in task.shards for key in shards.index}
        answered: list[str] = []

        def within(batch_size: int) -> Iterator[dict[str, Any]]:
            pending = task.rows.filter(~pl.col("key").is_in(answered))
            return answer_all(pending, features, lambda key: holders[key].image(key), batch_size, decoder)

        for row in shrinking(within, min(settings.generate.batch_size, max(1, len(task.rows))), "generate.batch_size"):
            answered.append(row["key"])
            yield row
        features.flush()

    return answer_task


def answer_all(
    pending: pl.DataFrame, features: Features, load_image: LoadImage, batch_size: int, decoder: Decoder
) -> Iterator[dict[str, Any]]:
    by_image = (group for _, group in pending.group_by("image", maintain_order=True))
    groups = map_ahead(lambda group: as_requests(group, features, load_image, decoder), by_image)
    vlm = features.vlm
    for request in answer_groups(features, groups, batch_size, decoder):
        stopped = request.written[-1] in vlm.stop_token_ids
        ids = request.written[:-1] if stopped else request.written
        text = vlm.chat.tokenizer.decode(ids, skip_special_tokens=True).strip()
        yield {"key": request.key, "text": text, "tokens": len(ids), "hit_limit": not stopped}


def as_requests(group: pl.DataFrame, features: Features, load_image: LoadImage, decoder: Decoder) -> list[Request]:
    vlm, image = features.vlm, group["image"][0]
    views = [features.view(image, load_image)] if image else []
    requests = []
    for row in group.iter_rows(named=True):
        try:
            turn = Turn(role="user", text=MARKER * len(views) + row["prompt"])
            text = vlm.chat.prompt([turn])
            prompt = input_ids(vlm, text, views)
            if len(prompt) >= vlm.max_length:
                raise BadRecord(f"its {len(prompt):,} tokens leave no room within the limit of {vlm.max_length:,}")
        except BadRecord as error:
            raise VisgainError(f"question {row['id']} of {row['benchmark']} can't be asked: {error}") from None
        requests.append(Request(row["key"], text, prompt, views, min(row["limit"], vlm.max_length - len(prompt))))
    decoder.add_contrasts(vlm, requests, partial(features.view, image, load_image))
    return requests
