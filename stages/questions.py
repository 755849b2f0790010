from visgain.data.shards import Shards
from visgain.evaluation.questions import store_questions
from visgain.evaluation.source import Source
from visgain.settings import Settings
from visgain.stage import RUN, run_stage


def questions(settings: Settings, name: str) -> dict[str, int]:
    source = Source(settings.questions[name], trained_on=Shards(RUN.images).index)
    return store_questions(name, source, RUN.questions(name).root)


run_stage(questions)
