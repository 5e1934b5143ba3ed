"""Sets up logging to standard error, as one JSON object for each line or as plain text."""

import json
import logging
from datetime import UTC, datetime

from devledger.runtime.settings import Settings


class JsonLines(logging.Formatter):
    """Formats a record as one line of JSON, which includes whatever the call passed as `extra={"fields": {...}}`."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure(settings: Settings) -> None:
    """Applies the log settings. The level is that of devledger's own loggers, and libraries log from warnings up."""
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonLines())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("devledger").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)
