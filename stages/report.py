from visgain.layout import PLOTS
from visgain.reporting.page import write_report
from visgain.reporting.plots import write_plots
from visgain.settings import Settings
from visgain.stage import RUN, run_stage


def report(settings: Settings, _: str) -> dict[str, int]:
    write_plots(RUN, settings.run_arms, PLOTS)
    return write_report(RUN, settings.run_arms, graded=True, settings=settings.report, analyses=settings.analyse.names)


run_stage(report, artifacts=[RUN.report, RUN.results])
print(f"Wrote {RUN.results} and {RUN.report}")
