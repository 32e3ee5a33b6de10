"""The `raypipe` command, and others, in processes of their own."""

import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import yaml

RAYPIPE = [sys.executable, "-m", "raypipe"]


def start(*arguments, program=RAYPIPE, **options):
    """Start a command in a new session, with its output captured. `options` go to `Popen`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [*program, *map(str, arguments)]
    return subprocess.Popen(command, text=True, start_new_session=True, preexec_fn=_restore_ctrl_c, **options)


def _restore_ctrl_c():
    """A shell's background job ignores Ctrl-C, and its children would too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish(process, status=0, seconds=150):
    """Wait for a process, assert its exit status, and return all that it printed."""
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=seconds)
    if process.poll() is None:
        kill_tree(process.pid)
    stdout, stderr = process.communicate()
    output = (stdout or "") + (stderr or "")
    assert process.returncode == status, output
    return output


def kill_tree(pid):
    """Kill a process and all of its descendants."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def write_config(path, settings):
    """Write `settings` as YAML, and return `path`."""
    path.write_text(yaml.safe_dump(settings))
    return path
