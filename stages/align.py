from visgain.aligning.align import align_model
from visgain.layout import ALIGNED
from visgain.stage import log_loss, run_stage

run_stage(lambda settings, name: align_model(name, settings, ALIGNED / name, log_loss))
