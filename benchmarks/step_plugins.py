"""What the step benchmark's YAML loads through `code_paths`: its batches and its turn-taking."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from composer import Callback, DataSpec, Logger, State
from llmfoundry import registry
from llmfoundry.data.utils import get_tokens_per_batch_func

sys.path.insert(0, str(Path(__file__).parent))
from step_turns import Turns


def saved_batches(tokenizer: Any, device_batch_size: int, path: str) -> DataSpec:
    loader = torch.utils.data.DataLoader(torch.load(path), batch_size=None)
    return DataSpec(loader, get_num_tokens_in_batch=get_tokens_per_batch_func())


class TakeTurns(Callback):
    def fit_start(self, state: State, logger: Logger) -> None:
        self.turns = Turns()

    def batch_end(self, state: State, logger: Logger) -> None:
        loss = state.loss["total"] if isinstance(state.loss, Mapping) else state.loss
        self.turns.end_step(loss.item())


registry.dataloaders.register("saved_batches", func=saved_batches)
registry.callbacks.register("take_turns", func=TakeTurns)
