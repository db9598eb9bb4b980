"""Log set-up for every command."""

import logging

# TensorRT-LLM's names, so that its command lines work unchanged.
LEVELS = {
    "internal_error": logging.CRITICAL,
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "info": logging.INFO,
    "verbose": logging.DEBUG,
    "debug": logging.DEBUG,
    "trace": logging.DEBUG,
}


def configure_logging(level: str | int) -> None:
    level = LEVELS[level] if isinstance(level, str) else level
    logging.basicConfig(
        level=max(level, logging.WARNING),  # libraries log every request below this
        format="%(asctime)s %(levelname)-7s %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
    )
    logging.getLogger("disagg_server").setLevel(level)
