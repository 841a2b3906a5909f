"""The three checks. Each runs the code of `train`, and every rank takes part."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from composer.core import Callback, DataSpec, State
from composer.loggers import Logger
from torch import Tensor
from torch.distributed.tensor import DTensor

from foundry_ext.commands.selftest import reference
from foundry_ext.commands.selftest.cases import (
    FAMILIES,
    LARGE_SIZES,
    LENGTH,
    LIMITS,
    VARIANTS,
    Case,
    hf_config,
)
from foundry_ext.config import parse_config
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.parallel.local_shards import finish_pending_work, wait_for_copies
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.training.fit import fit
from foundry_ext.training.trainer import RuntimeTrainer

_WARM_UP_STEPS, _TIMED_STEPS = 4, 4
_TIMED_LENGTH = 1024  # on an accelerator

# A whole config. Each case replaces the model, the tokenizer and the text.
COMMON_SETTINGS = {
    "run_name": "selftest",
    "max_seq_len": LENGTH,
    "max_duration": "1ba",
    "global_train_batch_size": 1,
    "log_to_console": False,
    "progress_bar": False,
    "model": {"name": "hf_llama", "flavor": "debug"},
    "tokenizer": {"name": "none"},
    "train_loader": {"name": "text", "dataset": {"path": "builtin:python-docs"}},
    "optimizer": {"name": "decoupled_adamw", "lr": 1e-3},
    "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
}


@dataclass(frozen=True)
class Result:
    passed: bool
    text: str


@dataclass(frozen=True)
class Bench:
    """What the checks share."""

    folder: Path  # the same on every rank
    device: str  # the config's `device`
    ranks: Ranks

    def run(self, case: Case) -> Result:
        checks = {"gradients": self.check_gradients, "resume": self.check_resume, "speed": self.time_step}
        return checks[case.check](case)

    def check_gradients(self, case: Case) -> Result:
        # At least two microbatches on each device, so that gradients are accumulated and a pipeline is full.
        rows = math.lcm(reference.ROWS, 2 * case.layout.data_size)
        batch = reference.make_batch(case.family, case.rows)
        settings = self._settings(case, rows) | {
            "device_train_microbatch_size": rows // case.layout.data_size // 2,
            "max_seq_len": batch["input_ids"].shape[1],
        }
        probe = _Gradients()
        state = _fit(
            settings, {k: v.repeat(rows // reference.ROWS, 1) for k, v in batch.items()}, probe
        ).state
        # Each rank judges its own copies. Only the first works the reference out.
        wanted = self.ranks.on_first(lambda: reference.expected(case.family, case.rows))
        errors = {name: _error(gradient, wanted.gradients[name]) for name, gradient in probe.by_name.items()}
        loss_error = _error(torch.tensor(state.step_record["loss"]), torch.tensor(wanted.loss))
        return _judge(LIMITS[case.precision], wanted, self.ranks.gather((loss_error, errors)))

    def check_resume(self, case: Case) -> Result:
        """A run that continues from step 2 of another must repeat its steps 3 and 4."""
        settings = self._settings(case, case.layout.data_size) | {"max_duration": "4ba", "max_seq_len": 128}
        whole, resumed = (Path(str(settings["run_dir"])) / name for name in ("whole", "resumed"))
        limit = 0.0 if settings.get("deterministic") else LIMITS["fp32"]
        _train(settings | {"run_dir": str(whole), "save_interval": "2ba"})
        _train(settings | {"run_dir": str(resumed), "load_path": str(whole / "checkpoints/ep0-ba2")})

        def compare() -> Result:
            wanted, seen = _figures(whole)[2:], _figures(resumed)
            error = ((seen - wanted) / wanted).abs().max().item() if seen.shape == wanted.shape else math.inf
            return Result(error <= limit, f"steps 3 and 4 differ by {error:.0e}")

        return self.ranks.on_first(compare)

    def time_step(self, case: Case) -> Result:
        """Both sides train eagerly with AdamW. Ours also adds up its gradients over the devices."""
        is_large = self.device in ("gpu", "tpu")
        config = hf_config(case.family, **(LARGE_SIZES[case.family] if is_large else {}))
        rows, length = (reference.ROWS, _TIMED_LENGTH) if is_large else (1, LENGTH)
        tokens = torch.randint(
            3, config.vocab_size, (rows, length), generator=torch.Generator().manual_seed(0)
        )
        labels = tokens[:, : length // 4].contiguous() if config.is_encoder_decoder else tokens
        batch, copies = {"input_ids": tokens, "labels": labels}, case.layout.data_size

        folder = self.folder / f"{case.family}-timed"
        self.ranks.on_first(lambda: config.save_pretrained(folder))
        settings = self._settings(case, rows * copies)
        settings["model"] |= {"pretrained_model_name_or_path": str(folder), "pretrained": False}
        settings |= {"max_seq_len": length, "device_train_microbatch_size": rows}
        ours, steps = _Stopwatch(), _WARM_UP_STEPS + _TIMED_STEPS
        runtime = _fit(settings, {k: v.repeat(copies, 1) for k, v in batch.items()}, ours, steps).runtime

        is_eager = "attn_logit_softcapping" in FAMILIES[case.family]  # which SDPA would drop
        model = reference.plain_model(config, "eager" if is_eager else "sdpa").to(runtime.device)
        optimizer, plain = torch.optim.AdamW(model.parameters(), lr=1e-4), _Stopwatch()
        with runtime.tuned():
            for _ in range(steps):
                with runtime.autocast():
                    loss = model(**{k: v.to(runtime.device) for k, v in batch.items()}, use_cache=False).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                finish_pending_work([loss])
                plain.end_step(model.parameters())
        ratio = plain.seconds / ours.seconds
        return Result(
            True, f"{ours.seconds * 1e3:.0f} ms; transformers {plain.seconds * 1e3:.0f} ms ({ratio:.2f}×)"
        )

    def _settings(self, case: Case, rows: int) -> dict[str, Any]:
        model = self.folder / case.family
        self.ranks.on_first(lambda: _save_inputs(case.family, model))
        further = VARIANTS.get(case.variant, {})
        return {
            **COMMON_SETTINGS,
            **further,
            "run_dir": self.ranks.on_first(lambda: tempfile.mkdtemp(dir=self.folder)),
            "device": self.device,
            "precision": case.precision,
            "parallelism": asdict(case.layout) | further.get("parallelism", {}),
            "global_train_batch_size": rows,
            "model": {
                "name": f"hf_{case.family}",
                "pretrained_model_name_or_path": str(model),
                "pretrained": True,
                "flash_attn": case.flash_attn,
                "z_loss": reference.Z_LOSS,
            },
            "tokenizer": {"name": str(model)},
            "train_loader": {
                "name": "text_denoising" if hf_config(case.family).is_encoder_decoder else "text",
                "dataset": {"path": str(model / "text.txt"), "cache_dir": str(self.folder / "tokens")},
            },
        }


def _save_inputs(family: str, folder: Path) -> None:
    if not folder.exists():
        reference.plain_model(hf_config(family)).save_pretrained(folder)
        transformers.ByT5Tokenizer().save_pretrained(folder)
        (folder / "text.txt").write_text(" ".join(f"{n} squared is {n * n}." for n in range(4000)), "utf-8")


def _fit(
    settings: Mapping[str, object], batch: Mapping[str, Tensor], probe: Callback, steps: int = 1
) -> RuntimeTrainer:
    """Train on one global batch, without checkpoints."""

    def own_rows(section: object, tokenizer: object, context: LoaderContext) -> DataSpec:
        own = {name: rows.chunk(context.data_size)[context.data_rank] for name, rows in batch.items()}
        return DataSpec([dict(own) for _ in range(steps)])

    settings = {**settings, "max_duration": f"{steps}ba", "save_interval": "0ba"}
    return _train(settings, build_dataloader_fn=own_rows, build_metrics_processor_fn=lambda _: probe)


def _train(settings: Mapping[str, object], **spec_functions: Callable[..., object]) -> RuntimeTrainer:
    trainer = fit(parse_config(settings), exports=False, **spec_functions)
    trainer.close()
    return trainer


class _Gradients(Callback):
    """Keeps the step's whole gradients, as the optimizer is about to get them."""

    def __init__(self) -> None:
        self.by_name: dict[str, Tensor] = {}

    def after_train_batch(self, state: State, logger: Logger) -> None:
        gradients = {name: p.grad for name, p in state.model.model.named_parameters() if p.grad is not None}
        finish_pending_work(gradients.values())
        for name, gradient in gradients.items():
            whole = gradient.full_tensor() if isinstance(gradient, DTensor) else gradient
            self.by_name[name] = whole.detach().cpu().clone()


def _error(seen: Tensor, wanted: Tensor) -> float:
    return ((seen - wanted).norm() / wanted.norm()).nan_to_num(math.inf, math.inf).item()


def _judge(limit: float, wanted: reference.Expected, ranks: list[tuple[float, dict[str, float]]]) -> Result:
    errors = [(error, name) for _, by_name in ranks for name, error in by_name.items()]
    covered = {id(wanted.gradients[name]) for _, name in errors}
    if missing := [name for name, gradient in wanted.gradients.items() if id(gradient) not in covered]:
        return Result(False, f"no gradient for {missing[0]}")
    loss_error, (error, worst) = max(loss for loss, _ in ranks), max(errors)
    passed = error <= limit and loss_error <= limit / 10
    text = f"loss {loss_error:.0e}, gradient {error:.0e}"
    return Result(
        passed, text if passed else f"{text} in {worst}; the limits are {limit / 10:g} and {limit:g}"
    )


def _figures(run_dir: Path) -> Tensor:
    records = map(json.loads, (run_dir / "metrics.jsonl").read_text("utf-8").splitlines())
    return torch.tensor([[each["loss"], each["grad_norm"]] for each in records if "loss" in each]).double()


class _Stopwatch(Callback):
    """The mean time of the steps after the warm-up. It waits for the device only before and after them."""

    def __init__(self) -> None:
        self._steps, self._start, self.seconds = 0, 0.0, math.nan

    def batch_end(self, state: State, logger: Logger) -> None:
        self.end_step(state.model.parameters())

    def end_step(self, parameters: Iterable[Tensor]) -> None:
        self._steps += 1
        if self._steps in (_WARM_UP_STEPS, _WARM_UP_STEPS + _TIMED_STEPS):
            weights = list(parameters)
            finish_pending_work(weights)
            wait_for_copies(weights)
            now = time.perf_counter()
            self.seconds, self._start = (now - self._start) / _TIMED_STEPS, now
