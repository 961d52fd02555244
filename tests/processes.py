"""Running a few lines of Python in another process."""

import os
import subprocess
import sys
import textwrap


def start(code, folder, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    environment = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.split(), err
