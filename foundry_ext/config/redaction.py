"""Keep tokens, keys and passwords out of a config that is saved or logged."""

import re
from collections.abc import Mapping
from typing import Any

from foundry_ext.config.interpolation import walk
from foundry_ext.config.problems import Key
from foundry_ext.config.schema import RunConfig
from foundry_ext.redaction import HIDDEN, hide_in_text, is_distinctive, is_secret

_HUB_LOGIN_KEYS = ("token", "use_auth_token")


def without_secrets(config: RunConfig | Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the config that is safe to store, and that still runs where the user is logged in.

    A Hugging Face token becomes `true` (use the stored login), and other secret keys are left out.
    A secret that `${...}` brought into another value is hidden there.
    """
    values = config.to_dict() if isinstance(config, RunConfig) else dict(config)
    inserted = config.origins.secrets if isinstance(config, RunConfig) else {}
    texts = ((key, value) for key, value in walk(values) if isinstance(value, str) and is_distinctive(value))
    distinctive = {text for key, text in texts if any(map(is_secret, key)) or is_secret(key[-1], text)}

    def clean(value: Any, key: Key) -> Any:
        if isinstance(value, Mapping):
            kept = {}
            for name, child in value.items():
                if not is_secret(name, child) or child is None or isinstance(child, bool):
                    kept[name] = clean(child, (*key, name))
                elif name in _HUB_LOGIN_KEYS:
                    kept[name] = True
            return kept
        if isinstance(value, list | tuple):
            return [clean(child, (*key, index)) for index, child in enumerate(value)]
        # A list under `eval_loader` has moved to `eval_loaders` since it was resolved.
        written = ("eval_loader", *key[1:]) if key[0] == "eval_loaders" and key not in inserted else key
        if isinstance(value, str) or written in inserted:
            return hide_in_text(str(value), distinctive | inserted.get(written, set()))
        return value

    return clean(values, ())


def same_apart_from_secrets(first: Any, second: Any) -> bool:
    """Whether two stored values may have been equal: REDACTED, in either, stands for any text."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_apart_from_secrets, first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            same_apart_from_secrets(first[n], second[n]) for n in first
        )
    return first == second or any(
        isinstance(hidden, str)
        and HIDDEN in hidden
        and other is not None
        and re.fullmatch(re.escape(hidden).replace(HIDDEN, ".+"), str(other), re.DOTALL)
        for hidden, other in ((first, second), (second, first))
    )
