from visgain.data.references import blur_images
from visgain.stage import RUN, run_stage

run_stage(lambda settings, _: blur_images(RUN, settings))
