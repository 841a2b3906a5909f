"""Batch sizes that a config leaves open. Imports no torch."""

# Enough tokens to keep the device's matrix units busy; more would only cost memory.
_TOKENS_PER_MICROBATCH = {"cpu": 4096, "cuda": 8192, "xla": 8192}


def default_microbatch_size(
    device_batch_size: int, max_seq_len: int, device_type: str, stages: int = 1
) -> int:
    """The most rows that divide the batch evenly, fit the token budget and keep a pipeline filled."""
    limit = min(_TOKENS_PER_MICROBATCH[device_type] // max_seq_len, device_batch_size // stages)
    return max((rows for rows in range(1, limit + 1) if device_batch_size % rows == 0), default=1)
