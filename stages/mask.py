from visgain.selection.masks import mask_tokens
from visgain.stage import RUN, run_stage

# The names of sources are users' text, which a metric's name can't hold.
run_stage(lambda _, arm: {name: value for name, value in mask_tokens(RUN, arm).items() if name != "sources"})
