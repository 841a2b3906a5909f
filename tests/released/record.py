"""How v0_1_0/ was recorded. Never record it again: give a new release a folder of its own.

Copy tests/released into a checkout of the release, and from that checkout's root run

    PJRT_DEVICE=CPU HF_HUB_OFFLINE=1 PYTHONPATH=$PWD python -m tests.released.record
"""

import contextlib
import json
import os
import random
import shutil
import signal
import tempfile
from pathlib import Path

from composer.core import Callback
from streaming import MDSWriter
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import foundry_ext

from . import cases, harness
from .harness import FROZEN


def write_inputs(folder):
    draw = random.Random(0)
    words = ["the", "a", "red", "old", "quiet", "fox", "river", "mill", "sees", "finds", "under", "café"]

    def sentence(longest):
        return " ".join(draw.choices(words, k=draw.randint(2, longest))) + "."

    def write_lines(path, records):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(record) + "\n" for record in records))

    documents = [sentence(20) for _ in range(200)]
    write_lines(folder / "corpus.jsonl", ({"text": text} for text in documents))
    pairs = ({"prompt": sentence(4), "response": sentence(5)} for _ in range(20))
    write_lines(folder / "pairs/train.jsonl", pairs)
    with MDSWriter(out=str(folder / "shards"), columns={"text": "str"}) as writer:
        for text in documents[:100]:
            writer.write({"text": text})

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    trainer = trainers.BpeTrainer(
        vocab_size=284,
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    core.train_from_iterator(documents, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, **special)
    foundry_ext.adapt_tokenizer_for_denoising(tokenizer)
    tokenizer.save_pretrained(folder / "tokenizer")


def expect(name, value):
    (FROZEN / "expected").mkdir(exist_ok=True)
    (FROZEN / "expected" / f"{name}.json").write_text(json.dumps(value) + "\n")


class Stop(Callback):
    def batch_start(self, state, logger):
        if int(state.timestamp.batch) + 1 == cases.STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)


def record_runs():
    unbroken, exports = {}, {}
    for name, config in cases.RUNS.items():
        run_dir = config["run_dir"]
        foundry_ext.train(config)
        unbroken[name] = harness.metrics(run_dir)
        shutil.rmtree(run_dir)
        with harness.specs_with(build_metrics_processor_fn=lambda _: Stop()), contextlib.suppress(SystemExit):
            foundry_ext.train(config)
        assert harness.metrics(run_dir)[-1]["step"] == cases.STOPPED_AT
        # A lock names the host.
        shutil.copytree(run_dir, FROZEN / run_dir, symlinks=True, ignore=shutil.ignore_patterns("*.lock"))
        flags = ["--merge-lora"] if "peft_config" in config["model"] else []
        assert harness.command("export", run_dir, f"exports/{name}", *flags) == 0
        exports[name] = harness.exported_weights(f"exports/{name}")
    expect("runs", unbroken)
    expect("exports", exports)


def record_loaders():
    os.environ["FOUNDRY_EXT_CACHE"] = "cache"
    expect("loaders", {name: harness.train_and_watch(config) for name, config in cases.LOADERS.items()})
    # seen/ is a shortcut keyed by this machine's paths and times. The entries are keyed by content alone.
    shutil.copytree("cache", FROZEN / "cache", ignore=shutil.ignore_patterns("seen", "*.lock"))


def main():
    assert Path(foundry_ext.__file__).parents[1] == Path.cwd(), "This is not the checkout's foundry_ext."
    FROZEN.mkdir()
    write_inputs(FROZEN / "inputs")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        harness.copy_inputs(Path(folder))
        record_loaders()
        record_runs()
        foundry_ext.train(cases.plugin())
        expect("plugin", harness.metrics("runs/plugin"))


if __name__ == "__main__":
    main()
