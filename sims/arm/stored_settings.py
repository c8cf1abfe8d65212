"""The robot settings of a stored run. xacro evaluates Python, in a file and in its arguments."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from simyard.sims.common.file_settings import StoredSettingHooks


class RobotHooks(StoredSettingHooks):
    def check_value(self, text: str, override_keys: Sequence[str]) -> str | None:
        from simyard.sims.arm.library import get_built_in_name

        if not get_built_in_name(text) and os.path.isfile(os.path.expanduser(text)):  # noqa: PTH111, PTH113
            return "is a robot file that the run has no copy of"
        return None

    def matches_copy(self, settings: Mapping[str, Any], stored_path: Path, resuming: bool) -> bool:
        from simyard.sims.arm.importer.legacy import matches_legacy_robot

        return matches_legacy_robot(settings, stored_path, resuming)


class GripperHooks(StoredSettingHooks):
    container_key = "robot"

    def check_value(self, text: str, override_keys: Sequence[str]) -> str | None:
        return "is a gripper file that would be read, and may be xacro" if text else None


class XacroArgsHooks(StoredSettingHooks):
    def check_value(self, text: str, override_keys: Sequence[str]) -> str | None:
        if "robot" in override_keys and re.search(r"[$/]", text):
            return "xacro could evaluate or include"
        return None
