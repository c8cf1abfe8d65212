"""Real, separate Ray nodes. The workers have neither simyard nor the user's files."""

import inspect
import json
import re
import shutil
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import psutil
import pybullet_data
import pytest
from nodes import (
    ADDRESS,
    DASHBOARD,
    SIMYARD,
    Cluster,
    can_create_namespaces,
    find_actor_processes,
    wait_until,
)
from tiny_envs import ContextualBanditEnv

from simyard.services import load_policy, train
from simyard.services.runs.directory import RunDirectory

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not can_create_namespaces(), reason="needs root, for namespaces"),
]
USER_TASK_SOURCE = """
import gymnasium, numpy as np, pathlib, socket

class Reader(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, api_key=""):
        from helpers import read_reward
        if api_key:
            print("Connecting with", api_key, "of length", len(api_key))
        self.reward = read_reward(pathlib.Path("meshes/reward.txt"))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        return self.side, {}

    def step(self, action):
        if not pathlib.Path(".gitignore").exists():  # In the uploaded copy
            for name in (".env", "id_rsa", "notes.txt"):
                assert not pathlib.Path(name).exists(), "a secret was uploaded"
        return self.side, self.reward * (action == self.side), True, False, {}
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(delay_ms=20 if shutil.which("wirefilter") else 0) as running_cluster:
        running_cluster.workers = [
            running_cluster.add_node(1),
            running_cluster.add_node(1, "--num-gpus", 1),
        ]
        yield running_cluster


@pytest.fixture(scope="module")
def client_machine(cluster):
    """A machine that can reach the cluster, but is not one of its nodes."""
    return cluster.add_machine()


def write_user_task(machine):
    (machine.working_directory / "meshes").mkdir(exist_ok=True)
    texts = {
        "mine.py": USER_TASK_SOURCE,
        "helpers.py": "def read_reward(path): return float(path.read_text())",
        "meshes/reward.txt": "7",
        ".gitignore": "meshes/\nnotes.txt",
        ".env": "secret",
        "id_rsa": "secret",
        "notes.txt": "secret",
    }
    for name, text in texts.items():
        (machine.working_directory / name).write_text(text)


def run_simyard(machine, *arguments, **options):
    return json.loads(machine.check_output(SIMYARD, *arguments, "--json", **options))


def read_metrics(machine, run):
    return RunDirectory(machine.working_directory / run).load_metrics()


def test_elastic_run_survives_node_and_head_failure():
    """It comes first, so that the shared cluster's idle processes do not slow it down."""

    def get_worker_counts():
        assert run.poll() is None, run.stderr.read()
        return [row["workers"] for row in read_metrics(head, "run")[-1:]]

    with Cluster(head_cpus=1) as cluster:
        head = cluster.head
        command = "train", "CartPole-v1", "--async", "--address", ADDRESS, "--out", "run"
        settings = "--set", "checkpoint_seconds=1", "--set", "cluster.patience=5"
        run = head.start_process(SIMYARD, *command, *settings, "--steps", 1e9)
        wait_until(lambda: get_worker_counts() == [1])
        node = cluster.add_node()
        wait_until(lambda: get_worker_counts() == [2])
        assert len(find_actor_processes(node.list_processes(), "SimActor")) == 1
        node.disconnect_network()
        wait_until(lambda: read_metrics(head, "run")[-1]["restarts"] and get_worker_counts() == [1])

        head.kill_processes()
        saved_counters = (
            RunDirectory(head.working_directory / "run").load_latest_checkpoint().counters
        )
        cluster.start_head(1)
        result = run_simyard(head, *command, "--steps", saved_counters.steps + 5000)
        assert saved_counters.steps + 5000 <= result["steps"] < saved_counters.steps + 15_000
        assert result["restarts"] == saved_counters.restarts
        assert result["eval"]["metrics"]["return"]["mean"] > 100


def test_user_code_and_required_ignored_files_are_uploaded(cluster):
    write_user_task(cluster.head)
    flags = "--address", ADDRESS, "--steps", 16_000, "--learners", 2, "--set", "algo.epochs=2"
    result = run_simyard(cluster.head, "train", "mine:Reader", *flags, "--out", "own")
    assert result["eval"]["metrics"]["return"]["mean"] == 7
    assert read_metrics(cluster.head, "own")[-1]["workers"] == 2
    assert not any((node.working_directory / "mine.py").exists() for node in cluster.workers)


def test_user_algorithm_is_uploaded(cluster):
    shutil.copy(Path(__file__).parents[2] / "examples" / "td3.py", cluster.head.working_directory)
    flags = "--address", ADDRESS, "--workers", 2, "--steps", 1500, "--set", "eval_episodes=1"
    run_simyard(cluster.head, "train", "Pendulum-v1", "--algo", "td3:TD3", *flags, "--out", "td3")
    assert read_metrics(cluster.head, "td3")[-1]["value_loss"] > 0
    assert not any((node.working_directory / "td3.py").exists() for node in cluster.workers)


def test_robot_file_outside_working_directory_reaches_nodes(cluster):
    shutil.copytree(f"{pybullet_data.getDataPath()}/kuka_iiwa", cluster.head.disk / "home/arm")
    flags = "--agent", "random", "--episodes", 4, "--set", "task.robot=~/arm/model.urdf"
    cluster_flags = "--address", ADDRESS, "--workers", 1
    cluster_result = run_simyard(cluster.head, "eval", "arm-reach", *flags, *cluster_flags)
    assert cluster_result == run_simyard(cluster.head, "eval", "arm-reach", *flags)


def test_cluster_policy_matches_single_process(cluster, tmp_path):
    flags = "--steps", 20_000, "--address", "auto", "--out", "same"
    run_simyard(cluster.head, "train", "CartPole-v1", *flags)
    train("CartPole-v1", steps=20_000, workers=0, out=tmp_path, progress=False)
    cluster_policy_file = cluster.head.working_directory / "same/policy.safetensors"
    assert cluster_policy_file.read_bytes() == (tmp_path / "policy.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        ([ADDRESS], {"RAY_AUTH_TOKEN": "0" * 64}, "Authentication failed"),
        ([ADDRESS], {"RAY_AUTH_TOKEN": ""}, "Authentication failed"),
        (["10.77.0.1:1"], {}, "Cannot reach a Ray cluster"),
        ([DASHBOARD], {}, "simyard job submit"),
        ([ADDRESS, "--workers", 3, "--envs", 256], {}, "3 workers need 3 CPUs, and there are 2"),
        ([ADDRESS, "--set", "cluster.learner_gpus=1"], {}, "JAX on its node finds none"),
    ],
)
def test_invalid_cluster_request_is_rejected(cluster, flags, env, message):
    result = cluster.head.run_command(SIMYARD, "train", "CartPole-v1", "--address", *flags, env=env)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_sweep_copies_runs_to_driver(cluster):
    write_user_task(cluster.head)
    flags = "--address", ADDRESS, "--steps", 9000, "--seeds", 1, "--out", "swept"
    result = run_simyard(cluster.head, "sweep", "mine:Reader", *flags)
    assert result["settings"]["default"]["metrics"]["return"]["mean"] == 7
    assert load_policy(cluster.head.working_directory / "swept/default/seed-0")(1) == 1


def test_job_stop_resume_and_fetch(cluster, client_machine):
    def run_job_command(*arguments):
        return run_simyard(client_machine, "job", *arguments, "--address", DASHBOARD)

    write_user_task(client_machine)
    (client_machine.working_directory / "set up.toml").write_text(
        "eval_episodes = 12\n[algo]\nepochs = 2"
    )
    name = "it's $(a) run"
    out = cluster.environment["HOME"] + f"/{name}"
    submit_arguments = "submit", "mine:Reader", "--config", "set up.toml", "--out", out
    submit_arguments += "--set", "task.api_key=hunter2222"
    first_job_id = run_job_command(*submit_arguments, "--steps", "1e9")["id"]
    with suppress(AssertionError):  # After a timeout, the job's state gives the cause.
        wait_until(lambda: read_metrics(cluster.head, f"../home/{name}"))
    state = run_job_command("status", first_job_id)
    assert state["status"] == "RUNNING", state["message"]
    assert run_job_command("stop", first_job_id)["status"] == "STOPPED"
    log = client_machine.check_output(SIMYARD, "job", "logs", first_job_id, "--address", DASHBOARD)
    saved_steps = int(re.search(r"Saved step ([\d,]+)", log)[1].replace(",", ""))

    second_job = run_job_command(*submit_arguments, "--steps", saved_steps + 9000, "--wait")
    assert [job["status"] for job in run_job_command("list")["jobs"]] == ["STOPPED", "SUCCEEDED"]
    fetched = RunDirectory(
        client_machine.working_directory / run_job_command("fetch", second_job["id"])["run"]
    )
    assert fetched.load_result()["eval"]["episodes"] == 12
    assert fetched.load_metrics()[0]["steps"] <= saved_steps < fetched.load_result()["steps"]
    assert load_policy(fetched.path)(1) == 1

    assert "Connecting with <redacted> of length 10" in log
    log_directory = next(cluster.head.disk.glob("ray/session_2*/logs"))
    job_logs = [path.read_text() for path in log_directory.glob("job*/**/*.log")]
    job_logs += [path.read_text() for path in log_directory.glob("job-driver-*")]
    assert not [text for text in job_logs if "hunter2222" in text]
    fetch_logs = [path.read_text() for path in log_directory.glob("job-driver-raysubmit_*")]
    assert [len(text) < 2000 for text in fetch_logs] == [True]
    assert not list(log_directory.glob("simyard-fetch-*"))
    assert not list(cluster.head.disk.glob("tmp.*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["job", "submit", "CartPole-v1", "--out", "runs/a"], "object store's URL"),
        (["job", "submit", "CartPole-v1", "--out", "/a", "--set", "algo.epoch=1"], "algo.epochs"),
        (["job", "submit", "Pendulum-v1", "--out", "/a", "--algo=sac", "--async"], "is for ppo"),
        (["job", "status", "nothing"], "Unknown job"),
    ],
)
def test_invalid_job_is_rejected_before_submission(client_machine, arguments, message):
    result = client_machine.run_command(SIMYARD, *arguments, "--address", DASHBOARD)
    assert result.returncode == 2, result.stderr
    assert message in result.stderr


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus")
def test_grafana_panels_and_dashboard_actor_names(cluster):
    head = cluster.head
    token = cluster.environment["RAY_AUTH_TOKEN"]

    def http_get(url, with_token=False):
        script = (
            "import sys, requests; print(requests.get(sys.argv[1], "
            "headers={'Authorization': 'Bearer ' + sys.argv[2]}).text)"
        )
        return head.run_command(
            sys.executable, "-c", script, url, token if with_token else ""
        ).stdout

    def query_prometheus(query):
        response = http_get(f"http://127.0.0.1:9090/api/v1/query?query={quote(query)}")
        return response.startswith("{") and json.loads(response)["data"]["result"]

    shutil.copy(inspect.getfile(ContextualBanditEnv), head.working_directory)
    task = f"{ContextualBanditEnv.__module__}:{ContextualBanditEnv.__name__}"
    monitor = head.start_process(SIMYARD, "monitor", "--json")
    run = head.start_process(
        SIMYARD, "train", task, "--steps", 1e9, "--out", "seen", "--address", ADDRESS
    )
    files = json.loads(monitor.stdout.readline())
    grafana_dashboard = json.loads(
        (head.working_directory / "monitoring/grafana/boards/simyard.json").read_text()
    )
    wait_until(lambda: query_prometheus("ray_simyard_steps"))
    for panel in grafana_dashboard["panels"]:
        query = panel["targets"][0]["expr"].replace("$run", "seen")
        series = wait_until(partial(query_prometheus, query), 30)
        assert {entry["metric"]["run"] for entry in series} == {"seen"}
    wait_until(lambda: len(query_prometheus('ray_simyard_update_seconds{run="seen"}')) == 5, 30)
    assert token not in (head.working_directory / "monitoring/prometheus.yml").read_text()
    assert token not in json.dumps(files)

    response = json.loads(http_get(f"{DASHBOARD}/api/v0/actors?detail=1&limit=1000", True))
    actor_ids = {
        actor["repr_name"]: actor["actor_id"]
        for actor in response["data"]["result"]["result"]
        if actor["state"] == "ALIVE"
    }
    for role in ("learner 0", "sim 0", "sim 1"):
        assert f"{ContextualBanditEnv.__name__} {role}" in actor_ids
    learner_id = actor_ids[f"{ContextualBanditEnv.__name__} learner 0"]
    assert "steps/s" in http_get(
        f"{DASHBOARD}/api/v0/logs/file?suffix=err&actor_id={learner_id}", True
    )
    for process in (run, monitor):
        psutil.Process(process.pid).children()[0].send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
    assert "[progress]" not in run.stderr.read()
    assert not [process for process in head.list_processes() if process.name() == "prometheus"]
