import re
from pathlib import Path


def test_the_demo_learns_the_digits(jobs):
    outcome = jobs.run(Path(__file__).parents[1] / "examples" / "digits.py", timeout=180)
    accuracy = re.search(r"Held-out accuracy on 2 ranks: ([\d.]+)%", outcome.output)
    assert outcome.status == 0 and float(accuracy[1]) > 97
