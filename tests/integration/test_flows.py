"""The flows as a user meets them: behind `visgain ui`, with the real Prefect, DVC and MLflow."""

import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests
from playwright.sync_api import expect
from requests.adapters import HTTPAdapter, Retry

from tests.servers import completion
from tests.workspaces import (
    ARM_STAGES,
    STAGES,
    call,
    environment_of,
    metrics,
    mlflow_client,
    parent_of,
    run_of,
    wait_until,
)

AFTER_SELECTION = {*ARM_STAGES, "grade", "report"}
BUSY = 503  # Prefect's answer when two writes meet in SQLite. Nothing was stored, and its own client asks again


def free_ports():
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * Path(process.cwd()).is_relative_to(folder)
    return found


class Ui:
    def __init__(self, workspace):
        self.workspace, self.ports = workspace, free_ports()
        command = ["visgain", "ui", "--prefect-port", str(self.ports[0]), "--mlflow-port", str(self.ports[1])]
        self.process = subprocess.Popen(
            command, cwd=workspace, env=environment_of(workspace), stdout=subprocess.PIPE, text=True
        )
        self.api = f"http://127.0.0.1:{self.ports[0]}/api"
        self.session = requests.Session()
        again = Retry(10, status_forcelist=[BUSY], allowed_methods=None, backoff_factor=0.05)
        self.session.mount("http://", HTTPAdapter(max_retries=again))

    def read_addresses(self):
        printed = "".join(self.process.stdout.readline() for _ in range(5))
        self.password = re.search(r"password (\S+)", printed)[1]
        self.session.auth = tuple(self.password.split(":"))
        self.prefect, self.mlflow = re.findall(r"http\S+", printed)

    def post(self, path, **body):
        reply = self.session.post(f"{self.api}/{path}", json=body)
        reply.raise_for_status()
        return reply.json()

    def start(self, name="visgain/pipeline", **parameters):
        deployment = self.session.get(f"{self.api}/deployments/name/{name}").json()["id"]
        return self.post(f"deployments/{deployment}/create_flow_run", parameters=parameters)["id"]

    def end_of(self, run):
        def ended():
            state = self.session.get(f"{self.api}/flow_runs/{run}").json()["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return wait_until(ended)

    def of_run(self, kind, run):
        return self.post(f"{kind}/filter", flow_runs={"id": {"any_": [run]}})

    def stages(self, run):
        """Of a run that is to complete, without `watch`."""
        assert self.end_of(run)["type"] == "COMPLETED", self.log(run)

        def states():  # those of tasks reach the database a little later
            found = {task["name"]: task["state_name"] for task in self.of_run("task_runs", run)}
            return "report" in found and not {"Pending", "Running"} & set(found.values()) and found

        return {name: state for name, state in wait_until(states).items() if name != "watch"}

    def log(self, run):
        entries = self.post("logs/filter", logs={"flow_run_id": {"any_": [run]}})
        return "\n".join(entry["message"] for entry in entries)

    def folder_of(self, run):
        return Path(wait_until(lambda: re.search("Working in (.+)", self.log(run)))[1])


@contextmanager
def serving_ui(workspace):
    ui = Ui(workspace)
    try:
        ui.read_addresses()
        yield ui
    finally:
        ui.process.terminate()
        ui.process.communicate()


@pytest.fixture(scope="module")
def ui(finished, tmp_path_factory):
    with serving_ui(shutil.copytree(finished, tmp_path_factory.mktemp("ui") / "work space", symlinks=True)) as ui:
        yield ui


def ran(states):
    return {name for name, state in states.items() if state == "Completed"}


def test_a_run_starts_from_the_form_and_is_found_in_mlflow_with_its_report(ui, page):
    page.goto(ui.prefect)
    page.locator("input[type=password]").fill(ui.password)
    page.get_by_role("button", name="Login").click()
    page.get_by_role("link", name="pipeline", exact=True).click()
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    expect(page.get_by_text("Share of the records to keep")).to_be_visible()
    page.get_by_role("spinbutton", name="keep").fill("0.4")
    page.get_by_role("textbox", name="Run Name").fill("from-the-form")

    def submitted():
        with page.expect_response("**/create_flow_run") as created:
            page.get_by_role("button", name="Submit").click()
        return created.value.status != BUSY and created.value

    run = wait_until(submitted, 60).json()["id"]
    assert ui.stages(run) == {stage: "Completed" if stage in AFTER_SELECTION else "Cached" for stage in STAGES}

    page.get_by_role("link", name="from-the-form").first.click()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_role("link", name="results").click()
    expect(page.get_by_role("row", name="Image records kept")).to_contain_text("6 of 15")
    report_link = page.get_by_role("link", name="Report", exact=True).get_attribute("href")

    page.goto(ui.mlflow)
    page.get_by_role("link", name="from-the-form").click()
    page.get_by_role("button", name="Expand description").click()
    with page.expect_popup() as opened:
        page.locator("p", has_text="Reused:").get_by_role("link", name="score").click()
    expect(opened.value.get_by_role("heading", name="score")).to_be_visible()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Open the report").click()
    page = opened.value
    report = page.frame_locator("iframe")
    expect(report.get_by_role("row", name="Image records kept")).to_contain_text("6 of 15")
    expect(report.locator("aside")).to_contain_text("The paper's figures: not measured here")
    report.get_by_label("Kept or dropped").select_option("kept")
    expect(report.get_by_role("status")).to_have_text("6 of 15 records")
    assert page.url.partition("?")[0] == report_link.partition("?")[0]


def test_a_run_with_nothing_to_do_skips_every_stage_and_links_their_runs(ui):
    run = ui.start()
    assert ui.stages(run) == dict.fromkeys(STAGES, "Skipped")
    assert ui.folder_of(run) == ui.workspace
    [parent] = mlflow_client(ui.workspace).search_runs(["1"], f"tags.pipeline_run = 'prefect-{run}'")
    assert parent.info.status == "FINISHED"
    assert parent.data.tags["made_by.report"] == metrics(ui.workspace, "report")["mlflow_run"]


def test_two_runs_at_once_share_their_scoring_and_record_their_own_settings(ui):
    runs = {keep: ui.start(keep=keep, reference="grey") for keep in (0.2, 0.6)}
    assert sorted(ui.stages(run)["score"] for run in runs.values()) == ["Cached", "Completed"]
    for keep, run in runs.items():
        folder = ui.folder_of(run)
        assert metrics(folder, "mask@vig")["records_kept"] == 15 * keep
        for recorded in (run_of(folder, "train@vig"), parent_of(folder, "train@vig")):
            assert recorded.data.params["arms.vig.keep"] == str(keep)
        assert parent_of(folder, "report").data.tags["pipeline_run"] == f"prefect-{run}"
    assert call(ui.workspace, "git", "status", "--short") == ""


def test_a_sweep_trains_each_combination_on_one_scoring(ui):
    run = ui.start("visgain-sweep/sweep", keeps=[0.7], seeds=[0, 1], settings={"blur.exact": True})
    states = ui.stages(run)
    assert {"score", "train@vig", "train@vig-seed1"} == {name for name in ran(states) if re.match("score|train", name)}
    [table] = [each["data"] for each in ui.of_run("artifacts", run) if each["key"] == "results"]
    assert "vig-seed1 - vig" in table


def test_one_flow_makes_the_table_of_methods(ui):
    settings = {"generate.pai.layers": [0, None], "arms.full": {"keep": 1, "tokens": "all"}}
    run = ui.start("visgain-methods/methods", rivals=["pai", "lacing"], arms=["full", "vig"], settings=settings)
    assert {name for name in ran(ui.stages(run)) if "train" in name} == {
        "train@full",
        "train@full-dual",
        "train@vig-dual",
    }
    [table] = [each["data"] for each in ui.of_run("artifacts", run) if each["key"] == "results"]
    rows = re.findall(r"^\| (greedy|pai|lacing)[^|]*\| ([^|]+?) +\|", table, re.MULTILINE)
    plain, dual = (["full", "vig", "vig - full"], ["full-dual", "vig-dual", "vig-dual - full-dual"])
    assert rows == [
        (method, arm) for method, arms in (("greedy", plain + dual), ("pai", plain), ("lacing", dual)) for arm in arms
    ]
    assert "pope.f1" in run_of(ui.folder_of(run), "decode@vig-pai").data.metrics


def test_cancelling_leaves_no_process_and_the_next_run_resumes(ui, serve, assets):
    answering = threading.Event()
    judge = serve(lambda _: answering.wait() and completion("Rating: 5"))
    shutil.copy(ui.workspace / "data/demo/assets/vocabulary.txt", assets)
    settings = {"grade.protocols.mmhal": "official", "grade.assets": str(assets), "grade.judge.url": judge.url}
    run = ui.start(settings=settings)
    folder = ui.folder_of(run)
    wait_until(lambda: judge.requests and "Running stage 'grade'" in ui.log(run))  # the log is live
    assert processes_in(folder)
    ui.post(f"flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    assert ui.end_of(run)["type"] == "CANCELLED"
    wait_until(lambda: not processes_in(folder), 30)
    answering.set()

    states = ui.stages(ui.start(settings=settings))
    assert states == {stage: "Completed" if stage in ("grade", "report") else "Skipped" for stage in STAGES}
    [cancelled] = mlflow_client(ui.workspace).search_runs(["1"], f"tags.pipeline_run = 'prefect-{run}'")
    assert cancelled.info.status == "KILLED"


def test_bad_values_are_refused_or_named(ui):
    with pytest.raises(requests.HTTPError, match="409"):
        ui.start(keep=70)
    run = ui.start(settings={"train.epocs": 2})
    assert "train.epocs: no such setting" in ui.end_of(run)["message"]
    run = ui.start(settings={"model.trust_remote_code": True})
    assert "only params.yaml itself" in ui.end_of(run)["message"]


def test_the_servers_are_only_for_this_machine_and_their_own_pages(ui):
    family = psutil.Process(ui.process.pid).children(recursive=True)
    listening = {
        tuple(each.laddr) for process in family for each in process.net_connections() if each.status == "LISTEN"
    }
    assert {host for host, _ in listening} == {"127.0.0.1"}
    assert {port for _, port in listening} >= set(ui.ports)
    foreign = {"Origin": "http://elsewhere.invalid", "Access-Control-Request-Method": "POST"}
    assert requests.options(f"{ui.api}/deployments/filter", headers=foreign).status_code == 400
    assert ui.session.get(f"{ui.api}/admin/settings").json()["server"]["analytics_enabled"] is False


@pytest.mark.parametrize("headers", [{}, {"Origin": "http://elsewhere.invalid"}, {"Host": "elsewhere.invalid"}])
def test_no_run_starts_without_the_password(ui, headers):
    deployment = ui.session.get(f"{ui.api}/deployments/name/visgain/pipeline").json()["id"]
    for auth in (None, ("visgain", "guess")):
        reply = requests.post(f"{ui.api}/deployments/{deployment}/create_flow_run", json={}, headers=headers, auth=auth)
        assert reply.status_code == 401
    assert ui.password not in requests.get(ui.api.replace("/api", "/ui-settings")).text


def test_a_busy_port_a_second_ui_and_a_folder_that_is_no_workspace_get_a_message(ui, tmp_path):
    def refusal(folder, prefect, mlflow):
        return call(folder, "visgain", "ui", "--prefect-port", str(prefect), "--mlflow-port", str(mlflow), check=False)

    first, second = free_ports()
    assert re.fullmatch(
        rf"error: port {ui.ports[0]} .*already in use.*--prefect-port\n", refusal(ui.workspace, ui.ports[0], second)
    )
    assert "--mlflow-port" in refusal(ui.workspace, first, ui.ports[1])
    assert "already running" in refusal(ui.workspace, first, second)
    assert "visgain init DIR" in refusal(tmp_path, first, second)


def only_stages(workspace, **scripts):
    """A chain of stages that run these lines of Python, in place of the pipeline."""
    stages, before = {}, "params.yaml"
    for name, script in scripts.items():
        (workspace / f"{name}.py").write_text(f"import time, pathlib\n{script}\npathlib.Path('{name}.out').touch()")
        stages[name] = {"cmd": f"python {name}.py", "deps": [before], "outs": [before := f"{name}.out"]}
    (workspace / "dvc.yaml").write_text(str({"stages": stages}))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_ui_ends_all_that_it_started(workspace, ending):
    only_stages(workspace, endless="print('work: 40% (4 of 10 steps)'); time.sleep(1000)")
    with serving_ui(workspace) as ui:
        run = ui.start()
        wait_until(lambda: [each["data"] for each in ui.of_run("artifacts", run)] == [40])
        ui.process.send_signal(ending)
        assert ui.process.wait() == (0 if ending == signal.SIGINT else -ending)
        wait_until(lambda: not processes_in(workspace), 0 if ending == signal.SIGINT else 60)
    if ending == signal.SIGINT:
        with closing(sqlite3.connect(workspace / ".prefect" / "prefect.db")) as database:
            assert database.execute("select state_type from flow_run").fetchone()[0] in ("CRASHED", "CANCELLED")


def test_the_flow_alone_waits_for_the_lock_retries_and_names_a_failure(workspace):
    hold_lock = "from dvc.repo import Repo; import time\nwith Repo().lock: print(flush=True); time.sleep(8)"
    only_stages(
        workspace,
        locked=f"import subprocess; subprocess.Popen(['python', '-c', {hold_lock!r}], stdout=-1).stdout.readline()",
        failing="raise SystemExit('error: the cause')",
        after="",
    )
    output = call(workspace, "python", "-m", "flows.pipeline", check=False)
    assert re.findall(r"Running stage '(\w+)'", output) == ["locked", "failing", "failing"]
    assert "\nerror: the stage failing failed: the cause\n" in output
    assert "Traceback" not in output
    assert mlflow_client(workspace).search_runs(["1"])[0].info.status == "FAILED"


def test_the_temporary_server_of_a_flow_alone_needs_the_password_too(workspace):
    script = """import flows, prefect, requests
with prefect.get_client(sync_client=True) as client:
    print("statuses", requests.post(f"{client.api_url}flows/filter").status_code, client.read_flows())"""
    assert "statuses 401 []" in call(workspace, "python", "-c", script)
