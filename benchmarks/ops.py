"""Check and time the operations in foundry_ext/ops beside plain and compiled PyTorch.

    python benchmarks/ops.py [--device cuda|cpu] [--only loss|attention] [--small] [--no-compile]

It needs only torch (2.7 or later) and runs from a checkout. On a GPU it uses bf16 and Gemma-2 2B's sizes;
on a CPU, fp32 and smaller ones. Errors are relative to plain PyTorch in a wider type, and the exit status
is 1 if ours is much further from that than plain PyTorch is.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from foundry_ext.ops.attention.dispatch import attention
from foundry_ext.ops.attention.pattern import Pattern
from foundry_ext.ops.loss.fused import head_loss

Z_LOSS = 1e-4
ALLOWED_ERROR_RATIO, NEGLIGIBLE_ERROR = 3, 2e-5


class Case(NamedTuple):
    """Both functions take `inputs`, and their result is differentiated with respect to each."""

    title: str
    inputs: list[Tensor]
    plain: Callable[..., Tensor]
    ours: Callable[..., Tensor]


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def plain_loss(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    logits = widened(F.linear(hidden, weight))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    z_term = Z_LOSS * logits.logsumexp(-1).square().mean()
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) + z_term


def fused_loss(hidden: Tensor, weight: Tensor, targets: Tensor, softcap: float | None) -> Tensor:
    sums = head_loss(hidden, weight, targets, z_loss=Z_LOSS, softcap=softcap)
    return sums.total / sums.count


def loss_cases(size: str, device: torch.device) -> Iterator[Case]:
    shapes = {
        "small": [(64, 32, 1000, 30.0)],
        "cpu": [(1024, 256, 64000, 30.0), (1024, 576, 49152, None)],
        "cuda": [(8192, 2304, 256000, 30.0), (8192, 2048, 128256, None)],
    }
    for tokens, width, vocabulary, softcap in shapes[size]:
        hidden, weight = torch.randn(4, tokens // 4, width), torch.randn(vocabulary, width) * 2 / width**0.5
        options = {"targets": torch.randint(vocabulary, hidden.shape[:2]).to(device), "softcap": softcap}
        title = f"Loss: {tokens} tokens, width {width}, vocabulary {vocabulary}, soft-cap {softcap}"
        yield Case(title, [hidden, weight], partial(plain_loss, **options), partial(fused_loss, **options))


def plain_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, *, pattern: Pattern
) -> Tensor:
    length, repeats = query.shape[2], query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    scores = widened(query @ key.mT) * pattern.scale
    positions = torch.arange(length, device=query.device)
    behind = positions[:, None] - positions
    if pattern.softcap is not None:
        scores = pattern.softcap * torch.tanh(scores / pattern.softcap)
    if bias is not None:
        scores = scores + widened(bias)[:, length - 1 - behind]
    if pattern.causal:
        scores = scores.masked_fill((behind < 0) | (behind >= (pattern.window or length)), -torch.inf)
    if pattern.documents is not None:
        apart = pattern.documents[:, None, :, None] != pattern.documents[:, None, None, :]
        scores = scores.masked_fill(apart, -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value


def our_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None, *, pattern: Pattern
) -> Tensor:
    return attention(query, key, value, pattern if bias is None else replace(pattern, bias=bias))


def attention_cases(size: str, device: torch.device) -> Iterator[Case]:
    length = {"small": 64, "cpu": 1024, "cuda": 4096}[size]
    documents = (torch.arange(length, dtype=torch.int32, device=device) // (length // 5 + 1)).repeat(2, 1)
    wide = 256 if size == "cuda" else 64
    for name, heads, groups, width, pattern in [
        ("T5's trained bias", 12, 12, 64, Pattern(scale=0.125)),
        (
            "soft-cap and window",
            8,
            4,
            wide,
            Pattern(wide**-0.5, causal=True, window=length // 2, softcap=5.0),
        ),
        ("document mask", 16, 4, 64, Pattern(scale=0.125, causal=True, documents=documents)),
    ]:
        inputs = [torch.randn(2, count, length, width) for count in (heads, groups, groups)]
        if not pattern.causal:
            inputs.append(torch.randn(heads, 2 * length - 1))
        title = f"Attention with {name}: 2 × {length} tokens, {heads} heads of {width}"
        yield Case(
            title, inputs, partial(plain_attention, pattern=pattern), partial(our_attention, pattern=pattern)
        )


def forward_and_backward(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    output = function(*inputs)
    upstream = torch.arange(output.numel(), device=output.device).float().cos().view_as(output)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def relative_error(results: list[Tensor], references: list[Tensor]) -> float:
    """The worst over the result and its gradients; NaN if any is."""
    errors = [
        (result.to(reference.dtype) - reference).square().sum() / reference.square().sum()
        for result, reference in zip(results, references, strict=True)
    ]
    return torch.stack(errors).max().sqrt().item()


def timed(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - started


def working_bytes(run: Callable[[], list[Tensor]], device: torch.device) -> int:
    """The peak of tensor memory beyond the inputs, the result and the gradients, which every side needs."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        results = run()
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            results = run()
        changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        sizes = [event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())]
        peak = int(torch.tensor(sizes).cumsum(0).max())
    return max(0, peak - sum(result.nbytes for result in results))


def run_case(case: Case, device: torch.device, options: argparse.Namespace) -> bool:
    """Print the case's table, and return whether ours is right."""
    narrow, wide = (
        (torch.bfloat16, torch.float32) if device.type == "cuda" else (torch.float32, torch.float64)
    )
    inputs = [tensor.to(device, narrow).requires_grad_() for tensor in case.inputs]
    references = forward_and_backward(
        case.plain, [tensor.detach().to(wide).requires_grad_() for tensor in inputs]
    )
    sides = {"plain": case.plain, "ours": case.ours}
    if not options.no_compile:
        torch.compiler.reset()
        sides["compiled plain"] = torch.compile(case.plain)
    runs = {name: partial(forward_and_backward, function, inputs) for name, function in sides.items()}
    errors = {name: relative_error(run(), references) for name, run in runs.items()}
    del references
    rounds = [{name: timed(run, device) for name, run in runs.items()} for _ in range(options.rounds)]
    print(f"\n{case.title}\n")
    print("| Side | Forward and backward, ms | Working memory, MB | Error |\n|---|---|---|---|")
    for name, run in runs.items():
        milliseconds = 1e3 * median(times[name] for times in rounds)
        print(
            f"| {name} | {milliseconds:.1f} | {working_bytes(run, device) / 1e6:.0f} | {errors[name]:.1e} |"
        )
    return errors["ours"] <= max(ALLOWED_ERROR_RATIO * errors["plain"], NEGLIGIBLE_ERROR)


def main() -> None:
    kinds = {"loss": loss_cases, "attention": attention_cases}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--only", choices=kinds)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check correctness alone")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled side")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; use --device cpu")
    device = torch.device(options.device)
    torch.manual_seed(0)
    hardware = (
        torch.cuda.get_device_name() if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"torch {torch.__version__}, {hardware}")
    wrong = []
    for kind in [options.only] if options.only else kinds:
        for case in kinds[kind]("small" if options.small else device.type, device):
            try:
                if not run_case(case, device, options):
                    wrong.append(case.title)
            except torch.OutOfMemoryError:
                sys.exit(f"{case.title}: plain PyTorch needs about 60 GB for the full sizes. Try --small.")
    if wrong:
        sys.exit("Too far from the reference:\n" + "\n".join(wrong))


if __name__ == "__main__":
    main()
