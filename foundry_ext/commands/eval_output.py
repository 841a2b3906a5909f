"""Where `eval` may write, and the table and files that it writes."""

import glob
import json
import os
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from foundry_ext.commands.terminal import printable
from foundry_ext.errors import ConfigError
from foundry_ext.files import cache_folder

Results = dict[str, Any]


def check_files(output: Path | None, sources: Sequence[str], has_pairs: bool) -> Path | None:
    """Refuse an output that can't be written or that would change the data, and place the predictions."""
    named = [output] if output else []
    is_stream = output and (output.parent == Path("/dev") or (output.exists() and not output.is_file()))
    if has_pairs and output and not is_stream:
        named.append(output.with_suffix(".predictions.jsonl"))
    for path in named:
        if not _is_writable(path):
            raise ConfigError(f"--output: {path} can't be written. Name a file, such as results.json.")
        if _is_data(path, sources):
            raise ConfigError(
                f"--output: {path} would replace the data or be read with it. Name another place."
            )
    if not has_pairs:
        return None
    if len(named) == 2:
        return named[1]
    here = _free_name(Path())
    return here if _is_writable(here) and not _is_data(here, sources) else _free_name(cache_folder("eval"))


def _free_name(folder: Path) -> Path:
    path, number = folder / "predictions.jsonl", 1
    while os.path.lexists(path):
        number += 1
        path = folder / f"predictions-{number}.jsonl"
    return path


def _is_writable(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _is_data(path: Path, sources: Sequence[str]) -> bool:
    """Whether a source (a file, a folder or a glob) covers the path, now or once it is written."""
    for pattern in (os.path.abspath(os.path.expanduser(source)) for source in sources):
        # `match` keeps a star within one folder, and `fnmatch` lets two stars cross folders.
        absolute = Path(os.path.abspath(path))
        if absolute.match(pattern) or (
            "**" in pattern and fnmatch(str(absolute), pattern.replace("**/", "*"))
        ):
            return True
        for found in map(Path, [pattern, *glob.glob(pattern, recursive=True)]):
            if path.resolve().is_relative_to(found.resolve()):
                return True
            files = [found, *found.rglob("*")] if path.is_file() else []  # any may be a link to the path
            if any(file.is_file() and file.samefile(path) for file in files):
                return True
    return False


def publish(results: Results, files: dict[Path, bytes], output: Path | None) -> None:
    """The table comes first, so that a full disk loses no score."""
    print(printable(_table(results)), flush=True)
    if output:
        if "accuracy" in results:  # Scripts read the file by the name that earlier releases gave it.
            results = results | {"token_accuracy": results["accuracy"]}
        finite = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN
        files = {output: (json.dumps(finite, indent=2) + "\n").encode(), **files}
    for path, content in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)  # in place, since it may be a link or a pipe
        except OSError as error:
            raise ConfigError(f"Can't write {path}: {error.strerror}. Name another --output.") from None


def _table(results: Results) -> str:
    def shown(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.4f}" if abs(value) < 1e9 else f"{value:.4e}"
        return f"{value:,}" if isinstance(value, int) else str(value)

    rows = [(name, shown(value)) for name, value in results.items() if name != "tasks"]
    for task, values in results.get("tasks", {}).items():
        for key, value in values.items():
            metric, comma, task_filter = key.partition(",")
            if not metric.endswith("_stderr"):
                error = values.get(f"{metric}_stderr{comma}{task_filter}")
                rows.append((f"{task} {key}", shown(value) + ("" if error is None else f" ± {shown(error)}")))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)
