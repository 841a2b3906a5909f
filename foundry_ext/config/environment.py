"""Find what a config needs and this machine lacks, without importing any of it.

This is apart from parsing, because a run can be planned on a machine that couldn't start it.
"""

import glob
import importlib.util
import os

from foundry_ext.config.datasets import DatasetOptions, FileOptions
from foundry_ext.config.keys import Key
from foundry_ext.config.problems import Problems
from foundry_ext.config.schema import RunConfig
from foundry_ext.errors import nearest_hint


def check_extras(config: RunConfig, problems: Problems) -> None:
    needs: list[tuple[Key, str, str]] = []  # key, module, our extra
    if config.device in ("xla", "tpu"):
        needs.append((("device",), "torch_xla", config.device))
    if config.device == "tpu" and "TPU_LIBRARY_PATH" not in os.environ:
        needs.append((("device",), "libtpu", "tpu"))
    for name in ("peft_config", "pretrained_lora_id_or_path"):
        if getattr(config.model.options, name) is not None:
            needs.append((("model", name), "peft", "peft"))
    if "tensorboard" in (config.loggers or {}):
        needs.append((("loggers", "tensorboard"), "tensorboard", "tensorboard"))

    for key, module, extra in needs:
        if importlib.util.find_spec(module) is None:
            remedy = f"Add it with: python -m foundry_ext.install {extra}"
            problems.add(key, f"needs {module}, which isn't installed. {remedy}")


def check_code_paths(config: RunConfig, problems: Problems) -> None:
    for index, path in enumerate(config.code_paths or ()):
        if not os.path.isfile(path) or not path.endswith(".py"):
            problems.add(("code_paths", index), f"{path} is not a Python file.{_nearest_file(path)}")


def check_data_paths(config: RunConfig, problems: Problems) -> None:
    if config.code_paths:
        return  # a plugin may read `path` in its own way, or make the files
    for key, loader in config.loaders().items():
        if loader.options is None:
            continue
        dataset = loader.options.dataset
        blocks: dict[Key, FileOptions] = {(): dataset}
        if isinstance(dataset, DatasetOptions):
            blocks |= {("streams", name): stream for name, stream in (dataset.streams or {}).items()}
        for place, block in blocks.items():
            for path in block.path or ():
                is_local = not path.startswith("builtin:") and "://" not in path
                if is_local and not os.path.exists(path) and not any(glob.iglob(path, recursive=True)):
                    message = f"nothing matches '{path}' (looked from {os.getcwd()}).{_nearest_file(path)}"
                    problems.add((*key, "dataset", *place, "path"), message)


def check_environment(config: RunConfig) -> None:
    problems = Problems(config.origins)
    for check in (check_extras, check_code_paths, check_data_paths):
        check(config, problems)
    problems.raise_if_any()


def _nearest_file(path: str) -> str:
    folder = os.path.dirname(path.rstrip("/"))
    return nearest_hint(path, glob.glob(os.path.join(glob.escape(folder), "*")))
