"""The `raypipe` command, and others, in processes of their own."""

import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import psutil
import yaml

RAYPIPE = [sys.executable, "-m", "raypipe"]


def start(*arguments, program=RAYPIPE, **options):
    # A shell's background job ignores Ctrl-C, and its children would too.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [*program, *map(str, arguments)]
    return subprocess.Popen(command, text=True, start_new_session=True, preexec_fn=heeding, **options)


def finish(process, status=0, seconds=150):
    """All that it printed."""
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=seconds)
    if process.poll() is None:
        kill_tree(process.pid)
    output = "".join(filter(None, process.communicate()))
    assert process.returncode == status, output
    return output


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def write_config(path, settings):
    path.write_text(yaml.safe_dump(settings))
    return path
