"""Draws accumulation.png, from three runs of examples/finetune.py on distilgpt2.

    python docs/plots/accumulation.py

The logs are kept in build/accumulation-plot. Delete that folder to train again.
"""

import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build" / "accumulation-plot"
SHARED_OPTIONS = ["--batch=12", "--max-tokens=40", "--steps=12", "--lr=1e-4"]
LINES = 48  # four updates an epoch


def write_text() -> Path:
    """Headings and paragraphs of Python's language reference, each on a line."""
    paragraphs = (" ".join(part.split()) for part in topics["execmodel"].split("\n\n"))
    # Without the rules under headings.
    lines = [re.sub(r" [-=*~]{4,}$", "", paragraph) for paragraph in paragraphs if paragraph]
    path = FOLDER / "text.txt"
    path.write_text("\n".join(lines[:LINES]), encoding="utf-8")
    return path


def losses_of(name: str, text: Path, ranks: int, *options: str) -> np.ndarray:
    log = FOLDER / f"{name}.log"
    if not log.exists():
        script = [sys.executable, ROOT / "examples" / "finetune.py", text]
        command = ["mpirun", "-n", str(ranks), *script, *SHARED_OPTIONS, *options]
        log.write_bytes(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return np.array(re.findall(r"^step \d+ loss (\S+)$", log.read_text(), re.MULTILINE), float)


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    text = write_text()
    whole = losses_of("whole", text, 1, "--micro-batch=12")
    weighted = losses_of("weighted", text, 2, "--micro-batch=2")
    usual = losses_of("usual", text, 2, "--micro-batch=2", "--mean-of-means")

    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    curves, gaps = figure.subplots(1, 2)
    steps = np.arange(1, len(whole) + 1)
    times = "\N{MULTIPLICATION SIGN}"
    curves.plot(steps, whole, color="0.75", linewidth=6, label=f"1 rank {times} 1 pass")
    for losses, how, style in [
        (weighted, "weighted by tokens", {"color": "#0b5fa5", "marker": "o"}),
        (usual, "mean of means", {"color": "#d1600a", "marker": "s", "linestyle": "--"}),
    ]:
        curves.plot(
            steps, losses, markersize=3.5, label=f"2 ranks {times} 3 passes, {how}", **style
        )
        gaps.plot(steps, losses - whole, markersize=3.5, **style)
    curves.set(title="Fine-tuning distilgpt2", ylabel="loss per token (nats)")
    gaps.set(title=f"Difference from 1 rank {times} 1 pass", ylabel="loss per token (nats)")
    curves.legend(frameon=False, fontsize=9)
    for axes in (curves, gaps):
        axes.set_xlabel("update")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
    for name, losses in [("weighted", weighted), ("mean of means", usual)]:
        print(f"Largest difference, {name}: {np.abs(losses - whole).max():.1e}")


if __name__ == "__main__":
    main()
