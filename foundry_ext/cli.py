"""The `foundry-ext` command. Each command imports what it needs only once its input is known to be valid."""

import argparse
import io
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from foundry_ext import __version__
from foundry_ext.commands.model_arguments import (
    EvalOptions,
    GenerateOptions,
    add_eval_arguments,
    add_generate_arguments,
)
from foundry_ext.commands.terminal import printable
from foundry_ext.errors import ConfigError, DataError, FoundryExtError
from foundry_ext.redaction import redact_stderr
from foundry_ext.training.library_noise import quiet_libraries

if TYPE_CHECKING:
    from foundry_ext.config import RunConfig

_SECONDS_FOR_FIRST_RANK_TO_REPORT = 15


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    redact_stderr()
    args = _parse(argv)
    _show_notices_plainly()
    quiet_libraries()
    try:
        return args.run(args) or 0
    except FoundryExtError as error:
        if isinstance(error, ConfigError | DataError):
            _let_the_first_rank_report()
        print(printable(f"error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args, unparsed = parser.parse_known_args(argv)
    # argparse doesn't return to a list of positionals after an option, as in `FILE --devices 8 seed=1`.
    if unparsed and (not hasattr(args, "overrides") or any(word.startswith("-") for word in unparsed)):
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    if unparsed:
        args.overrides += unparsed
    return args


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="foundry-ext", description="Train T5, Llama and Gemma with Composer and LLM Foundry."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int | None], summary: str, reads_config: bool = False
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        if reads_config:
            subparser.add_argument("file", metavar="FILE", help="the run's YAML")
            subparser.add_argument(
                "overrides", metavar="dotted.key=value", nargs="*", default=[], help="replaces a setting"
            )
        return subparser

    train = command("train", _train, "train a model, or continue its run", reads_config=True)
    train.add_argument("--nproc", type=int, metavar="N", help="start N ranks on this machine")

    check = command("check", _check, "validate a YAML and plan its memory and time", reads_config=True)
    check.add_argument("--devices", type=int, metavar="N", help="how many devices to plan for")
    check.add_argument("--hardware", metavar="NAME", help="a TPU or GPU, such as v6e or h100, or cpu")
    check.add_argument("--compile", action="store_true", help="ask the TPU's own compiler; needs no TPU")
    check.add_argument("--keep", metavar="DIR", help="with --compile, save the optimised programs here")

    selftest = command("selftest", _selftest, "check this machine's accelerators against the CPU")
    selftest.add_argument(
        "--device", choices=("auto", "cpu", "gpu", "xla", "tpu"), default="auto", help="as in a YAML"
    )
    selftest.add_argument(
        "--only", metavar="WORD", nargs="+", default=[], help="run just the lines that hold all these words"
    )
    selftest.add_argument("--folder", metavar="DIR", help="for temporary files; every node must see it")

    command("prepare", _prepare, "tokenise a run's text ahead of training", reads_config=True)

    add_eval_arguments(command("eval", _eval, "score a model on text, on pairs or on benchmark tasks"))
    add_generate_arguments(command("generate", _generate, "continue, fill in or answer prompts"))

    tokenizer = command("tokenizer", _tokenizer, "train a tokenizer on your text")
    tokenizer.add_argument("data", metavar="DATA", nargs="+", help="files, folders or globs, as dataset.path")
    tokenizer.add_argument("out", metavar="OUT", help="the folder to write")
    tokenizer.add_argument("--style", choices=("t5", "llama"), required=True, help="its special tokens")
    tokenizer.add_argument("--vocab_size", type=int, metavar="N", default=32000, help="default: %(default)s")
    tokenizer.add_argument(
        "--sample", type=int, metavar="N", default=50_000_000, help="characters to learn from (%(default)s)"
    )
    tokenizer.add_argument("--text_field", metavar="NAME", default="text", help="as dataset.text_field")
    tokenizer.add_argument("--encoding", metavar="NAME", help="as dataset.encoding")

    export = command("export", _export, "turn a checkpoint into a Hugging Face folder")
    export.add_argument("checkpoint", metavar="CHECKPOINT", help="a checkpoint, or a run for its latest")
    export.add_argument("out", metavar="OUT", help="the folder to write")
    export.add_argument("--dtype", help="float32, bfloat16 or float16 (default: as trained)")
    export.add_argument("--merge-lora", action="store_true", help="add LoRA's weights into the model's")
    export.add_argument(
        "--average", type=int, metavar="N", default=1, help="the mean of the last N checkpoints"
    )

    report = command("report", _report, "compare runs in a table, and draw their curves")
    report.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder")
    report.add_argument("--output", metavar="FILE", default="report.png", help="default: %(default)s")
    report.add_argument("--csv", metavar="FILE", help="write the table here too")
    report.add_argument("--metric", metavar="KEY", help="what to rank by (default: eval_cross_entropy)")
    report.add_argument(
        "--x", choices=("step", "tokens", "flops", "time"), default="step", help="what curves are drawn over"
    )

    listing = command("list", _list, "show the models, flavors and shipped YAMLs, or print one YAML")
    listing.add_argument("name", metavar="YAML", nargs="?", help="the shipped YAML to print")

    convert = command("to-fsdp2", _to_fsdp2, "convert an Accelerate or Foundry config from FSDP1")
    convert.add_argument("--config_file", metavar="F", required=True, help="the YAML to convert")
    convert.add_argument("--output_file", metavar="G", help="where to write (default: F itself)")
    convert.add_argument("--overwrite", action="store_true", help="allow replacing an existing file")
    return parser


def _load(args: argparse.Namespace) -> "RunConfig":
    from foundry_ext.config import load_config

    return load_config(args.file, args.overrides)


def _train(args: argparse.Namespace) -> int:
    from foundry_ext.config.environment import check_environment

    config = _load(args)
    check_environment(config)
    if args.nproc is not None:
        from foundry_ext.commands.launch import launch

        return launch([sys.executable, "-m", "foundry_ext", "train", args.file, *args.overrides], args.nproc)

    from foundry_ext.training.run import train

    train(config)
    return 0


def _check(args: argparse.Namespace) -> int:
    from foundry_ext.commands.check.command import check

    keep = None if args.keep is None else Path(args.keep).expanduser()
    return 0 if check(_load(args), args.devices, args.hardware, compiles=args.compile, keep=keep) else 1


def _selftest(args: argparse.Namespace) -> int:
    from foundry_ext.config import RunConfig
    from foundry_ext.training.run import importing_libraries

    # Some lines are deterministic, and torch reads cuBLAS's setting for that at a process's first product.
    with importing_libraries(RunConfig.model_construct(deterministic=True)):
        from foundry_ext.commands.selftest.command import selftest

    return selftest(args.device, args.only, args.folder and os.path.expanduser(args.folder))


def _prepare(args: argparse.Namespace) -> None:
    from foundry_ext.training.run import importing_libraries

    config = _load(args)
    with importing_libraries(config):
        from foundry_ext.commands.prepare import prepare

    prepare(config)


def _eval(args: argparse.Namespace) -> None:
    from foundry_ext.training.run import importing_libraries

    options = EvalOptions.of(args)
    with importing_libraries():
        from foundry_ext.commands.eval import evaluate

    evaluate(options)


def _generate(args: argparse.Namespace) -> None:
    from foundry_ext.training.run import importing_libraries

    options = GenerateOptions.of(args)
    with importing_libraries():
        from foundry_ext.commands.generate import generate

    generate(options)


def _tokenizer(args: argparse.Namespace) -> None:
    _leave_the_tpu_alone()
    from foundry_ext.commands.tokenizer import write_tokenizer

    dataset = {"path": args.data, "text_field": args.text_field, "encoding": args.encoding}
    write_tokenizer(dataset, Path(args.out).expanduser(), args.style, args.vocab_size, args.sample)


def _export(args: argparse.Namespace) -> None:
    _leave_the_tpu_alone()
    from foundry_ext.checkpoint.export.hf_folder import export

    checkpoint, out = os.path.expanduser(args.checkpoint), os.path.expanduser(args.out)
    export(checkpoint, out, dtype=args.dtype, merge_lora=args.merge_lora, average=args.average)


def _report(args: argparse.Namespace) -> None:
    from foundry_ext.training import comparison
    from foundry_ext.training.report import draw
    from foundry_ext.training.run_log import RunLog

    output = Path(args.output).expanduser()
    runs = [RunLog.read(Path(run).expanduser()) for run in args.runs]
    metric = comparison.choose_metric(runs, args.metric)
    rows = comparison.compare(runs, metric)
    print(printable(comparison.as_text(rows)))
    if args.csv:
        comparison.write_csv(rows, Path(args.csv).expanduser())
    draw(runs, output, args.x, metric)
    print(f"Wrote {output}")


def _list(args: argparse.Namespace) -> None:
    from foundry_ext.commands.listing import overview, shipped_yaml

    print(shipped_yaml(args.name).read_text(encoding="utf-8") if args.name else overview(), end="")


def _to_fsdp2(args: argparse.Namespace) -> None:
    from foundry_ext.commands.to_fsdp2 import convert_file

    convert_file(args.config_file, args.output_file, args.overwrite)


def _leave_the_tpu_alone() -> None:
    """transformers imports torch_xla, which then looks for a chip and warns if there is none."""
    os.environ.setdefault("PJRT_DEVICE", "CPU")


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _show_notices_plainly() -> None:
    """A warning's source line and a log record's name mean nothing to someone at the command line."""
    shown: set[str] = set()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a × must not end a run whose locale lacks it

    # Python forgets which warnings it has shown whenever a library changes the filters.
    def show_once(message: object, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print(printable(f"warning: {message}"), file=sys.stderr)

    warnings.showwarning = show_once
    logger = logging.getLogger("foundry_ext")
    logger.handlers = [logging.StreamHandler()]
    logger.handlers[0].setFormatter(_PrintableFormatter())
    logger.setLevel(logging.INFO)
    # Other launchers show only the first rank's output. torchrun shows all, and they say the same.
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        warnings.showwarning = lambda *_, **__: None
        logging.disable(logging.WARNING)
    logger.propagate = False  # libraries put their own handler on the root logger


def _let_the_first_rank_report() -> None:
    """Every rank finds the same mistake, and Composer's launcher prints the output of each that fails.

    It keeps quiet about those that it has stopped itself, which it does as soon as the first rank fails.
    If that doesn't happen, the fault is this rank's alone and it is reported after all.
    """
    if os.environ.get("LOCAL_RANK", "0") != "0":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(_SECONDS_FOR_FIRST_RANK_TO_REPORT)
