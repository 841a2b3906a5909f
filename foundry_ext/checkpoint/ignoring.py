"""`save_ignore_keys` and `load_ignore_keys`: globs over paths such as `state/optimizers`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from foundry_ext.checkpoint.encoding import TreePath
from foundry_ext.checkpoint.names import plain_name


def drop_matching(state: dict[str, Any], globs: Iterable[str]) -> list[str]:
    """Remove from `state` whatever a glob matches, and return the globs that matched nothing."""
    wanted = {glob: _in_our_spelling(glob) for glob in globs}
    matched: set[str] = set()

    def without(node: Any, path: TreePath) -> Any:
        if not isinstance(node, dict):
            return node
        kept = {}
        for key, child in node.items():
            here = (*path, str(key))
            hits = {
                glob for glob, own in wanted.items() if any(fnmatchcase(s, own) for s in _spellings(here))
            }
            matched.update(hits)
            child = without(child, here)  # into dropped parts too, so that every glob is credited
            if not hits:
                kept[key] = child
        return kept

    if wanted:
        kept = without(state, ())
        state.clear()
        state.update(kept)
    return [glob for glob in wanted if glob not in matched]


def _in_our_spelling(glob: str) -> str:
    return plain_name(glob.replace("/model.base_model.model.", "/model.")).rstrip("/")


def _spellings(path: TreePath) -> list[str]:
    """Composer's own paths have `model.` before each parameter's name, and `rng` outside `state`."""
    spellings = ["/".join(("state", *path))]
    if path[0] == "rng":
        spellings.append("/".join(path))
    name_at = {"model": 1, "optimizers": 3}.get(path[0], len(path))
    if name_at < len(path):
        spellings.append("/".join(("state", *path[:name_at], f"model.{path[name_at]}", *path[name_at + 1 :])))
    return spellings
