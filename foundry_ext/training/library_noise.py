"""Silence the libraries' messages that call for no action, one by one, so that real warnings stay."""

import logging
import os
import sys
import warnings

# How each warning starts, and the modules that it comes from.
_WARNINGS = (
    # Foundry's own use of these is deprecated; the user's config isn't at fault.
    ("pkg_resources is deprecated", ""),
    # peft's note on quantised models. The torchao that fits torch 2.9 is older than it wants.
    ("Found an incompatible version of torchao", r"peft\."),
    # Composer sets TF32 by the names that torch 2.9 deprecates, and later versions keep.
    ("Please use the new API settings to control TF32", r"torch\."),
    # Either none was asked for, or the run is so short that its share comes to less than a step.
    ("The warmup duration is 0", r"composer\."),
    # An evaluation's last batch may be smaller than the others.
    (r"Cannot split (tensor|list) of length \d+ into batches", r"composer\."),
)
_LOG_RECORDS = {
    # A model that is only planned has no tokenizer, and saves no checkpoint.
    "composer.models.huggingface": "The tokenizer was not provided",
    # torch's advice to whoever compiles selective checkpointing, which is this package.
    "torch._higher_order_ops.wrap": "\nDetected that context_fn is passed",
}


def quiet_libraries() -> None:
    """Imports nothing heavy, so that it can run before the libraries that warn as they are imported."""
    for message, module in _WARNINGS:
        warnings.filterwarnings("ignore", message=message, module=module)
    for name in _LOG_RECORDS:
        logging.getLogger(name).addFilter(_calls_for_action)
    # XLA's C++ warnings. Its last release advises against its own partitioner at every compilation.
    # Composer's launcher hands on torch_xla's default, which is 1.
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    if not sys.stderr.isatty():  # in a file, every redraw of a bar is another line
        for variable in ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_DATASETS_DISABLE_PROGRESS_BARS"):
            os.environ.setdefault(variable, "1")


def _calls_for_action(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_LOG_RECORDS[record.name])
