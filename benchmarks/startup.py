"""How long `--help` takes. The target is under a second."""

import statistics
import subprocess
import sys
import time

for command in ("--help", "audit --help"):
    seconds = []
    for _ in range(7):
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "tintproof", *command.split()], check=True, capture_output=True)
        seconds.append(time.monotonic() - started)
    print(f"tintproof {command}: {statistics.median(seconds):.2f} s, the median of {len(seconds)}")
