"""A user's callback with state, which a checkpoint holds under the class's name."""

from composer.core import Callback
from llmfoundry.registry import callbacks


class Counter(Callback):
    def __init__(self):
        self.steps = []

    def batch_end(self, state, logger):
        self.steps.append(state.step_record["step"])

    def state_dict(self):
        return {"steps": list(self.steps)}

    def load_state_dict(self, state):
        self.steps = list(state["steps"])


callbacks.register("released_counter", func=Counter)
