"""Cross-entropy, perplexity and bits per byte over a loader's batches."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from composer.models import ComposerModel
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from foundry_ext.errors import DataError
from foundry_ext.evaluation.text import special_ids
from foundry_ext.models.description import describe
from foundry_ext.models.head import loss_from_logits
from foundry_ext.models.output import TERM, HeadOutput
from foundry_ext.ops.loss.terms import IGNORE_INDEX, target_tokens
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime

_BYTE_PIECE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class HeldOutTerms:
    """The means of a subclass's loss terms. Until `finish`, the model's evaluations give them."""

    def __init__(self, model: ComposerModel, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        self._batches: list[tuple[float, dict[str, float]]] = []  # each one's size and terms
        model.evaluates_loss = describe(model).has_own_loss

    def add(self, outputs: object) -> None:
        if isinstance(outputs, HeadOutput) and float(outputs.get("size", 0)):
            terms = {key.removeprefix(TERM): float(outputs[key]) for key in outputs if key.startswith(TERM)}
            self._batches.append((float(outputs["size"]), {"loss": terms.pop("total"), **terms}))

    def finish(self, ranks: Ranks) -> dict[str, float]:
        """Over all ranks' batches, with the `total` as `loss`. Every rank must call this."""
        self._model.evaluates_loss = False
        sums, sizes = Counter[str](), Counter[str]()
        for part in dict(ranks.gather((self._runtime.data_rank, self._batches))).values():
            for size, terms in part:
                sums.update({name: size * value for name, value in terms.items()})
                sizes.update(dict.fromkeys(terms, size))
        return {name: sums[name] / sizes[name] for name in sums}


@dataclass
class Likelihood:
    """Sums over the batches that this rank has scored."""

    model: nn.Module
    runtime: Runtime
    is_causal: bool
    _nats: list[float] = field(default_factory=list)
    _correct: float = 0.0
    _scored: Counter[int] = field(default_factory=Counter)

    @torch.no_grad()
    def add(self, batch: Mapping[str, Tensor]) -> object:
        """Returns the model's outputs."""
        targets = target_tokens(batch, self.is_causal)
        scored = targets[targets != IGNORE_INDEX].tolist()
        outputs = self.runtime.evaluate(self.model, self.runtime.composer_device.batch_to_device(dict(batch)))
        if isinstance(outputs, HeadOutput):
            # On a TPU pod the figures cover all hosts' rows, so each host takes its share of them.
            nats = float(outputs["cross_entropy"]) * len(scored)
            correct = float(outputs["correct"]) * len(scored) / max(float(outputs["count"]), 1)
        else:  # Foundry's models give logits
            assert isinstance(outputs, Tensor)
            sums = loss_from_logits(outputs, targets.to(outputs.device), z_loss=0.0)
            nats, correct = float(sums.cross_entropy), float(sums.correct)
        self._nats.append(nats)
        self._correct += correct
        self._scored.update(scored)
        return outputs

    def results(self, tokenizer: PreTrainedTokenizerBase, ranks: Ranks) -> dict[str, float]:
        """The figures for all ranks' batches. Every rank must call this."""
        own = (self._nats, self._correct, self._scored)
        # Ranks with the same `data_rank` have scored the same rows, which count once.
        parts = dict(ranks.gather((self.runtime.data_rank, own))).values()
        nats = math.fsum(value for part in parts for value in part[0])  # the same in any order
        scored: Counter[int] = sum((part[2] for part in parts), Counter())
        tokens = scored.total()
        if not tokens:
            raise DataError("The data has no token to score. Check that its texts or responses aren't empty.")
        size = sum(length * scored[token] for token, length in byte_lengths(tokenizer, scored).items())
        cross_entropy = nats / tokens
        return {
            "cross_entropy": cross_entropy,
            "perplexity": torch.tensor(cross_entropy, dtype=torch.float64).exp().item(),  # may be infinite
            "bits_per_byte": nats / math.log(2) / size if size else math.nan,
            "accuracy": round(sum(part[1] for part in parts)) / tokens,
            "tokens": tokens,
            "bytes": size,
        }


def byte_lengths(tokenizer: PreTrainedTokenizerBase, tokens: Iterable[int]) -> dict[int, int]:
    """How many bytes of UTF-8 each token stands for. A special token stands for none."""
    special = special_ids(tokenizer)
    # Each is decoded after another token, since some tokenizers drop the space that starts a text.
    before = tokenizer.tokenize("a")
    skipped = len(tokenizer.convert_tokens_to_string(before))

    def length(piece: str) -> int:
        text = tokenizer.convert_tokens_to_string([*before, piece])[skipped:]
        if text and text.count("\ufffd") == piece.count("\ufffd"):
            return len(text.encode())
        # Part of a character: SentencePiece spells a byte as <0xE2>, and the others as one character.
        return 1 if _BYTE_PIECE.fullmatch(piece) else len(piece)

    return {
        token: 0 if token in special else length(tokenizer.convert_ids_to_tokens(token)) for token in tokens
    }
