"""Install foundry-ext and its extras into this Python's environment, and leave its torch as it is.

pip can't: Composer and LLM Foundry pin old libraries, and only uv can lift a pin. This module needs nothing
but the standard library, so that it runs in a checkout before anything is installed.
"""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
# Each is built for one version of torch.
_TORCH_BUILDS = ("torch", "torchvision", "torch_xla")
_FOLLOWS_TORCH = re.compile(r"(torch|torchao|torchvision|torch-xla|triton|nvidia-.*|jax|jaxlib)==")
_XLA_EXTRAS = {"xla", "tpu", "tpu-compile"}
# Google's network cards have the same vendor, so the device's number decides.
_GOOGLE = "0x1ae0"
_TPU_CHIPS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")


def has_tpu(devices: Path = Path("/sys/bus/pci/devices")) -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in devices.glob("*/vendor")
    )


def installed_builds() -> dict[str, str]:
    """The versions of torch and of what is built for it."""
    found = {name: list(importlib.metadata.distributions(name=name)) for name in _TORCH_BUILDS}
    return {name: distributions[0].version for name, distributions in found.items() if distributions}


def constraints(locked: list[str], torch: str | None, installed: dict[str, str]) -> list[str]:
    """The lock's lines, with the torch that was asked for or else the one that is installed."""
    kept = installed if torch is None else {"torch": torch}
    if not kept or (torch is not None and f"torch=={torch}" in locked):
        return locked
    lines = [line for line in locked if not _FOLLOWS_TORCH.match(line)]
    lines += [f"{name}=={version}" for name, version in kept.items()]
    if "torch" in kept:  # torch_xla declares no need for torch, and imports only beside its own version
        major, minor = kept["torch"].split(".")[:2]
        lines.append(f"torch_xla=={major}.{minor}.*")
    return lines


def link_libpython(site_packages: Path) -> None:
    """torch_xla needs libpython, and doesn't look in the folder where conda's or uv's Python keeps it."""
    name = f"libpython{sysconfig.get_python_version()}.so.1.0"
    library, link = Path(sys.base_prefix, "lib", name), site_packages / "torch_xla/lib" / name
    if library.exists() and (site_packages / "torch_xla").is_dir():
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(library)


def xla_requirement(extras: list[str], on_tpu: bool) -> list[str]:
    """In place of the extras' own, which is the version for the torch that plain pip installs."""
    wanted = _XLA_EXTRAS.intersection(extras)
    if not wanted:
        return []
    needs_libtpu = on_tpu or wanted != {"xla"}
    return ["torch_xla[tpu,pallas]" if needs_libtpu else "torch_xla", "torch<2.10"]  # its last release is 2.9


def _requirements(extras: list[str]) -> list[str]:
    extras = [extra for extra in extras if extra not in _XLA_EXTRAS]
    if (PACKAGE.parent / "setup.py").exists():
        return [f"--editable {PACKAGE.parent.as_uri()}[{','.join(extras)}]"]
    # Installed from a wheel. No index has this package, so ask for what it needs and not for its name.
    offered = importlib.metadata.metadata("foundry-ext").get_all("Provides-Extra", [])
    if unknown := [extra for extra in extras if extra not in offered]:
        sys.exit(f"There is no extra called {unknown[0]}. Choose from: {', '.join(offered)}.")
    needs = [line.partition(";") for line in importlib.metadata.requires("foundry-ext") or ()]
    return [need for need, _, marker in needs if not marker or marker.split('"')[1] in extras]


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m foundry_ext.install", description=__doc__.splitlines()[0]
    )
    parser.add_argument("extras", nargs="*", help="such as foundry, peft or xla; xla becomes tpu on a TPU")
    parser.add_argument("--torch", metavar="VERSION", help="install this torch in place of the one here")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="versions for the other packages")
    args = parser.parse_args()
    extras = [extra for word in args.extras for extra in word.split(",")]

    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "uv>=0.14"], check=True)
    # uv reads the uv.toml of the folder that it runs in.
    uv = [sys.executable, "-m", "uv", "--directory", str(PACKAGE), "pip"]
    installed = installed_builds()
    if args.torch and "torch_xla" in installed and installed.get("torch") != args.torch:
        # Composer imports it whenever it is there.
        subprocess.run([*uv, "uninstall", "--python", sys.executable, "torch_xla"], check=True)
    locked = args.lock.read_text().splitlines() if args.lock else []
    with tempfile.TemporaryDirectory() as folder:
        needs, pins = Path(folder, "requirements.txt"), Path(folder, "constraints.txt")
        needs.write_text("\n".join(_requirements(extras) + xla_requirement(extras, has_tpu())))
        pins.write_text("\n".join(constraints(locked, args.torch, installed)))
        options = ["--python", sys.executable, "--compile-bytecode", "-r", str(needs), "-c", str(pins)]
        if subprocess.run([*uv, "install", *options]).returncode:
            sys.exit(1)
    link_libpython(Path(sysconfig.get_path("platlib")))


if __name__ == "__main__":
    main()
