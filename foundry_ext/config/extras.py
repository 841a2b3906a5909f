"""Say which optional packages a config needs and this environment lacks, without importing them."""

import importlib.util
import os

from foundry_ext.config.problems import Key, Problems
from foundry_ext.config.schema import RunConfig


def check_extras(config: RunConfig, problems: Problems) -> None:
    """Kept apart from parsing, since a TPU run can be planned on a machine that couldn't start it."""
    needs: list[tuple[Key, str, str]] = []  # key, module, our extra
    if config.device in ("xla", "tpu"):
        needs.append((("device",), "torch_xla", config.device))
    if config.device == "tpu" and "TPU_LIBRARY_PATH" not in os.environ:
        needs.append((("device",), "libtpu", "tpu"))
    for name in ("peft_config", "pretrained_lora_id_or_path"):
        if config.model.get(name) is not None:
            needs.append((("model", name), "peft", "peft"))
    if "tensorboard" in (config.loggers or {}):
        needs.append((("loggers", "tensorboard"), "tensorboard", "tensorboard"))

    for key, module, extra in needs:
        if importlib.util.find_spec(module) is None:
            problems.add(
                key, f"needs {module}, which isn't installed. Run: pip install 'foundry-ext[{extra}]'"
            )
