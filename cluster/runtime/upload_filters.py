"""Which of the user's files must not be uploaded: git-ignored files and credentials."""

import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from dulwich.config import StackedConfig
from dulwich.ignore import IgnoreFilter, IgnoreFilterManager, default_user_ignore_filter_path

from simyard.sims.common.redaction import contains_secret, is_secret_name

_KEY_DIRECTORIES = {".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker", ".ray", "gcloud"}
_KEY_NAME_PATTERNS = (
    *("id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*", "*.pem", "*.key", "*.ppk", "*.p8"),
    *("*.p12", "*.pfx", "*.jks", "*.keystore", "*.keytab", "*.kdbx", "*.gpg", "*.ovpn"),
    *("*.secret", "*.token", "*.env", ".env*", "*netrc", ".pypirc", ".npmrc", ".pgpass"),
    *("*kubeconfig*", "rclone.conf", "*.tfstate*", "*.tfvars"),
    *("kaggle.json", "tokens.json", "cookies.txt"),
)
# A word counts only for these suffixes: token.stl is a mesh, and credentials.py is code.
_CONFIG_SUFFIXES = {
    *("", ".bak", ".cfg", ".conf", ".csv", ".ini", ".json", ".pickle", ".properties"),
    *(".toml", ".txt", ".xml", ".yaml", ".yml"),
}
# Names that suggest a credential for a file, but not for a setting
_KEY_FILE_STEM = re.compile(r"(?<![a-z])((?<!answer.)key$|service.?account)")
_KEY_DIRECTORY_WORDS = {"credentials", "secrets"}
_PRIVATE_KEY_CONTENT = re.compile(
    rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(\s|\\[rn])+[\w+/-]{7}"
    rb"|^PuTTY-User-Key-File-|AGE-SECRET-KEY-1\w{20}|Access key ID,Secret access key"
    rb"|(?i:aws_secret_access_key)\W{1,6}[A-Za-z0-9+/]{40}"
)
_CONTENT_SCAN_BYTES = 2**16
_MAX_CONFIG_BYTES = 2**14
# In TOML, YAML, INI or a shell script. A ${VARIABLE} or a null is no value.
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export\ )?([\w.-]+)[ \t]*[:=][ \t]*["']?(?!(?i:null|none|true|false)\b)
    (\w[^\s"']*)["']?[ \t\r]*(?:\#.*)?$""",
    re.MULTILINE | re.VERBOSE,
)


def is_key_like(path: Path) -> bool:
    """Return whether the file's name, its symlink target or its content suggests a credential."""
    target = path.resolve()
    if target.parent.name in _KEY_DIRECTORIES or _has_key_name(path) or _has_key_name(target):
        return True
    with path.open("rb") as file:
        content = file.read(_CONTENT_SCAN_BYTES)
    if _PRIVATE_KEY_CONTENT.search(content):
        return True
    if len(content) > _MAX_CONFIG_BYTES or path.suffix.lower() not in _CONFIG_SUFFIXES:
        return False
    text = content.decode(errors="replace").strip()
    # A file that holds a single word is the value of a setting with the file's name.
    assignments = [(path.stem, text)] if re.fullmatch(r"[\w+/=-]+", text) else []
    assignments += _ASSIGNMENT.findall(text)
    return contains_secret([text, *({name: value} for name, value in assignments)])


def _has_key_name(path: Path) -> bool:
    name = path.name.lower()
    has_key_word = (
        any(map(is_secret_name, path.stem.split(".")))
        or _KEY_FILE_STEM.search(path.stem.lower())
        or path.parent.name in _KEY_DIRECTORY_WORDS
    )
    if has_key_word and path.suffix.lower() in _CONFIG_SUFFIXES:
        return True
    return any(fnmatch(name, pattern) for pattern in _KEY_NAME_PATTERNS)


class GitIgnoreMatcher:
    """Git's ignore rules, for absolute paths in any repository or in none. Git is not run."""

    def __init__(self) -> None:
        self._managers: dict[Path, IgnoreFilterManager] = {}
        self._roots: dict[Path, Path] = {}

    def is_ignored(self, path: Path) -> bool:
        """A directory is ignored only if no negation can re-include a file below it."""
        return any(map(self._matches_rules, {path, path.resolve()}))

    def _matches_rules(self, path: Path) -> bool:
        root = self._find_root(path.parent)
        if root not in self._managers:
            self._managers[root] = _load_manager(root)
        relative_path = path.relative_to(root).as_posix()
        if path.is_dir():
            return self._managers[root].may_prune_directory(f"{relative_path}/")
        return bool(self._managers[root].is_ignored(relative_path))

    def _find_root(self, directory: Path) -> Path:
        """Return the repository's root, or the file system's if there is no repository."""
        if directory not in self._roots:
            is_root = directory == directory.parent or (directory / ".git").exists()
            self._roots[directory] = directory if is_root else self._find_root(directory.parent)
        return self._roots[directory]


def _load_manager(root: Path) -> IgnoreFilterManager:
    user_file = Path(default_user_ignore_filter_path(StackedConfig.default())).expanduser()
    filters = []
    for path in (user_file, root / ".git/info/exclude"):
        with suppress(OSError):
            filters.append(IgnoreFilter.from_path(path))
    return IgnoreFilterManager(str(root), filters, ignorecase=False)
