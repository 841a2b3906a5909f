"""The head and its loss written the obvious way, to compare the fused one with."""

import torch
import torch.nn.functional as F


def plain_loss(hidden, weight, targets, *, z_loss, softcap=None, bias=None):
    """(total, cross-entropy, z-loss, correct, count), summed over the counted tokens."""
    raw = F.linear(hidden, weight, bias)
    logits = raw.to(torch.promote_types(raw.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    counted = targets != -100
    cross_entropy = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    z_term = z_loss * logits.logsumexp(-1)[counted].square().sum()
    return cross_entropy + z_term, cross_entropy, z_term, (raw.argmax(-1) == targets).sum(), counted.sum()


def head_problem(seed=0, *, batch=3, time=23, width=16, vocabulary=700, dtype=torch.float64):
    """(hidden, weight, bias, targets), with some labels ignored, some repeated and some predicted."""
    generator = torch.Generator().manual_seed(seed)
    hidden, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).requires_grad_()
        for shape in [(batch, time, width), (vocabulary, width), (vocabulary,)]
    )
    targets = torch.randint(vocabulary, (batch, time), generator=generator)
    kind = torch.randint(6, (batch, time), generator=generator)
    targets = torch.where(kind == 0, (hidden @ weight.T).argmax(-1), targets)
    return hidden, weight, bias, targets.masked_fill(kind == 1, -100).masked_fill(kind == 2, vocabulary - 1)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()
