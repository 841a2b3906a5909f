import re
from pathlib import Path

from setuptools import find_packages, setup

root = Path(__file__).parent
version = re.search(r'__version__ = "(.+)"', (root / "foundry_ext/__init__.py").read_text("utf-8"))[1]

xla = ["torch_xla==2.7.0"]
pallas = ["jax==0.5.3", "jaxlib==0.5.3"]
extras = {
    "xla": xla,
    "tpu": ["torch_xla[tpu,pallas]==2.7.0"],
    "eval": ["lm-eval>=0.4.13,<0.5"],
    "float8": ["torchao>=0.11"],
    "tpu-compile": [*xla, *pallas, "libtpu==0.0.11.1"],
    "peft": ["peft>=0.16,<0.17"],
    "tensorboard": ["tensorboard>=2.9"],
    "dev": [
        *pallas,  # the tests interpret the TPU's kernels
        "build",
        "import-linter",
        "moto[server]",
        "mypy",
        "pytest",
        "pytest-xdist",
        "ruff",
        "types-PyYAML",
    ],
}

setup(
    name="foundry-ext",
    version=version,
    description="Train T5, Llama and Gemma with Composer and LLM Foundry, on CPUs, GPUs and TPUs.",
    long_description=(root / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.13",
    packages=[*find_packages(include=["foundry_ext*"]), "foundry_ext.yamls", "foundry_ext.yamls.recipes"],
    package_dir={"foundry_ext.yamls": "yamls"},
    package_data={"foundry_ext": ["py.typed", "ops/**/*.cpp", "ops/*.h"], "": ["*.yaml"]},
    install_requires=[
        # We subclass private parts of these four, so each is held to the release that was tested.
        "llm-foundry==0.22.0",
        "mosaicml==0.32.1",
        "torch==2.7.0",
        "transformers==4.51.3",
        "accelerate>=1.8,<1.9",
        "filelock>=3.13",
        "matplotlib>=3.7",
        "omegaconf>=2.4,<2.5",  # config/ uses its loader and wraps its evaluator, which are internal
        "psutil",
        "pyarrow>=15",
        "pydantic>=2.7,<3",
        "pyyaml>=6",
        "regex",
        "tqdm",
        "xxhash>=3",
        "zstandard>=0.22",  # `datasets` reads .zst files with it
        "setuptools<80",  # Foundry imports pkg_resources
        "sqlalchemy<2.1",  # MLflow's sqlite store fails with later ones
    ],
    extras_require=extras,
    entry_points={
        "console_scripts": ["foundry-ext = foundry_ext.cli:main"],
        # None of these names is Foundry's own: an entry point would silently replace it.
        "llmfoundry_models": [
            "ext_hf_t5 = foundry_ext.models.t5:ComposerHFT5",
            "hf_llama = foundry_ext.models.llama:ComposerHFLlama",
            "hf_gemma = foundry_ext.models.gemma:ComposerHFGemma",
        ],
        "llmfoundry_dataloaders": [
            "text_denoising = foundry_ext.data.loaders:build_text_denoising_dataloader"
        ],
    },
)
