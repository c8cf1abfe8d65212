"""A sweep's trial on another node keeps its run directory on the driver's node up to date."""

import pickle

from simyard.services.runs.driver_mirror import MirroredRun


def run_on_driver(function):
    return pickle.loads(pickle.dumps(function))()


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_changes_reach_the_driver_and_the_next_node(tmp_path):
    driver_path = tmp_path / "driver/seed-0"
    first_run = MirroredRun(tmp_path / "first", str(driver_path), run_on_driver)
    with first_run.hold_lock():
        (first_run.path / "checkpoints").mkdir()
        for name in ("run.json", "result.json", "metrics.jsonl", "checkpoints/1.safetensors"):
            (first_run.path / name).write_text(name)
        first_run.sync_to_store()
    second_run = MirroredRun(tmp_path / "second", str(driver_path), run_on_driver)
    with second_run.hold_lock():
        assert read_files(second_run.path) == read_files(first_run.path)
        second_run.result_file.unlink()
        (second_run.path / "checkpoints/1.safetensors").rename(
            second_run.path / "checkpoints/2.safetensors"
        )
        with second_run.metrics_file.open("a") as file:
            file.write(" appended")
        second_run.sync_to_store()
    assert read_files(driver_path) == {
        "run.json": "run.json",
        "metrics.jsonl": "metrics.jsonl appended",
        "checkpoints/2.safetensors": "checkpoints/1.safetensors",
    }
