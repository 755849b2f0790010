from visgain.selection.records import select_records
from visgain.stage import RUN, run_stage

run_stage(lambda settings, arm: select_records(RUN, arm, settings.arms[arm]))
