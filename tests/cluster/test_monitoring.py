"""Monitoring replaces none of the user's files, and never stops a run."""

import pytest

from simyard.cluster.monitoring import metrics
from simyard.cluster.monitoring.configs import write_configs
from simyard.services import InputError, train

URLS = ("http://127.0.0.1:8265", "http://127.0.0.1:9090")


@pytest.fixture
def environment_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "first-token")


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.usefixtures("environment_token")
@pytest.mark.parametrize(
    "name", ["prometheus.yml", ".gitignore", ".token", "grafana/boards/simyard.json", "data/block"]
)
def test_user_file_is_not_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("the user's")
    with pytest.raises(InputError, match=f"{name.removesuffix('/block')} was not written by"):
        write_configs(tmp_path, *URLS)
    assert read_tree(tmp_path) == {tmp_path / name: b"the user's"}


@pytest.mark.usefixtures("environment_token")
def test_generated_files_are_updated_until_edited(tmp_path, monkeypatch):
    write_configs(tmp_path, *URLS)
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("RAY_AUTH_TOKEN", "second-token")
    config = write_configs(tmp_path, "http://127.0.0.2:8265", URLS[1])["prometheus_config"]
    assert "127.0.0.2" in config.read_text()
    assert (tmp_path / ".token").read_text() == "second-token"
    assert (tmp_path / ".token").stat().st_mode & 0o777 == 0o600

    config.write_text(config.read_text() + "# An edit\n")
    expected = read_tree(tmp_path)
    with pytest.raises(InputError, match="has been edited"):
        write_configs(tmp_path, *URLS)
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("runs/it's a run", "runs/it's a run"),
        ("runs/größe", "runs/gr%C3%B6%C3%9Fe"),
        ("a\nb\udcff", "a%0Ab\\udcff"),
        ("s3://user:swordfish@bucket/run", "s3://<redacted>@bucket/run"),
        ("a" * 300 + "end", "a" * 252 + "end"),
    ],
    ids=["ascii", "umlauts", "undecodable", "credentials", "long"],
)
def test_labels_are_printable_ascii(text, expected):
    assert metrics.encode_label(text) == expected


def test_gauge_failure_is_logged_once(monkeypatch, caplog):
    def raise_error(*_):
        raise RuntimeError("no metrics agent")

    monkeypatch.setattr(metrics, "Gauge", raise_error)
    monkeypatch.setattr(metrics, "_PUBLISH_INTERVAL_SECONDS", 0)
    publisher = metrics.MetricsPublisher("run", "task")
    publisher.publish_metrics({"steps": 1})
    publisher.publish_metrics({"steps": 2})
    assert caplog.text.count("no metrics agent") == 1


@pytest.mark.long
@pytest.mark.usefixtures("ray_session")
def test_training_on_actors_accepts_non_ascii_names(tmp_path, caplog):
    def größe():  # The task's name labels the actors too.
        import gymnasium

        return gymnasium.make("CartPole-v1")

    out = tmp_path / "größe"
    settings = {"eval_episodes": 2}
    result = train(größe, steps=4000, workers=1, out=out, progress=False, settings=settings)
    assert result["steps"] >= 4000
    assert "Prometheus" not in caplog.text
