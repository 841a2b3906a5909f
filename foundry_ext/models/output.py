"""What a wrapper's forward pass returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from composer.utils import ensure_tuple
from torch import Tensor
from torch.utils import _pytree

TERM = "term/"  # before the name of each term of a subclass's loss, among the outputs of an evaluation
_SCORES = ("loss", "cross_entropy", "z_loss", "correct")


class HeadOutput(dict[str, Any]):
    """Loss terms from one pass over a batch, read as keys or as attributes.

    `loss`, `cross_entropy` and `z_loss` are means over the `count` label tokens, of which `correct`
    were predicted; a mixture of experts may add `load_balancing`. `hidden` is the head's input.
    `logits` is computed only if something asks for it.
    So is `hidden` under context parallelism, where `join` makes it from each rank's `hidden_part`,
    and so are the head's terms for a subclass with a loss of its own, which `score` then makes.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        logits_of: Callable[[Tensor], Tensor] | None = None,
        join: Callable[[Tensor], Tensor] | None = None,
        score: Callable[[], Mapping[str, Tensor]] | None = None,
    ) -> None:
        super().__init__(fields)
        self._logits_of, self._join, self._score = logits_of, join, score

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key in _SCORES and self._score is not None)

    @property
    def has_used_head(self) -> bool:
        return not self.keys().isdisjoint(("loss", "logits"))

    def __missing__(self, key: str) -> Tensor:
        if key == "logits" and self._logits_of:
            self[key] = self._logits_of(self["hidden"])
        elif key == "hidden" and self._join:
            self[key] = self._join(self["hidden_part"])
        elif key in _SCORES and self._score:
            with torch.enable_grad():  # as in the forward pass, whatever reads them first
                self.update({**self._score(), **self})
        else:
            raise KeyError(key)
        return self[key]

    def get(self, key: str, default: Any = None) -> Any:
        can_make = (key == "logits" and self._logits_of) or (key == "hidden" and "hidden_part" in self)
        return self[key] if key in self or can_make else default

    def __getattr__(self, name: str) -> Any:
        if name != "logits" and name not in self and self.get(name) is None:
            raise AttributeError(name)
        return self[name]


# FSDP finds the tensors that start its backward pass through pytree, which skips unknown dict subclasses.
_pytree.register_pytree_node(
    HeadOutput,
    lambda output: (list(output.values()), (list(output), output._logits_of, output._join, output._score)),
    lambda values, context: HeadOutput(dict(zip(context[0], values, strict=True)), *context[1:]),
)


def loss_terms(loss: object) -> dict[str, Tensor]:
    """Any loss that Composer accepts, as scalars by name, with their `total`."""
    if isinstance(loss, Tensor):
        return {"total": loss.mean()}
    if isinstance(loss, Mapping):
        terms = {name: term.mean() for name, term in loss.items()}
    else:
        terms = {f"loss{index}": term.mean() for index, term in enumerate(ensure_tuple(loss))}
    if "total" in terms:
        return terms
    return {"total": torch.stack(list(terms.values())).sum(), **terms}
