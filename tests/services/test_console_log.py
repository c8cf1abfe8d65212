"""What the `simyard` logger shows on standard error, and passes to an application's handlers."""

import io
import logging

import pytest
from rich.console import Console

from simyard.services.presentation.console import open_console_log
from simyard.services.training.progress import ProgressDisplay

logger = logging.getLogger("simyard.services.example")


def test_innermost_block_decides_whether_progress_is_shown(capsys):
    with open_console_log(progress=True):
        logger.info("[bold]100%[/bold] :smile:")
        with open_console_log(progress=False):
            logger.info("inner")
        logger.info("outer")
    logger.info("outside")
    assert capsys.readouterr().err == "[bold]100%[/bold] :smile:\nouter\n"


def test_warning_is_shown_redacted_without_progress(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with open_console_log(progress=False):
        logger.warning("Cannot use %s", "https://user:hunter2@example.com/run")
    stderr = capsys.readouterr().err
    assert stderr.count("example.com/run") == 1
    assert "hunter2" not in stderr


@pytest.mark.parametrize(
    ("level", "expected"),
    [(logging.INFO, ["info", "warning"]), (logging.WARNING, ["warning"]), (logging.ERROR, [])],
)
def test_application_handlers_get_the_records_of_their_level(caplog, capsys, level, expected):
    caplog.set_level(level)
    caplog.handler.setLevel(logging.NOTSET)
    with open_console_log(progress=False):
        logger.info("info")
        logger.warning("warning")
    assert caplog.messages == expected
    assert capsys.readouterr().err == ""
    assert logging.getLogger("simyard").level == logging.NOTSET


@pytest.mark.parametrize("width", [40, 120])
def test_progress_bar_is_one_line_in_a_terminal(monkeypatch, width):
    output = io.StringIO()
    console = Console(file=output, force_terminal=True, width=width, _environ={})
    monkeypatch.setattr("simyard.services.training.progress.get_console", lambda: console)
    display = ProgressDisplay()
    for steps in (500, 1000):
        row = {"steps": steps, "restarts": 0, "steps_per_second": 9.0, "progress": steps / 1000}
        display.on_metrics(row)
    display.on_training_end()
    assert "100%" in output.getvalue()
    assert output.getvalue().count("\n") == 1
