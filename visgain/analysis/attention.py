"""The share of attention that goes to image tokens in each layer, while each arm's model writes its answers."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import polars as pl
import torch
from torch import Tensor

from visgain.analysis.charts import draw_attention, save_analysis
from visgain.data.shards import Shards
from visgain.decoding.methods import Decoder
from visgain.decoding.steering import Steering
from visgain.evaluation.generate import answer_all
from visgain.loops import progress
from visgain.models.features import Features
from visgain.models.loading import load_vlm
from visgain.models.memory import shrinking
from visgain.models.vlm import Vlm
from visgain.run import Run
from visgain.settings import BASE, Settings
from visgain.tables import scan_table


class Shares(Steering):
    """For each token that is written, the mean over the heads of the query that predicts it."""

    def __init__(self, vlm: Vlm) -> None:
        vlm.need_fast_path("the analysis of attention")
        super().__init__(vlm, (0, None))
        self.by_layer: dict[int, list[Tensor]] = defaultdict(list)

    def weigh(self, layer: int, scores: Tensor, image: Tensor, sinks: Tensor) -> Tensor:
        weights = self.softmax(scores, image)
        shares = (weights * image).sum(-1) / weights.sum(-1)  # under dual attention a row sums to 2
        self.by_layer[layer].append(shares.mean((-2, -1)).flatten())
        return weights

    def summary(self) -> dict[str, Any]:
        shares = torch.stack([torch.cat(each) for each in self.by_layer.values()])
        return {"tokens": shares.shape[1], "mean": shares.mean(1).tolist(), "std": shares.std(1, correction=0).tolist()}


def analyse_attention(run: Run, name: str, settings: Settings) -> dict[str, Any]:
    own = settings.analyse.attention[name]
    folder = run.questions(own.benchmark)
    firsts = scan_table(folder.table).drop_nulls("image").filter(pl.col("image").is_first_distinct())
    questions = (
        firsts.head(own.sample)
        .with_columns(key="id", benchmark=pl.lit(own.benchmark), limit=own.max_new_tokens)
        .collect()
    )
    by_arm = {
        arm: attention_shares(
            load_vlm(settings.model_of(arm, run.model(arm))), questions, Shards(folder.images), settings
        )
        for arm in [BASE, *settings.run_arms]
    }
    save_analysis(run, "attention", name, by_arm, draw_attention)
    return {arm: {"mean_share": fmean(each["mean"])} for arm, each in by_arm.items()}


def attention_shares(vlm: Vlm, questions: pl.DataFrame, images: Shards, settings: Settings) -> dict[str, Any]:
    features = Features(vlm, settings.score.feature_budget_gb)

    def within(batch_size: int) -> Iterator[dict[str, Any]]:
        answers = answer_all(questions, features, images.image, batch_size, Decoder(steering=(shares := Shares(vlm))))
        list(progress(answers, "attention", "answers", len(questions)))
        yield shares.summary()

    return next(shrinking(within, min(settings.generate.batch_size, len(questions)), "generate.batch_size"))
