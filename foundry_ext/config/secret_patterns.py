"""Recognise a token, key or password by its name or its shape."""

import os
import re
from collections.abc import Iterable

HIDDEN = "REDACTED"

# `eos_token` and `text_key` are no secrets, so tokens and keys are listed by kind.
_SECRET_NAME = re.compile(
    r"^token$|pass(word|wd|phrase)$|(^|[_\-.])(secret(_key)?|credentials?|authorization|"
    r"(session|security|bearer|refresh|tracking|hub)[_\-]?token|(auth|access|account|api|private|sas|license|"
    r"encryption|hf|wandb|comet|neptune|mlflow|openai|aws|azure|databricks|github)[_\-]?(token|key(_id)?))$",
    re.IGNORECASE,
)
_RANDOM_TEXT = re.compile(r"(?<![^\W_])(?=[^\W_]*\d)(?=\d*[A-Za-z])[^\W_]{20}")
# Outside HTTP, a name with no password is an address, as in abfs://container@account.
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@:]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s?#]*@")
_URL_SIGNATURE = re.compile(r"(://[^?\s]*)\?\S*?(sig|signature|token|key|credential)=\S*", re.IGNORECASE)
_WELL_KNOWN_SECRET = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16})\b")


def is_secret(name: object, value: object = None) -> bool:
    """Whether the name is a secret's. Any other `*_key` or `*_token` is one if its value looks random."""
    may_be = isinstance(value, str) and str(name).lower().endswith(("key", "token"))
    return bool(_SECRET_NAME.search(str(name)) or (may_be and _RANDOM_TEXT.search(str(value))))


def is_distinctive(secret: str) -> bool:
    """Whether text that holds this secret must be a copy of it. A password like `postgres` is also a word."""
    return len(secret) >= 16 and bool(re.search(r"\d|[a-z][A-Z]", secret))


def hide_in_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Remove URLs' logins and signatures, keys of a known shape, `secrets` and the environment's secrets."""
    text = _WELL_KNOWN_SECRET.sub(HIDDEN, _URL_SIGNATURE.sub(r"\1", _URL_LOGIN.sub("", text)))
    found = (value for name, value in os.environ.items() if value in text and is_secret(name, value))
    for secret in sorted({*secrets, *filter(is_distinctive, found)}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
