"""Changing settings in a config file's text, while keeping its comments and layout."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import tomlkit

from simyard.sims.common.settings import normalize_key

_BYTE_ORDER_MARK = "\ufeff"


def set_task_settings(text: str, settings: Mapping[str, Any]) -> str:
    """Return the TOML `text` with `task.KEY` set for each key of `settings`."""
    content = text.removeprefix(_BYTE_ORDER_MARK).replace("\r\n", "\n")
    document = tomlkit.parse(content if content.endswith("\n") or not content else f"{content}\n")
    for name, value in settings.items():
        for table, key in _find_task_setting(document, name) or [(_get_task_table(document), name)]:
            table[key] = value
    content = tomlkit.dumps(document)
    if "\r\n" in text:
        content = content.replace("\n", "\r\n")
    return _BYTE_ORDER_MARK + content if text.startswith(_BYTE_ORDER_MARK) else content


def _find_task_setting(document: Any, name: str) -> list[tuple[MutableMapping[str, Any], str]]:
    """Return the table and key of each spelling of `task.name` that `load_config` accepts."""
    locations = []
    for key, value in document.items():
        if normalize_key(key) == f"task.{name}":
            locations.append((document, key))
        elif normalize_key(key) == "task":
            locations += [
                (value, inner_key) for inner_key in value if normalize_key(inner_key) == name
            ]
    return locations


def _get_task_table(document: Any) -> Any:
    key = next((key for key in document if normalize_key(key) == "task"), "task")
    if key not in document:
        document[key] = tomlkit.table()
    return document[key]
