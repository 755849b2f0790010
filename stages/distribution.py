from visgain.analysis.distribution import analyse_distribution
from visgain.stage import RUN, run_stage

run_stage(lambda settings, name: analyse_distribution(RUN, name, settings))
