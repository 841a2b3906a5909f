"""What a run tells a loader about itself."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoaderContext:
    """`batch_size` rows go to each of `data_size` readers, of which this process is number `data_rank`."""

    batch_size: int
    data_rank: int = 0
    data_size: int = 1
    seed: int = 17
    is_train: bool = True
    is_encoder_decoder: bool = False
    pin_memory: bool = False
    max_seq_len: int | None = None  # the run's, for a dataset that doesn't give its own
