"""The code blocks of the README and the manual, for the tests that run them.

`test_manual.py` looks for calls of `recipe` and `recipes` with literal arguments.
"""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def _blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", PAGES[page].read_text(), re.M | re.S)


def recipes(page):
    return _blocks(page, "python")


def recipe(page, number):
    return recipes(page)[number]


def run(code, **names):
    """Returns the names as the code leaves them."""
    exec(code, names)
    return names


def commands():
    """Each line for a shell once, without its comment."""
    lines = []
    for page in PAGES:
        lines += "".join(_blocks(page, "sh")).splitlines()
        lines += re.findall(r"^\$ (.*)", "".join(_blocks(page, "console")), re.M)
    return list(dict.fromkeys(line.partition(" #")[0].strip() for line in lines))
