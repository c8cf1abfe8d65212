"""Error messages for deeply nested settings and operating system errors."""

import errno
import sys

import pytest

from simyard.services import InputError, cli
from simyard.services.config.loader import load_config, parse_assignments, parse_variations


def make_nested_array(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "value",
    [
        make_nested_array(40),
        make_nested_array(5000),
        "{a=" * 5000 + "1" + "}" * 5000,
        "{" + "a." * 900 + "a=1}",
    ],
    ids=["array", "deep_array", "table", "dotted_key"],
)
def test_deeply_nested_toml_is_rejected(tmp_path, value):
    config = tmp_path / "config.toml"
    config.write_text(f"[task]\nx = {value}\n")
    with pytest.raises(InputError, match=r"config\.toml is nested deeper than the limit of 32"):
        load_config(config, None)
    with pytest.raises(InputError, match="nested deeper"):
        parse_assignments([f"task.x={value}"])
    with pytest.raises(InputError, match="nested deeper"):
        parse_variations([f"task.x=1,{value}"])


def test_circular_setting_is_rejected():
    value = []
    value += [value, value]
    with pytest.raises(InputError, match="nested deeper"):
        load_config(None, {"task.x": value})


def test_moderate_nesting_is_accepted():
    settings = parse_assignments([f"task.x={make_nested_array(20)}"])
    assert str(load_config(None, settings)["task"]["x"]) == make_nested_array(20)


def test_oversized_integer_is_rejected():
    with pytest.raises(InputError, match="too many digits"):
        parse_assignments(["seed=" + "9" * 5000])


def test_full_disk_message_names_the_path(monkeypatch, capsys):
    def raise_disk_full(prog_name):
        raise OSError(errno.ENOSPC, "No space left on device", "runs/a/run.json")

    monkeypatch.setattr(cli, "app", raise_disk_full)
    monkeypatch.setattr(cli, "_install_interrupt_handlers", lambda: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "path_importer_cache", {**sys.path_importer_cache})
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert capsys.readouterr().err == "simyard: runs/a/run.json: No space left on device.\n"
