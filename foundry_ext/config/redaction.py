"""Keep tokens, keys and passwords out of whatever is saved or shown."""

import os
import re
from collections.abc import Mapping
from typing import Any

from foundry_ext.config.interpolation import walk
from foundry_ext.config.schema import RunConfig

# `eos_token` and its kin are not secrets, so tokens are listed by kind.
_SECRET_NAME = re.compile(
    r"^token$|(^|[_\-.])((auth|access|api|hf|hub|session|security|sas|bearer|refresh|tracking|databricks|github)"
    r"[_\-]?token|(api|access|account|private)[_\-]?key(_id)?|secret(_key)?|passw(or)?d|credentials?"
    r"|authorization)$",
    re.IGNORECASE,
)
_HUB_LOGIN_KEYS = ("token", "use_auth_token")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]*:[^/\s]*@")
_URL_SIGNATURE = re.compile(r"(://[^?\s]*)\?\S*?(sig|signature|token|key|credential)=\S*", re.IGNORECASE)
_WELL_KNOWN_SECRET = re.compile(r"\b(hf_[A-Za-z0-9]{30,}|(AKIA|ASIA)[A-Z0-9]{16})\b")
_SHORTEST_TRACED = 8  # a shorter secret could be part of unrelated text
_HIDDEN = "REDACTED"


def is_secret(name: object) -> bool:
    return bool(_SECRET_NAME.search(str(name)))


def without_secrets(config: RunConfig | Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the config that is safe to store, and that still runs where the user is logged in.

    A Hugging Face token becomes `true` (use the stored login), and other secret keys are left out.
    Copies of a secret under other keys, such as a variable, are hidden too.
    """
    values = config.to_dict() if isinstance(config, RunConfig) else dict(config)
    secrets = {value for key, value in walk(values) if isinstance(value, str) and any(map(is_secret, key))}
    secrets |= {value for name, value in os.environ.items() if is_secret(name)}
    traced = sorted((secret for secret in secrets if len(secret) >= _SHORTEST_TRACED), key=len, reverse=True)

    def clean(value: Any) -> Any:
        if isinstance(value, Mapping):
            kept = {}
            for name, child in value.items():
                if not is_secret(name) or child is None or isinstance(child, bool):
                    kept[name] = clean(child)
                elif name in _HUB_LOGIN_KEYS:
                    kept[name] = True
            return kept
        if isinstance(value, list | tuple):
            return [clean(child) for child in value]
        if isinstance(value, str):
            value = hide_in_text(value)
            for secret in traced:
                value = value.replace(secret, _HIDDEN)
        return value

    return clean(values)


def hide_in_text(text: str) -> str:
    """Remove logins and signatures from URLs, and keys of a well-known shape."""
    return _WELL_KNOWN_SECRET.sub(_HIDDEN, _URL_SIGNATURE.sub(r"\1", _URL_LOGIN.sub("", text)))
