"""Measure a loader's rate, its reads from a cold disk, and its launch. docs/data.md has the results.

Only loaders are built, so with another release on PYTHONPATH this measures that one.
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tokenizers
from tokenizers.pre_tokenizers import CharDelimiterSplit, WhitespaceSplit
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from foundry_ext.data.loaders import LoaderContext, build_dataloader

TEXT = " ".join(topics.values())
STREAMS = 100


def word_tokenizer(text: str, by_line: bool = False) -> PreTrainedTokenizerFast:
    """Splits on white space, or only on line ends, and so is much faster than a real tokenizer."""
    sentinels = [f"<extra_id_{number}>" for number in range(100)]
    words = list(dict.fromkeys(["<pad>", "</s>", "<unk>", *text.split("\n" if by_line else None)]))[:32_000]
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = CharDelimiterSplit("\n") if by_line else WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, additional_special_tokens=sentinels, **special)


def loader_of(dataset: dict[str, Any], tokenizer: Any, name: str = "text", batch_size: int = 8) -> Any:
    config = {"name": name, "dataset": {"max_seq_len": 512, **dataset}}
    context = LoaderContext(batch_size, is_encoder_decoder=name != "text")
    return build_dataloader(config, tokenizer, context).dataloader


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start


def bytes_fetched() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["read_bytes"])


def measure_rows(args: argparse.Namespace, folder: Path) -> None:
    tokenizer, streams = word_tokenizer(TEXT), {}
    for number in range(STREAMS):
        (path := folder / f"{number}.txt").write_text(TEXT[number:])
        streams[str(number)] = {"path": str(path), "proportion": number + 1}
    one_source = {"path": f"{folder}/*.txt"}

    loader = loader_of(one_source, tokenizer, batch_size=512)
    os.sync()
    cached = [path for path in (folder / "cache").rglob("*") if path.is_file()]
    for path in cached:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = bytes_fetched()
    next(iter(loader))
    size = sum(path.stat().st_size for path in cached)
    print(
        f"512 rows from a cold cache of {size / 1e6:.0f} MB: {(bytes_fetched() - before) / 1e6:.1f} MB read"
    )

    sources = {"one source": one_source, f"{STREAMS} streams": {"streams": streams}}
    for name, size, source in itertools.product(("text", "text_denoising"), (8, 128), sources):
        loader = loader_of({**sources[source], "epoch_size": 12_800}, tokenizer, name, size)
        seconds = statistics.median(cpu_seconds(sum, (1 for _ in loader)) for _ in range(args.repeats))
        print(f"{name}, batches of {size}, {source}: {12_800 / seconds:,.0f} rows a CPU second")


def measure_listing(args: argparse.Namespace, folder: Path) -> None:
    tokenizer, dataset = word_tokenizer(TEXT), {"path": str(folder / "texts")}
    for number in range(args.files):
        (path := folder / f"texts/{number // 1000}/{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(TEXT[number : number + 100])
    for launch in ("first", "second", "third"):
        print(
            f"{args.files:,} files, {launch} launch: {cpu_seconds(loader_of, dataset, tokenizer):.1f} CPU s"
        )


def measure_spaceless(args: argparse.Namespace, folder: Path) -> None:
    """A tokenizer that knows whole lines takes next to no time, which leaves that of cutting the text."""
    rng = random.Random(0)
    lines = ["".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(34)) for _ in range(100)]
    tokenizer = (
        AutoTokenizer.from_pretrained(args.tokenizer) if args.tokenizer else word_tokenizer(" ".join(lines))
    )
    for separator in (" ", "\n"):
        seconds = []
        for _ in range(args.repeats):
            (folder / "a.txt").write_text(separator.join(rng.choices(lines, k=20_000)))
            seconds.append(cpu_seconds(loader_of, {"path": str(folder / "a.txt")}, tokenizer))
        print(f"700,000 characters, parted by {separator!r}: {statistics.median(seconds):.2f} CPU s")


def main() -> None:
    measures = {"rows": measure_rows, "listing": measure_listing, "spaceless": measure_spaceless}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--files", type=int, default=100_000, help="for listing")
    parser.add_argument("--tokenizer", help="for spaceless, in place of one that splits on white space")
    parser.add_argument("--no_streams", action="store_true", help="for rows, with a release that has none")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FOUNDRY_EXT_CACHE"] = f"{folder}/cache"
        measures[args.what](args, Path(folder))


if __name__ == "__main__":
    main()
