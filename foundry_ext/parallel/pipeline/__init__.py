"""Pipeline parallelism: cut a model into stages, and move microbatches through them."""

from foundry_ext.parallel.pipeline.stages import split_into_stages

__all__ = ["split_into_stages"]
