"""Measure tokenising, denoising, and how tokenising scales. docs/data.md has the commands and results."""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from data_reading import cpu_seconds, word_tokenizer
from transformers import AutoTokenizer

from foundry_ext.config.datasets import PYTHON_DOCS, DatasetOptions
from foundry_ext.data.tokens.corpus import load_corpus, open_sources

DOCUMENT_CHARACTERS = 2000  # about a web page's


def documents_of(args: argparse.Namespace) -> list[str]:
    source, _ = open_sources(DatasetOptions(path=[args.text], encoding=args.encoding))[0]
    text = "\n".join("".join(document) for document in source.documents(lambda share: None))
    cuts = range(0, len(text), DOCUMENT_CHARACTERS)
    return [document for cut in cuts if (document := text[cut : cut + DOCUMENT_CHARACTERS].strip())]


def repeated(documents: list[str], megabytes: float) -> Iterator[str]:
    return itertools.islice(itertools.cycle(documents), int(megabytes * 1e6 / DOCUMENT_CHARACTERS))


def write_corpus(path: Path, documents: Iterator[str]) -> str:
    with path.open("w") as file:
        for document in documents:
            file.write(json.dumps({"text": document}) + "\n" if path.suffix == ".jsonl" else document + " ")
    return str(path)


def tokenise(path: str, tokenizer: Any) -> int:
    with tempfile.TemporaryDirectory() as cache:
        return len(load_corpus(DatasetOptions(path=[path], cache_dir=cache), tokenizer)[0])


def encode_bare(texts: Iterator[str], tokenizer: Any) -> int:
    """The library's quickest way, on all cores."""
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    batches = iter(lambda: list(itertools.islice(texts, 1000)), [])
    count = sum(sum(map(len, tokenizer.backend_tokenizer.encode_batch_fast(batch))) for batch in batches)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return count


def compare(contenders: dict[str, Callable[[], int]], repeats: int) -> None:
    """Print each one's median tokens a second. They take turns, so that a busy moment hits all alike."""
    rates: dict[str, list[np.ndarray]] = {name: [] for name in contenders}
    for _, (name, run) in itertools.product(range(repeats), contenders.items()):
        start = np.array([time.perf_counter(), time.process_time()])
        rates[name].append(run() / ([time.perf_counter(), time.process_time()] - start))
    baseline = np.median(next(iter(rates.values())), axis=0)
    for name, measured in rates.items():
        rate = np.median(measured, axis=0)
        (wall, cpu), (wall_share, cpu_share) = rate / 1e6, rate / baseline
        print(f"  {name:34} {wall:6.2f}M tokens/s {wall_share:5.2f}×  {cpu:6.2f}M/CPU s {cpu_share:5.2f}×")


def measure_tokenising(args: argparse.Namespace, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    texts = list(repeated(documents_of(args), args.megabytes))

    records, line = (write_corpus(folder / name, iter(texts)) for name in ("a.jsonl", "a.txt"))
    print(f"{args.tokenizer}, {args.megabytes:g} MB")
    compare(
        {
            "bare encode_batch_fast, in memory": lambda: encode_bare(iter(texts), tokenizer),
            "JSON Lines to token cache": lambda: tokenise(records, tokenizer),
            "one .txt to token cache": lambda: tokenise(line, tokenizer),
        },
        args.repeats,
    )


def plain_span_corruption(chunk: np.ndarray, sentinels: np.ndarray, eos: int, rng: Any) -> list[np.ndarray]:
    """T5's corruption of one example, in NumPy with no Python loop over tokens or spans."""
    hidden = round(len(chunk) * 0.15)
    spans = round(hidden / 3)

    def run_lengths(total: int) -> np.ndarray:
        cuts = np.sort(rng.choice(total - 1, spans - 1, replace=False)) + 1
        return np.diff(cuts, prepend=0, append=total)

    lengths = np.stack([run_lengths(len(chunk) - hidden), run_lengths(hidden)], axis=1).ravel()
    mask = np.repeat(np.arange(2 * spans) % 2 == 1, lengths)

    def replace_runs(replaced: np.ndarray) -> np.ndarray:
        starts = replaced & ~np.concatenate([[False], replaced[:-1]])
        tokens = chunk.copy()
        tokens[starts] = sentinels[:spans]
        return np.append(tokens[starts | ~replaced], eos)

    return [replace_runs(mask), replace_runs(~mask)]


def measure_denoising(args: argparse.Namespace, folder: Path) -> None:
    import torch

    from foundry_ext.data.loaders import LoaderContext
    from foundry_ext.models.sentinels import sentinel_ids
    from foundry_ext.training.built_ins import build_dataloader

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    path = write_corpus(folder / "a.jsonl", repeated(documents_of(args), args.megabytes))
    dataset = {"path": path, "max_seq_len": 512, "cache_dir": str(folder / "cache")}
    tokens = load_corpus(DatasetOptions.model_validate(dataset), tokenizer)[0].tokens
    tokens = np.concatenate(list(tokens.scan())).astype(np.int64)
    chunks = tokens[: len(tokens) // 568 * 568].reshape(-1, 568)
    sentinels, eos, rng = np.array(sentinel_ids(tokenizer)), tokenizer.eos_token_id, np.random.default_rng(0)

    def plain_epoch(batch_size: int) -> Callable[[], int]:
        def collate(rows: list[np.ndarray]) -> list[torch.Tensor]:
            examples = [plain_span_corruption(row, sentinels, eos, rng) for row in rows]
            return [torch.from_numpy(np.stack(side)) for side in zip(*examples, strict=True)]

        loader = torch.utils.data.DataLoader(list(chunks), batch_size, shuffle=True, collate_fn=collate)  # type: ignore
        return lambda: 568 * sum(len(inputs) for inputs, _ in loader)

    def our_epoch(batch_size: int, mixture: dict[str, str]) -> Callable[[], int]:
        config = {"name": "text_denoising", "dataset": dataset, "mixture_of_denoisers": mixture}
        context = LoaderContext(batch_size, is_encoder_decoder=True)
        loader = build_dataloader(config, tokenizer, context).dataloader
        per_row = statistics.mean(loader.dataset.examples.objective.chunk_lengths)
        return lambda: round(per_row * sum(len(batch["labels"]) for batch in loader))

    for size in (8, 128):
        print(f"Batches of {size} × 512, one process, counting raw tokens")
        compare(
            {
                "per-example NumPy collator": plain_epoch(size),
                "text_denoising": our_epoch(size, {}),
                "text_denoising, ul2": our_epoch(size, {"preset": "ul2"}),
            },
            args.repeats,
        )


def private_megabytes() -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024 / 1e6


def measure_size(documents: list[str], megabytes: float, folder: Path) -> None:
    path = write_corpus(folder / "a.jsonl", repeated(documents, megabytes))
    tokenizer = word_tokenizer("\n".join(documents), by_line=True)
    readings, finished = [private_megabytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.05):
            readings.append(private_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    seconds = cpu_seconds(tokenise, path, tokenizer)
    finished.set()
    memory = f"private memory {readings[0]:.0f} MB before, {max(readings):.0f} MB at the peak"
    print(f"{megabytes:6g} MB: {seconds:.1f} CPU s; {memory}", flush=True)
    bare = cpu_seconds(encode_bare, repeated(documents, megabytes), tokenizer)
    print(f"    bare: {bare:.1f} CPU s", flush=True)


def measure_scaling(args: argparse.Namespace, folder: Path) -> None:
    documents = documents_of(args)
    for megabytes in (args.megabytes, 10 * args.megabytes):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            fresh.submit(measure_size, documents, megabytes, folder).result()


def main() -> None:
    measures = {
        "tokenising": measure_tokenising,
        "denoising": measure_denoising,
        "scaling": measure_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--text", default=PYTHON_DOCS, help="a dataset.path, repeated to the size")
    parser.add_argument("--encoding", help="its dataset.encoding")
    parser.add_argument("--megabytes", type=float, default=100, help="scaling also runs ten times as much")
    parser.add_argument("--tokenizer", default="google-t5/t5-small")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[args.what](args, Path(folder))


if __name__ == "__main__":
    main()
