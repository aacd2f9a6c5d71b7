"""Names and numbers, as the text and the plot show them."""


def shown(text: str, most: int = 50) -> str:
    """Short, and with nothing that a terminal would act on."""
    if len(text) > most:
        text = f"{text[: most // 2]}...{text[-(most // 2 - 3) :]}"
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def title_of(tensor: str) -> str:
    """As errors name it: `allreduce 'loss'`."""
    kind, _, name = tensor.partition(".")
    return f"{shown(kind)} '{shown(name)}'" if name else shown(kind)


def duration(seconds: float) -> str:
    value, unit = in_units(seconds)
    return f"{seconds / value:.{0 if seconds >= 99.95 * value else 1}f} {unit}"


def in_units(seconds: float) -> tuple[float, str]:
    """The unit that suits a time: its seconds, and its name."""
    return (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "us")
