from visgain.analysis.planted import analyse_planted
from visgain.stage import RUN, run_stage

run_stage(lambda settings, name: analyse_planted(RUN, name, settings))
