"""Logging to stderr: JSON lines, or plain text on a terminal."""

import logging
import os
import sys

import structlog
from structlog.stdlib import ProcessorFormatter
from structlog.typing import EventDict, Processor

from common.errors import truncate_text

MAX_FIELD_CHARACTERS = 2000
MAX_TRACEBACK_CHARACTERS = 16_000


def configure_logs(level: str = "info") -> None:
    """Route structlog through `logging`, which ignores write errors, so a full disk or a closed pipe fails no call."""
    shared_processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        _add_pid,
    ]
    # `format_exc_info` omits a traceback's local variables, which may contain a token.
    renderers: list[Processor] = [
        structlog.processors.format_exc_info,
        _truncate_fields,
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, repr_native_str=True)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(),
    ]
    handler = logging.StreamHandler()
    handler.setFormatter(
        ProcessorFormatter(
            foreign_pre_chain=shared_processors, processors=[ProcessorFormatter.remove_processors_meta, *renderers]
        )
    )
    # Libraries log at WARNING regardless of `level`, because botocore's debug messages contain signed headers.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.raiseExceptions = False
    application_logger = logging.getLogger("tracegrid")
    application_logger.setLevel(level.upper())
    structlog.configure(
        processors=[*shared_processors, ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: application_logger,
    )


def _add_pid(_logger: object, _level: str, event: EventDict) -> EventDict:
    """Add the process id, which identifies the worker."""
    event["pid"] = os.getpid()
    return event


def _truncate_fields(_logger: object, _level: str, event: EventDict) -> EventDict:
    """Bound each text field, because a message or a traceback can quote a request of 16 MiB."""
    for name, value in event.items():
        if isinstance(value, str):
            max_characters = MAX_TRACEBACK_CHARACTERS if name == "exception" else MAX_FIELD_CHARACTERS
            event[name] = truncate_text(value, max_characters)
    return event
