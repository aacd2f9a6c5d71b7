"""The `distopt` logger."""

import logging

logger = logging.getLogger("distopt")


def configure(level: int) -> None:
    """Prints to standard error, unless the program has set up logging itself."""
    logger.setLevel(level)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("distopt: %(message)s"))
        handler.addFilter(lambda _: not logging.root.handlers)
        logger.addHandler(handler)
