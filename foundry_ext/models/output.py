"""What a wrapper's forward pass returns."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree


class HeadOutput(dict[str, Any]):
    """Loss terms from one pass over a batch, read as keys or as attributes.

    `loss`, `cross_entropy` and `z_loss` are means over the `count` label tokens, of which `correct`
    were predicted; a mixture of experts may add `load_balancing`. `hidden` is the head's input.
    `logits` is computed only if something asks for it.
    """

    def __init__(
        self, fields: Mapping[str, Any], logits_of: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__(fields)
        self._logits_of = logits_of

    def __missing__(self, key: str) -> Tensor:
        if key != "logits" or self._logits_of is None:
            raise KeyError(key)
        self["logits"] = self._logits_of(self["hidden"])
        return self["logits"]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or (key == "logits" and self._logits_of) else default

    def __getattr__(self, name: str) -> Any:
        if name != "logits" and name not in self:
            raise AttributeError(name)
        return self[name]


# FSDP finds the tensors that start its backward pass through pytree, which skips unknown dict subclasses.
_pytree.register_pytree_node(
    HeadOutput,
    lambda output: (list(output.values()), (list(output), output._logits_of)),
    lambda values, context: HeadOutput(dict(zip(context[0], values, strict=True)), context[1]),
)
