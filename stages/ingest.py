from visgain.data.ingest import ingest
from visgain.stage import RUN, run_stage

run_stage(lambda settings, _: ingest(RUN, settings.ingest))
