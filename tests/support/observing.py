"""Runs `train` with a callback of the test's own."""

import dataclasses

from composer.core import Callback

from foundry_ext import apply_to_train_specs, train
from foundry_ext.training.specs import train_specs


def train_with(config, /, **spec_fields):
    """Train with these fields replaced in every TrainSpec."""
    before = dict(train_specs())
    apply_to_train_specs(lambda spec: dataclasses.replace(spec, **spec_fields))
    try:
        return train(config)
    finally:
        train_specs().update(before)


class FirstGradients(Callback):
    """The gradients that the optimizer is given in step 1."""

    def after_train_batch(self, state, logger):
        if state.timestamp.batch == 0:
            named = state.model.model.named_parameters()
            self.gradients = {name: p.grad.cpu().clone() for name, p in named if p.requires_grad}
