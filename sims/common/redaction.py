"""Redaction of credentials from stored files and messages.

A secret is the value of a setting with a name such as `api_key` or `password`, at any depth, or a
credential inside a string: userinfo, a query parameter, a command-line option or an HTTP header.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "<redacted>"

_MIN_SECRET_LENGTH = 4
# Under a strong name, every string is a secret.
_STRONG_WORD = r"""(?:(?:pass(?:word|wd|phrase|code)|secret|credential|authorization)s?
    | (?:api|access|auth|bearer|refresh|session)_?tokens?
    | (?:api|access|account|admin|app|auth|client|deploy|encryption|licen[cs]e|master|private|secret
        |service|session|shared|signing|ssh|subscription)_?key(?:s|_?id)?
    | (?:db|user|admin|proxy)_?pass | (?<![a-z])(?:bearer|creds|jwt|pwd))"""
_STRONG_NAME = re.compile(rf"{_STRONG_WORD}(?![a-z]) | (^|_)(pass|pw)$", re.VERBOSE)
_STRONG_SUFFIX = re.compile(rf"({_STRONG_WORD} | (^|_)(o?auth|cookie|pass|pw))$", re.VERBOSE)
# Under a weak name, a value is a secret unless it is a word, a vocabulary index or a tag.
_WEAK_NAME = re.compile(r"((^|_)(o?auth|cookie)|token)$")
_ORDINARY_VALUE = re.compile(
    r"(?!(?i:.*(secret|pass)))(.{1,3}|[A-Z]?[a-z]{1,9}|\d{1,6}|[<\[].*[>\]]|oauth\d|api.?key)"
)
# Under an ambiguous name, such as `obs_key` or `openai_key`, only a generated key is a secret.
_AMBIGUOUS_NAME = re.compile(r"key$|(^|_)(auth|key|token)s?(_|$)")
_GENERATED_KEY = re.compile(r"^(sk|pk|hf|gh[pos]|xox\w)[-_]\S{6}|(?=[A-Za-z]*\d)[A-Za-z\d]{16}")
_ORDINARY_NAME = re.compile(
    r"""_(count|dir|directory|env|file|len|length|mode|name|path|size|type|var|words?)$
    | (^|_)(bos|cls|empty|end|eos|goal|mask|pad|padding|per|player|sep|start|stop|target|unk)_token$
    | (^|_)(allow|backward|band|can|first|forward|high|low|on|per|render|second|to)_pass$""",
    re.VERBOSE,
)
_SIGNED_PARAMETER = re.compile(r"(?i)key|sig|hmac|.*signature")
_OPTION = r"(?<![\w-])--(?P<name>[\w-]{1,64})"
# Each match ends with `secret`. If it has a `name`, that decides as a setting's name does.
_EMBEDDED_SECRETS = [
    re.compile(pattern, re.VERBOSE)
    for pattern in (
        # A URL's userinfo. An unescaped password may contain / and @, so it is told from a port
        # by the host before it or the path after it. In Azure's and SSH's URLs, NAME@ is public.
        r"""(?<=://) (?!(?:localhost|[\w-]+\.[\w.-]+):\d+[/?#])
        (?P<secret>[^\s/:"\[]*:(?!\d+(?:[?#]|/[^\s@]*(?:\?|/@|@v\d)))(?:(?!://)[^\s"])*
        | (?<!abfs://)(?<!abfss://)(?<!az://)(?<!ssh://)[^\s/?#"]+)(?=@)""",
        # Userinfo without a scheme. The port or address tells it from module:Class@controller.
        r"""(?<![^\s="']) (?P<secret>[\w.-]+:(?!//)[^\s"]{1,128})
        (?=@(?:[\w.-]+:\d{2,5}\b|tcp\(|localhost\b|\d+\.\d+\.|[\w.-]+\.(?:com|io|net|org)\b))""",
        r"""(?:(?<=[?&;#])\ ?|\b(?=password=))(?P<name>[\w.-]{1,64})=(?P<secret>[^\s&;#"']+)""",
        rf"""{_OPTION}(?:=|\ (?!-))["']?(?P<secret>[^\s"']+)""",
        r""" "(?P<name>[\w.-]{1,64})":\ ?"(?P<secret>[^"]+)""",
        r"""(?i)\b(?P<name>authorization|x-[\w-]{1,64}):\ ?
        (?:(?:api-?key|basic|bearer|bot|digest|key|negotiate|ntlm|token)\ )?(?P<secret>[^\s"']+)""",
        r"\bBearer\ (?P<secret>[\w.~+/=-]{8,})",
        r"(?<![\w/-])(?P<secret>(?:(?:sk|xox\w)-[\w-]{0,40}|hf_|gh[pos]_)[A-Za-z\d]{20}[\w-]*)",
    )
]

_registered_secrets: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Return whether `name` is like `task.api_key`, and unlike `max_tokens` or `key_position`."""
    words = _normalize_name(name)
    return bool(_STRONG_NAME.search(words) or _WEAK_NAME.search(words))


def redact_secrets(value: Any) -> Any:
    """Return a copy of a string, list or mapping with `REDACTED` for each secret. Idempotent."""
    return _replace_secrets(value, "", lambda _: REDACTED)


def contains_secret(value: Any) -> bool:
    return bool(_find_secrets(value))


def register_secrets(value: Any) -> None:
    """Make `redact_text` mask the secrets in `value`, in this process, wherever they appear."""
    for secret in _find_secrets(value):
        password = secret.partition(":")[2]
        forms = {secret, password, unquote(password), quote(secret, safe=""), repr(secret)[1:-1]}
        _registered_secrets.update(form for form in forms if len(form) >= _MIN_SECRET_LENGTH)


def redact_text(text: str) -> str:
    """Return a message or log without its embedded credentials and the registered secrets."""
    text = _replace_embedded_secrets(text, lambda _: REDACTED)
    for secret in sorted(_registered_secrets, key=len, reverse=True):
        if secret in text:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", REDACTED, text)
    return text


def _find_secrets(value: Any) -> list[str]:
    secrets = []

    def collect_secret(secret: str) -> str:
        secrets.append(secret)
        return REDACTED

    _replace_secrets(value, "", collect_secret)
    return [secret for secret in secrets if secret != REDACTED]


def _normalize_name(name: str) -> str:
    """Return `name` in snake case, or "" if it is like `password_file` or `pad_token`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower().rstrip("_0123456789")
    return "" if _ORDINARY_NAME.search(words) else words


def _is_secret_value(name: str, value: str) -> bool:
    words = _normalize_name(name)
    if _STRONG_NAME.search(words):
        return True
    if _WEAK_NAME.search(words):
        return not _ORDINARY_VALUE.fullmatch(value)
    return bool(_AMBIGUOUS_NAME.search(words) and _GENERATED_KEY.search(value))


def _replace_secrets(value: Any, name: str, replace: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        if value and _is_secret_value(name, value):
            return replace(value)
        return _replace_embedded_secrets(value, replace)
    if not isinstance(value, Mapping | list | tuple | int):
        return value
    # A table or a number needs the word at the end: `secrets_found` may be a metric.
    words = _normalize_name(name)
    is_strong = bool(_STRONG_SUFFIX.search(words))
    if isinstance(value, int):
        # TOML reads password=123456 as an integer, but secret=7 is a game's parameter.
        is_long = abs(value) >= 10 ** (_MIN_SECRET_LENGTH - 1)
        is_secret = is_long and (is_strong or _WEAK_NAME.search(words))
        return replace(str(value)) if is_secret and _is_secret_value(name, str(value)) else value
    if is_strong:
        name = "secret"
    if isinstance(value, Mapping):
        return {
            key: _replace_secrets(item, name if is_strong else str(key), replace)
            for key, item in value.items()
        }
    items = []
    for previous, item in pairwise(["", *value]):  # As in ["--api-key", "abc"]
        is_option = isinstance(previous, str) and re.fullmatch(_OPTION, previous)
        item_name = previous if is_option and not str(item).startswith("--") else name
        items.append(_replace_secrets(item, item_name, replace))
    return items if isinstance(value, list) else tuple(items)


def _replace_embedded_secrets(text: str, replace: Callable[[str], str]) -> str:
    for pattern in _EMBEDDED_SECRETS:
        text = pattern.sub(partial(_replace_match, replace), text)
    return text


def _replace_match(replace: Callable[[str], str], match: re.Match[str]) -> str:
    name = match.groupdict().get("name")
    secret = match["secret"]
    is_signature = name and match[0].startswith(f"{name}=") and _SIGNED_PARAMETER.fullmatch(name)
    if name and not (is_signature or _is_secret_value(name, secret)):
        return match[0]
    return match[0].removesuffix(secret) + replace(secret)
