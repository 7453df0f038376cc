"""Logs to stderr, as plain text or as one JSON object per line."""

import json
import logging
import sys
from datetime import datetime, timezone

LOG_FORMATS = ("text", "json")
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, timezone.utc)
        fields = {
            "time": timestamp.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS},
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


class _StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]  # generic only from Python 3.11
    """Looks up `sys.stderr` for each record, since a caller of `main` may redirect it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


_HANDLER = _StderrHandler()


def start_logging(log_format: str) -> None:
    """Log in one of `LOG_FORMATS`. In JSON, a record's `extra` entries become fields."""
    _HANDLER.setFormatter(_JsonFormatter() if log_format == "json" else logging.Formatter())
    logging.getLogger().addHandler(_HANDLER)
    logging.getLogger("edge").setLevel(logging.INFO)
