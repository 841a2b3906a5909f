"""The documents of a Hugging Face dataset, named by `dataset.hf_name`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any

import datasets
from composer.core.engine import sigterm_handler

from foundry_ext.config.datasets import DatasetOptions, FinetuningDataset
from foundry_ext.config.redaction import hide_in_text
from foundry_ext.data.sources.documents import Fields, ReportProgress, Source, TextField
from foundry_ext.data.sources.records import without_nulls
from foundry_ext.errors import ConfigError, DataError

_BATCH_ROWS = 256


def _restore_sigterm() -> None:
    """A pool, such as that of `datasets`, ends its workers with SIGTERM.

    The handler that importing Composer installs waits for Python code to run, so a worker that is blocked on
    the pool's lock may never end.
    """
    if signal.getsignal(signal.SIGTERM) is sigterm_handler:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_sigterm)


class HubSource(Source):
    """One split of `options.hf_name`, downloaded and kept by `datasets`."""

    def __init__(self, options: DatasetOptions | FinetuningDataset, fields: Fields) -> None:
        name, split = str(options.hf_name), options.split or "train"
        self.name, self._fields = f"{name} ({split})", fields
        self._rows = _load(os.path.expanduser(name), split, options.hf_kwargs or {})
        self._columns = fields.columns(self._rows.column_names, self.name)

    def signature(self) -> object:
        return [
            self._rows._fingerprint,
            self._columns[0] if isinstance(self._fields, TextField) else self._fields.key,
        ]

    def documents(self, report: ReportProgress) -> Iterator[Any]:
        def records() -> Iterator[dict[str, object]]:
            batches = self._rows.select_columns(self._columns).with_format(None).iter(_BATCH_ROWS)
            for number, batch in enumerate(batches):
                report(number * _BATCH_ROWS / len(self._rows))
                for values in zip(*batch.values(), strict=True):
                    yield dict(zip(batch, map(without_nulls, values), strict=True))

        return self._fields.documents(enumerate(records(), 1), f"{self.name}, row")


@contextlib.contextmanager
def without_download_counts() -> Iterator[None]:
    """`datasets` reports each load to a server, even of local files, unless told not to before import."""
    counted, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counted


@without_download_counts()
def _load(name: str, split: str, kwargs: dict[str, Any]) -> datasets.Dataset:
    if kwargs.get("streaming"):
        raise ConfigError(
            "dataset.hf_kwargs.streaming can't be used: the text is tokenised ahead. Remove it."
        )
    try:
        if any(os.path.isfile(os.path.join(name, file)) for file in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name, **kwargs)
            return saved[split] if isinstance(saved, datasets.DatasetDict) else saved
        return datasets.load_dataset(name, split=split, **kwargs)
    except Exception as failure:  # each builder and file system raises its own kinds
        reason = hide_in_text(str(failure.__cause__ or failure).strip().partition("\n")[0])[:300]
        raise DataError(
            f"dataset.hf_name: the split '{split}' of '{name}' couldn't be loaded "
            f"({type(failure).__name__}: {reason}). Check the name, dataset.split and dataset.hf_kwargs; "
            "a gated dataset needs HF_TOKEN."
        ) from failure
