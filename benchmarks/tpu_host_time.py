"""The CPU time that a TPU's host needs for a step, replayed and traced anew.

    python -m benchmarks.tpu_host_time FILE [key=value ...] [--devices 8] [--steps 5] [--profile]

It trains on XLA's CPU devices at the run's depth and number of microbatches, but at a tiny width and length:
the host's time depends on the number of operations, not their size. The figure is the CPU time of the thread
that runs Composer's loop, from one step's start to the next's. Attention is plain XLA, not the TPU's kernels.
"""

import argparse
import cProfile
import itertools
import os
import pstats
import statistics
import tempfile
import time
from pathlib import Path

from foundry_ext.config import load_config, parse_config
from foundry_ext.config.sections import plain_copy
from foundry_ext.training.run import importing_libraries

WARM_UP = 2  # steps of each kind, which compile
LENGTH = 16
NARROW_T5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2}
NARROW = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "head_dim": 8,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


def narrow_config(arguments: argparse.Namespace, folder: Path) -> dict:
    from tests.support.runs import saved_corpus, saved_tokenizer
    from tests.support.tokenizers import tiny_tokenizer

    recipe = load_config(arguments.file, arguments.overrides)
    rows = recipe.global_train_batch_size // arguments.devices
    microbatches = rows // (recipe.device_train_microbatch_size or rows)
    model = plain_copy(recipe.model)
    sizes = NARROW_T5 if model["name"] == "hf_t5" else NARROW
    model["config_overrides"] = {
        **model.get("config_overrides", {}),
        **sizes,
        "vocab_size": len(tiny_tokenizer()),
    }
    dataset = {"path": str(saved_corpus(folder, documents=5000))}
    return {
        **{key: plain_copy(getattr(recipe, key)) for key in ("optimizer", "scheduler", "algorithms")},
        "run_dir": str(folder / "run"),
        "device": "xla",
        "precision": "amp_bf16",
        "model": model,
        "tokenizer": {"name": str(saved_tokenizer(folder))},
        "train_loader": {"name": recipe.train_loader.name, "dataset": dataset},
        "activation_checkpointing": recipe.activation_checkpointing,
        "max_seq_len": LENGTH,
        "global_train_batch_size": microbatches * arguments.devices,
        "device_train_microbatch_size": 1,
        "max_duration": f"{2 * (WARM_UP + arguments.steps) + 1}ba",
        "save_interval": "0ba",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5, help="of each kind")
    parser.add_argument("--profile", action="store_true", help="of the replayed steps, which it slows")
    arguments = parser.parse_args()
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(arguments.devices))
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    with importing_libraries():
        import torch
        from composer.core import Callback

        from foundry_ext.training.fit import fit

    half = WARM_UP + arguments.steps
    starts, profile = [], cProfile.Profile(time.thread_time)

    class Stopwatch(Callback):
        accepts_late_steps = True

        @property
        def replay_safe(self) -> bool:
            return len(starts) <= half

        def batch_start(self, state: object, logger: object) -> None:
            starts.append(time.thread_time())
            if arguments.profile and len(starts) == WARM_UP + 1:
                profile.enable()
            if arguments.profile and len(starts) == half + 1:
                pstats.Stats(profile).sort_stats("tottime").print_stats(25)
                raise SystemExit

    torch.autograd.set_multithreading_enabled(False)  # so that the timed thread traces the backward pass
    with tempfile.TemporaryDirectory() as folder:
        config = parse_config(narrow_config(arguments, Path(folder)))
        fit(config, exports=False, build_metrics_processor_fn=lambda _: Stopwatch()).close()
    seconds = [after - before for before, after in itertools.pairwise(starts)]
    replayed, traced = statistics.median(seconds[WARM_UP:half]), statistics.median(seconds[half + WARM_UP :])
    print(f"a step: replayed {replayed:.3f} s, traced anew {traced:.3f} s, 1/{traced / replayed:.1f}")


if __name__ == "__main__":
    main()
