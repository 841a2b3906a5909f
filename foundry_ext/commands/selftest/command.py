"""Finds the devices, runs the cases on them, and prints a line for each."""

import contextlib
import logging
import os
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import transformers

from foundry_ext import quantities
from foundry_ext.commands.launch import launch
from foundry_ext.commands.selftest.cases import Case, all_cases, usable_precisions
from foundry_ext.commands.selftest.checks import COMMON_SETTINGS, Bench, Result
from foundry_ext.config import parse_config
from foundry_ext.config.hardware import DEVICE_TYPE_OF
from foundry_ext.config.placement import place_run
from foundry_ext.errors import ConfigError, FoundryExtError
from foundry_ext.ops import FailedTrial
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.start import find_devices, start_runtime
from foundry_ext.parallel.xla import has_tpu

_HEADINGS = ["Check", "Family", "Attention, rows", "Precision", "Layout"]


def selftest(device: str = "auto", only: Sequence[str] = (), folder: str | None = None) -> int:
    """Run the cases whose line holds all the words of `only`, and return the exit status."""
    start = time.perf_counter()
    config = parse_config({**COMMON_SETTINGS, "device": device})
    devices = find_devices(config)
    if devices.type == "cuda" and "WORLD_SIZE" not in os.environ and torch.cuda.device_count() > 1:
        options = [*(["--only", *only] if only else []), *(["--folder", folder] if folder else [])]
        return launch([sys.executable, "-m", "foundry_ext", "selftest", *options], torch.cuda.device_count())

    offered = list(all_cases(devices, usable_precisions(devices)))
    cases = [case for case in offered if all(map(case.matches, only))]
    if not cases:
        raise ConfigError(f"--only: no line of this machine's table has {' and '.join(only)}. Leave it out.")
    runtime = start_runtime(config, place_run(config, devices))
    ranks = Ranks()
    widths = [
        max(map(len, column)) for column in zip(_HEADINGS, *(case.cells for case in cases), strict=True)
    ]

    def show(*cells: str, text: str) -> None:
        if ranks.is_first:
            print(*map(str.ljust, cells, widths), text, sep="  ", flush=True)

    show(text=f"{runtime.describe()}; torch {torch.__version__}, transformers {transformers.__version__}\n")
    show(*_HEADINGS, text="Result")
    found = next(name for name, kind in DEVICE_TYPE_OF.items() if kind == devices.type)
    failures = 0
    with _shared_folder(ranks, folder) as scratch, _quiet():
        bench = Bench(scratch, "tpu" if devices.type == "xla" and has_tpu() else found, ranks)
        for case in cases:
            result, crashed = _attempt(bench, case)
            failures += not result.passed
            show(*case.cells, text=f"{'ok' if result.passed else 'FAILED':<8}{result.text}")
            if crashed and ranks.size > 1:  # The ranks may be in different collectives by now.
                show(text="\nStopped, as a rank has failed. --only runs the other lines.")
                return 1
        ranks.all_max(0)  # a barrier, before the folder is removed
    verdict = f"{failures} of {len(cases)} FAILED" if failures else f"All {len(cases)} passed"
    show(text=f"\n{verdict}, in {quantities.duration(time.perf_counter() - start)}.")
    ranks.all_max(0)  # The launcher ends every rank as soon as one exits with an error.
    return int(failures > 0)


def _attempt(bench: Bench, case: Case) -> tuple[Result, bool]:
    """The result, and whether it is that of an exception."""
    try:
        with warnings.catch_warnings(record=True, action="always", category=FailedTrial) as caught:
            result = bench.run(case)
        # The line's numbers are then those of the kernel that stood in, which would hide the fault.
        own = [str(each.message) for each in caught if each.category is FailedTrial]
        failed = [message for messages in bench.ranks.gather(own) for message in messages]
        return Result(False, " ".join(dict.fromkeys(failed))) if failed else result, False
    except Exception as error:
        if not isinstance(error, FoundryExtError):
            traceback.print_exc()
        return Result(False, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"), True


@contextlib.contextmanager
def _shared_folder(ranks: Ranks, parent: str | None) -> Iterator[Path]:
    if parent is not None and not Path(parent).is_dir():
        raise ConfigError(f"--folder: {parent} is not a folder. Name one that exists.")
    folder = Path(ranks.on_first(lambda: tempfile.mkdtemp(prefix="foundry-ext-selftest-", dir=parent)))
    try:
        if not all(ranks.gather(folder.is_dir())):
            raise ConfigError(f"Not every node sees {folder.parent}. Give --folder one that they share.")
        yield folder
    finally:
        if ranks.is_first:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Dozens of runs would each introduce themselves."""
    logger = logging.getLogger("foundry_ext")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
