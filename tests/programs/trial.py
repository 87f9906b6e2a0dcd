"""A trial whose score is best at x = 0.3. It prints it, and never asks whether to stop."""

import os
import sys
import time

x = float(sys.argv[1])
assert x < 5, "x is too large"
for step in range(1, 10):
    print(f"step {step} score {'nan' if x < 0 else step - (x - 0.3) ** 2}")
    while step == 8 and os.path.exists(f"hold-{os.path.basename(sys.argv[2])}"):
        time.sleep(0.05)
