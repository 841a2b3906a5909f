"""The models and YAMLs that come with the package, for `foundry-ext list`."""

from pathlib import Path

from foundry_ext.config.flavors import FLAVORS
from foundry_ext.errors import ConfigError, nearest_hint


def shipped_yamls() -> dict[str, Path]:
    """By name, such as `recipes/ul2`. A wheel has them inside the package, a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    folder = package / "yamls" if (package / "yamls").is_dir() else package.parent / "yamls"
    files = sorted(folder.rglob("*.yaml"), key=lambda file: (len(file.parts), file))
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def shipped_yaml(name: str) -> Path:
    """The YAML with this name. Its folder and suffix may be left out."""
    yamls = shipped_yamls()
    wanted = name.removeprefix("yamls/").removesuffix(".yaml")
    for known, file in yamls.items():
        if wanted in (known, file.stem):
            return file
    hint = nearest_hint(wanted, yamls) or " `foundry-ext list` shows them."
    raise ConfigError(f"No YAML named '{name}' is shipped.{hint}")


def overview() -> str:
    models = {name: ", ".join(flavors) for name, flavors in FLAVORS.items()}
    yamls = {name: _summary(file) for name, file in shipped_yamls().items()}
    return (
        f"Models and their flavors (model.name, model.flavor)\n{_table(models)}"
        "  hf_decoder takes other decoders by pretrained_model_name_or_path.\n"
        "  Foundry's models, such as hf_causal_lm and mpt_causal_lm, run too.\n\n"
        f"YAMLs\n{_table(yamls)}\n"
        "Start from one with: foundry-ext list NAME > my-run.yaml\n"
    )


def _summary(file: Path) -> str:
    """The first sentence of the comment that opens the file."""
    first_line = file.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.lstrip("# ").partition(". ")[0].removesuffix(".") if first_line.startswith("#") else ""


def _table(rows: dict[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "".join(f"  {name:<{width}}  {text}\n" for name, text in rows.items())
