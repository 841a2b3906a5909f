"""Foundry's `generate_callback`, mended for encoder-decoder models."""

from typing import Any
from unittest.mock import patch

import torch
from composer import Logger, State
from composer.callbacks import Generate


class GenerateWithAnyModel(Generate):
    """Composer cuts the prompt's length off every output, but only a decoder-only model repeats it."""

    def generate(self, state: State, logger: Logger) -> None:
        model = state.model
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            super().generate(state, logger)
            return
        generate = model.generate

        def after_the_prompt(input_ids: torch.Tensor, **settings: Any) -> torch.Tensor:
            made = generate(input_ids, **settings)[:, 1:]  # without the decoder's start token
            prompts = input_ids.repeat_interleave(len(made) // len(input_ids), dim=0)
            return torch.cat([prompts.to(made.device), made], dim=1)

        with patch.object(model, "generate", after_the_prompt):
            super().generate(state, logger)
