from visgain.stage import RUN, log_loss, run_stage
from visgain.training.train import train_arm

run_stage(lambda settings, arm: train_arm(RUN, arm, settings, log_loss))
