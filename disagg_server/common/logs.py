"""Log set-up for every command.

A call may give `extra={"request_id": ..., "fields": {...}}`, and both formats show them.
"""

import json
import logging
import os
from datetime import UTC, datetime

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
# The format is kept in the environment, so that child processes inherit it.
FORMAT_VARIABLE = "DISAGG_LOG_FORMAT"


class _Readable(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%Y-%m-%d %H:%M:%S"), f"{record.levelname:<7}"]
        if id := getattr(record, "request_id", None):
            words.append(f"[{id}]")
        fields = (f"{name}={item}" for name, item in getattr(record, "fields", {}).items())
        return " ".join([*words, record.message, *fields])


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", None),
            "exception": record.exc_info and self.formatException(record.exc_info),
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: item for name, item in line.items() if item is not None})


def configure_logging(level: str | int) -> None:
    level = LEVELS[level] if isinstance(level, str) else level
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if os.environ.get(FORMAT_VARIABLE) == "json" else _Readable())
    # Libraries stay at WARNING or above, because below that they log every request.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler])
    logging.getLogger("disagg_server").setLevel(level)
