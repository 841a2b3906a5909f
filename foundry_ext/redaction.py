"""Recognise a token, key or password by its name or its shape, and keep it out of text."""

import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

HIDDEN = "REDACTED"

# `eos_token` and `text_key` are no secrets, so tokens and keys are listed by kind.
_SECRET_NAME = re.compile(
    r"^token$|pass(word|wd|phrase)$|(^|[_\-.])(secret(_key)?|credentials?|authorization|"
    r"(session|security|bearer|refresh|tracking|hub)[_\-]?token|(auth|access|account|api|private|sas|license|"
    r"encryption|hf|wandb|comet|neptune|mlflow|openai|aws|azure|databricks|github)[_\-]?(token|key(_id)?))$",
    re.IGNORECASE,
)
_RANDOM_TEXT = re.compile(r"(?<![^\W_])(?=[^\W_]*\d)(?=\d*[A-Za-z])[^\W_]{20}")
# A password may hold a slash, as AWS's keys do, but digits and then a slash are a port.
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s@:\[]*:(?:[^/\s]*|(?!\d*/)[^\s@]*)@")
# Only in HTTP is a lone name a login. Elsewhere it is an address, as in abfs://container@account.
_HTTP_LOGIN = re.compile(r"(https?://)[^/\s?#]*@")
# HTTP clients also quote a request's path without its host, so this asks for no scheme.
_SIGNED_QUERY = re.compile(r"\?[^\s?]*?(sig|signature|token|key|credential)=[^\s'\"]*", re.IGNORECASE)
_WELL_KNOWN_SECRET = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16})\b")


def is_secret(name: object, value: object = None) -> bool:
    """Whether the name is a secret's. Any other `*_key` or `*_token` is one if its value looks random."""
    if _SECRET_NAME.search(str(name)):
        return True
    is_key_or_token = str(name).lower().endswith(("key", "token"))
    return is_key_or_token and isinstance(value, str) and bool(_RANDOM_TEXT.search(value))


def is_distinctive(secret: str) -> bool:
    """Whether text that holds this secret must be a copy of it. A password like `postgres` is also a word."""
    return len(secret) >= 16 and bool(re.search(r"\d|[a-z][A-Z]", secret))


def hide_in_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove URLs' logins and signatures, keys of a known shape, `secrets` and the environment's secrets."""
    text = _URL_PASSWORD.sub("", text)
    text = _HTTP_LOGIN.sub(r"\1", text)
    text = _SIGNED_QUERY.sub("", text)
    text = _WELL_KNOWN_SECRET.sub(HIDDEN, text)
    found = (value for name, value in os.environ.items() if value in text and is_secret(name, value))
    for secret in sorted({*secrets, *filter(is_distinctive, found)}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(hide_in_text(text))
        return len(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def redact_stderr() -> None:
    """Hide secrets in every error, traceback, warning and log line from now on, the libraries' included.

    Call it before a log handler is made, since a handler keeps the stream that it started with.
    """
    if sys.stderr is not None and not isinstance(sys.stderr, _RedactingStream):
        sys.stderr = _RedactingStream(sys.stderr)
