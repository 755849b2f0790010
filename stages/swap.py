from visgain.analysis.swap import analyse_swap
from visgain.stage import RUN, run_stage

run_stage(lambda settings, name: analyse_swap(RUN, name, settings))
