from visgain.analysis.faith import analyse_faith
from visgain.stage import RUN, run_stage

run_stage(lambda settings, name: analyse_faith(RUN, name, settings))
