"""The base class of every group of settings."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from simyard.sims.common.errors import InputError, make_unknown_name_error
from simyard.sims.common.redaction import redact_secrets


def normalize_key(key: str) -> str:
    """Return `key` in lower case, with underscores for hyphens."""
    return key.lower().replace("-", "_")


class Settings(BaseModel):
    """Frozen, validated values. Each field's docstring is its help in `simyard list`."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any], prefix: str = "") -> Self:
        """Validate a user's values. Messages name each key with `prefix` before it."""
        values = {normalize_key(key): value for key, value in values.items()}
        for key, value in values.items():
            if key not in cls.model_fields:
                raise make_unknown_name_error(
                    "setting", prefix + key, (prefix + name for name in cls.model_fields)
                )
            # Pydantic would read `true` as the number 1.
            if isinstance(value, bool) and "bool" not in str(cls.model_fields[key].annotation):
                raise InputError(
                    f"Bad value {value!r} for {prefix}{key}: it does not accept a boolean."
                )
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            key = str(first_error["loc"][0])
            reason = (
                first_error["msg"]
                .replace("Input", "it")
                .replace("valid tuple", "list, like [a, b]")
            )
            value = redact_secrets(values)[key]
            raise InputError(f"Bad value {value!r} for {prefix}{key}: {reason}.") from None
