"""Programs that need a process of their own: to start afresh, or because they might crash it."""

import os
import subprocess
import sys
from pathlib import Path


def run_program(name, *arguments, **variables):
    """All that the program prints, and the signal if one ends it. None unsets a variable."""
    environment = {k: v for k, v in {**os.environ, **variables}.items() if v is not None}
    command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    return done.stdout + done.stderr + (f"signal {-done.returncode}" if done.returncode < 0 else "")
