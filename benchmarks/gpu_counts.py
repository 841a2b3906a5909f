"""Count what one step of each recipe asks of a GPU, on the stub driver. Nothing is timed.

python -m benchmarks.gpu_counts [RECIPE ...] [--card a100] [--ranks 16] [--set KEY=VALUE ...] [--top 10]
python -m benchmarks.gpu_counts --kernels [--card a100]     # registers and shared memory of our kernels
"""

import argparse
import dataclasses
import re
import subprocess
import tempfile
from pathlib import Path

from tests.support import stub_gpu

CARDS = {"h100": stub_gpu.H100, "a100": stub_gpu.A100, "sm86": stub_gpu.SM_86, "t4": stub_gpu.T4}
RECIPES = Path(__file__).parents[1] / "yamls" / "recipes"
# Ranks, and what makes a step of a long recipe one microbatch or two.
RUNS = {
    "t5_v1_1_base_c4": (1, []),
    "ul2": (1, ["global_train_batch_size=8"]),
    "gemma_2_2b": (1, ["global_train_batch_size=1"]),
    "llama_3_1_8b": (8, ["global_train_batch_size=16"]),
}


def count_recipe(name, overrides):
    from foundry_ext.config import load_config
    from tests.support.runs import saved_corpus, saved_tokenizer
    from tests.support.stub_gpu.counting import count_run

    with tempfile.TemporaryDirectory() as folder:
        settings = [
            *("device=gpu", f"run_dir={folder}/run", "max_duration=2ba", "scheduler.t_warmup=1ba"),
            *("save_interval=0ba", "log_to_console=false", "train_loader.dataset.eval_fraction=0"),
            f"tokenizer.name={saved_tokenizer(folder)}",
            f"variables.data={saved_corpus(folder, documents=6000)}",
        ]
        return count_run(load_config(RECIPES / f"{name}.yaml", [*settings, *overrides]))


def kernel_resources():
    """Each attention kernel as T5, Llama and Gemma use it, with what the assembler gave it."""
    import torch
    import triton

    from foundry_ext.ops.attention import flash, triton_kernels
    from foundry_ext.ops.attention.pattern import Pattern

    patterns = {
        64: {"bias": torch.zeros(2, 1023, device="cuda", requires_grad=True)},
        128: {"documents": torch.zeros(1, 512, dtype=torch.int32, device="cuda")},
        256: {"softcap": 50.0},
    }
    dump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    for width, extras in patterns.items():
        states = torch.zeros(1, 2, 512, width, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        try:
            flash.flash_attention(states, states, states, Pattern(1.0, True, **extras)).sum().backward()
        except triton.OutOfResources as error:
            print(f"width {width}: {error}")
        for name in (name for name in vars(triton_kernels) if name.startswith("flash_")):
            built = getattr(triton_kernels, name).device_caches[0][0]
            while built:
                kernel = built.popitem()[1]
                with tempfile.NamedTemporaryFile() as file:
                    Path(file.name).write_bytes(kernel.asm["cubin"])
                    usage = subprocess.check_output([dump, "--dump-resource-usage", file.name], text=True)
                registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
                print(
                    f"width {width:3} {name:21} {registers:>3} registers, {spilled:>4} bytes spilled, "
                    f"{kernel.metadata.shared / 1024:3.0f} KiB shared"
                )


def show(name, counts, top):
    def listed(table, unit, scale=1):
        return ", ".join(f"{key} {value / scale:,.1f}{unit}" for key, value in table.items()) or "none"

    print(f"{name}, in microbatches of {counts.microbatch}")
    print(f"  launches     {counts.launches:,}")
    print(f"  host syncs   {counts.events['syncs']}")
    print(f"  attention    {', '.join(sorted(counts.attention))}")
    print(f"  matmuls      {listed(counts.flops, ' TFLOP', 1e12)}")
    print(f"  collectives  {dict(counts.collectives) or 'none'}")
    print(
        f"  traffic      {listed({' '.join(key): size for key, size in counts.traffic.items()}, ' GB', 1e9)}"
    )
    print(f"  peak memory  {counts.peak_bytes / 2**30:.1f} GiB", flush=True)
    for kernel, launches in counts.kernels.most_common(top):
        print(f"  {launches:8,} {kernel[:150]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", default=list(RUNS), help=", ".join(RUNS))
    parser.add_argument("--card", choices=CARDS, nargs="+", default=["h100"])
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--top", type=int, default=0, help="list the kernels with the most launches")
    parser.add_argument("--kernels", action="store_true")
    arguments = parser.parse_args()
    if reason := stub_gpu.why_unavailable():
        parser.exit(1, f"{reason}\n")
    from benchmarks import gpu_counts  # by a name that the stub's process can import

    with stub_gpu.StubGpu() as gpu:
        for card in arguments.card:
            print(f"== {card}", flush=True)
            if arguments.kernels:
                gpu.run(dataclasses.replace(CARDS[card], assembles=True), gpu_counts.kernel_resources)
                continue
            for name in arguments.recipes:
                ranks, overrides = RUNS[name]
                machine = dataclasses.replace(CARDS[card], ranks=arguments.ranks or ranks)
                show(
                    name,
                    gpu.run(machine, gpu_counts.count_recipe, name, overrides + arguments.set),
                    arguments.top,
                )


if __name__ == "__main__":
    main()
