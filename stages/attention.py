from visgain.analysis.attention import analyse_attention
from visgain.stage import RUN, run_stage

run_stage(lambda settings, name: analyse_attention(RUN, name, settings))
