from visgain.evaluation.grade import grade_arms
from visgain.stage import RUN, run_stage

run_stage(lambda settings, _: grade_arms(RUN, settings), artifacts=[RUN.grades])
