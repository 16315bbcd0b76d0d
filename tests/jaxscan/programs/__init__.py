"""Programs that tests run in a new process, because they depend on process-wide state."""

import os
import subprocess
import sys
from pathlib import Path


def run_program(name, *args, timeout=600, **env):
    """Runs the module `name` of this package with the extra environment variables `env`."""
    return subprocess.run(
        [sys.executable, "-m", f"{__name__}.{name}", *args],
        env=os.environ | env,
        cwd=Path(__file__).parents[3],
        text=True,
        capture_output=True,
        timeout=timeout,
    )
