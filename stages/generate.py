from visgain.evaluation.generate import generate_arm
from visgain.settings import BASE
from visgain.stage import RUN, run_stage

run_stage(lambda settings, arm: generate_arm(RUN, arm or BASE, settings))
