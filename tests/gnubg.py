"""GNU Backgammon's library, run in a subprocess because it has no build for this Python version."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

PYTHON = Path(__file__).parents[1] / ".venv-gnubg/bin/python"
_SERVER_SOURCE = """
import json, sys, gnubg_nn
for name, *arguments in map(json.loads, sys.stdin):
    print(json.dumps(getattr(gnubg_nn, name)(*arguments)), flush=True)
"""


@contextmanager
def connect_gnubg():
    """Yield a function that calls a `gnubg_nn` function by name."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([PYTHON, "-c", _SERVER_SOURCE], **pipes) as server:

        def call_function(*request):
            print(json.dumps(request), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield call_function
