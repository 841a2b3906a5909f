"""Which code may be traced once and replayed: ours, the libraries', and what declares `replay_safe = True`.

A replayed step runs no Python, so whatever that code would have changed in the meantime would stay frozen.
"""

import functools

from torch import nn

_KNOWN_PACKAGES = (
    *("torch.", "torch_xla.", "transformers.", "peft."),
    *(f"foundry_ext.{name}." for name in ("attention", "foundry", "models", "ops", "optim", "parallel")),
)


def declared_safe(part: object) -> bool | None:
    """What an object's own class, or a function, says of itself. A subclass must say it again."""
    if "replay_safe" in vars(type(part)) or "replay_safe" in getattr(part, "__dict__", ()):
        return bool(part.replay_safe)  # type: ignore[attr-defined]
    return None


def is_safe(code: object) -> bool:
    """Whether a function, or an object's methods, would trace the same operations at every step."""
    while isinstance(code, functools.partial):
        code = code.func
    declared = declared_safe(code)
    if declared is not None:
        return declared
    return (getattr(code, "__module__", None) or "").startswith(_KNOWN_PACKAGES)


def why_model_is_traced(model: nn.Module) -> str | None:
    """None if it may be replayed. One that declares itself safe answers for its modules, but not hooks."""
    code: list[object] = [model]
    for module in model.modules():
        if not declared_safe(model):
            code += [module, module.forward]
        code += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        code += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    for parameter in model.parameters():
        code += (parameter._backward_hooks or {}).values()
        code += (parameter._post_accumulate_grad_hooks or {}).values()
    return next((may_change(each) for each in code if not is_safe(each)), None)


def may_change(part: object) -> str:
    name = getattr(part, "__qualname__", type(part).__name__)
    return f"{name} may act differently from step to step. If it doesn't, give it `replay_safe = True`"
