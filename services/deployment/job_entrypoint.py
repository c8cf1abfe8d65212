"""A job's entrypoint: the `simyard` command, with its arguments read from an uploaded file."""

import io
import json
import sys
from pathlib import Path

from simyard.cluster.runtime.upload import ARGUMENTS_FILE, read_omissions
from simyard.services.cli import main
from simyard.sims.common.redaction import redact_text


class _RedactingStream(io.TextIOWrapper):
    """Redacts secrets from the job log, which includes output from environments and workers."""

    def write(self, text: str) -> int:
        super().write(redact_text(text))
        return len(text)


def run_job() -> None:
    sys.argv[1:] = json.loads(ARGUMENTS_FILE.read_text())
    omissions = read_omissions(Path.cwd())
    for name in ("stdout", "stderr"):
        buffer = getattr(sys, name).buffer
        stream = _RedactingStream(buffer, "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
    try:
        main()
    except SystemExit as exit_request:
        if omissions and exit_request.code in (1, 2):
            print(omissions, file=sys.stderr)
        raise


if __name__ == "__main__":
    run_job()
