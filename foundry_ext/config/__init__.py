"""Read, merge and validate a run's YAML. Nothing here imports torch."""

from foundry_ext.config.parsing import load_config, parse_config
from foundry_ext.config.redaction import without_secrets
from foundry_ext.config.schema import ParallelismConfig, RunConfig

__all__ = ["ParallelismConfig", "RunConfig", "load_config", "parse_config", "without_secrets"]
