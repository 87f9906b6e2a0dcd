"""Makes watch.png from a real sweep in a real terminal: `python docs/images/make_watch.py`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
sys.path.append(str(ROOT / "tests"))
from terminal import Terminal  # noqa: E402

COMMAND = [sys.executable, ROOT / "launch.py"]
SWEEP = ["-l", "-n2", "--detach", "--name=lr", "--script=train.py", "+lr=3,0.01,0.003,0.001,0.0003"]
BACKGROUND = "#1b1d23"
COLOURS = {"default": "#d7dae0", "red": "#f47174", "green": "#8fd17f", "brown": "#e8c76e", "blue": "#6cb2f7"}
COLOURS |= {"magenta": "#d38ef0", "cyan": "#5fd0d6"}


def save(screen, path):
    figure = Figure(figsize=(screen.columns * 0.085 + 0.2, screen.lines * 0.165 + 0.2), facecolor=BACKGROUND)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-1, screen.columns + 1), ylim=(screen.lines + 0.3, -0.9))
    axes.axis("off")
    for y, line in screen.buffer.items():
        for x, cell in line.items():
            style = {"color": COLOURS.get(cell.fg, COLOURS["default"]), "weight": "bold" if cell.bold else "normal"}
            family = ["DejaVu Sans Mono", "DejaVu Sans"]
            axes.text(x, y + 0.3, cell.data, family=family, size=10, parse_math=False, **style)
    figure.savefig(path, dpi=130)


with tempfile.TemporaryDirectory() as folder:
    shutil.copy(HERE / "watched.py", f"{folder}/train.py")
    # The GPUs are stand-ins, with which three jobs run at once on any number of cores.
    env = os.environ | {"XDG_STATE_HOME": folder, "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5"}
    subprocess.run(
        [*COMMAND, *SWEEP, "hydra.launcher.stall_report_s=5", "--", "${lr}"], cwd=folder, env=env, check=True
    )
    try:
        with Terminal([*COMMAND, "watch"], folder, env, columns=120, lines=26) as terminal:
            terminal.shows("1 failed, 1 stalled, 2 running")
            terminal.press("n")
            terminal.until(lambda: "no progress for 1" in terminal.text, "a longer stall")
            print(terminal.text)
            save(terminal.screen, HERE / "watch.png")
    finally:
        subprocess.run([*COMMAND, "cancel"], cwd=folder, env=env, check=True)
