from visgain.stage import RUN, log_loss, run_stage
from visgain.training.train import tune_scorer

run_stage(lambda settings, _: tune_scorer(RUN, settings, log_loss))
