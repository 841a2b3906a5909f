import re
from pathlib import Path

from setuptools import find_packages, setup

root = Path(__file__).parent
version = re.search(r'__version__ = "(.+)"', (root / "foundry_ext/__init__.py").read_text("utf-8"))[1]

extras = {
    "foundry": [
        "llm-foundry==0.22.0",
        "sentencepiece<0.2.3",  # that needs a newer protobuf than Foundry's wandb allows
        "setuptools<80",  # Foundry imports pkg_resources
    ],
    # pip gives Composer's torch 2.7.0. For these three, install.py takes the torch_xla that fits the torch.
    "xla": ["torch_xla==2.7.0"],
    "tpu": ["torch_xla[tpu,pallas]==2.7.0"],
    "tpu-compile": ["torch_xla[tpu,pallas]==2.7.0"],
    "eval": ["lm-eval>=0.4.13,<0.5"],
    "float8": ["torchao>=0.11"],
    "peft": ["peft>=0.22,<0.23"],
    "tensorboard": ["tensorboard>=2.9"],
    "dev": [
        "jax>=0.5.3,<=0.7.1",  # the tests interpret the TPU's kernels
        "build",
        "import-linter",
        "moto[server]",
        "mypy",
        "pytest",
        "pytest-timeout",
        "pytest-xdist",
        "ruff",
        "types-PyYAML",
    ],
}

setup(
    name="foundry-ext",
    version=version,
    description="Train T5, T5Gemma, Llama and Gemma with Composer and LLM Foundry, on CPUs, GPUs and TPUs.",
    long_description=(root / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11,<3.14",
    packages=[*find_packages(include=["foundry_ext*"]), "foundry_ext.yamls", "foundry_ext.yamls.recipes"],
    package_dir={"foundry_ext.yamls": "yamls"},
    package_data={"foundry_ext": ["py.typed", "uv.toml", "ops/**/*.cpp", "ops/*.h"], "": ["*.yaml"]},
    install_requires=[
        "mosaicml==0.32.1",  # we subclass private parts of its Trainer
        "torch>=2.7",
        "transformers>=5.17,<5.28",  # both ends are tested
        "accelerate>=1.16",
        "boto3>=1.36",
        "datasets>=5.2",
        "filelock>=3.30",
        "google-cloud-storage>=2.10",
        "huggingface_hub>=1.31",
        "matplotlib>=3.8.4",
        "omegaconf>=2.4,<2.5",  # config/ uses its loader, which is internal
        "protobuf>=5.26",
        "psutil>=5.9.4",
        "pyarrow>=24",
        "pydantic>=2.7,<3",
        "pyyaml>=6.0.1",
        "regex>=2025.10.22",
        "ruamel.yaml>=0.18",
        "sentencepiece>=0.2.1",  # a crafted model file corrupts the memory of 0.2.0
        "tqdm>=4.66.3",
        "xxhash>=3.2",
        "zstandard>=0.22",  # `datasets` reads .zst files with it
    ],
    extras_require=extras,
    entry_points={
        "console_scripts": ["foundry-ext = foundry_ext.cli:main"],
        # None of these names is Foundry's own: an entry point would silently replace it.
        "llmfoundry_models": [
            "ext_hf_t5 = foundry_ext.models.t5:ComposerHFT5",
            "hf_llama = foundry_ext.models.llama:ComposerHFLlama",
            "hf_gemma = foundry_ext.models.gemma:ComposerHFGemma",
            "hf_t5gemma = foundry_ext.models.t5gemma:ComposerHFT5Gemma",
        ],
        "llmfoundry_dataloaders": [
            "text_denoising = foundry_ext.data.loaders:build_text_denoising_dataloader"
        ],
    },
)
