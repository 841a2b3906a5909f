"""What a run hands to a model's class, and what it asks of that class. Imports no torch."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

ENTRY_POINT_GROUP = "foundry_ext.train_specs"


@dataclass
class BaseModelArgs:
    """What a model is built from. The run copies a flavor's, and calls `update_from_config` on the copy.

    Args:
        hf_config: A Hugging Face config's values, with its `model_type`. Without a `vocab_size`, the
            tokenizer's is used.
        options: Defaults for the YAML's `model` section.
        tokenizer: The run's tokenizer.
    """

    hf_config: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    tokenizer: Any = None

    def update_from_config(self, job_config: Any, tokenizer: object) -> None:
        """Take in a run's settings.

        Args:
            job_config: A RunConfig or a mapping, whose `model` section is merged into `options`.
            tokenizer: The run's tokenizer.
        """
        section = job_config["model"] if isinstance(job_config, Mapping) else job_config.model
        self.options = {**self.options, **copy.deepcopy(dict(section))}
        self.tokenizer = tokenizer

    def get_nparams_and_flops(self, model: Any, seq_len: int) -> tuple[int, int]:
        """The number of parameters, and the training FLOPs per input token.

        Args:
            model: The wrapper that was built from these arguments.
            seq_len: The length of the inputs, and of the targets.
        """
        return model.n_total_params, sum(model.flops_by_part(seq_len, seq_len).values()) // seq_len


@runtime_checkable
class ModelProtocol(Protocol):
    """A ComposerModel class that a TrainSpec can build."""

    @classmethod
    def from_model_args(cls, args: BaseModelArgs) -> Self:
        """Build the model.

        Args:
            args: The flavor's size, the YAML's `model` section and the tokenizer.
        """
