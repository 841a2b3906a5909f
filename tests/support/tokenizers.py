"""A byte-level tokenizer that needs no download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast


def tiny_tokenizer(sentinels=True):
    """Like T5's, it has <pad> = 0, </s> = 1, and sentinels that count down from its last id."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *alphabet])}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )
    if sentinels:
        names = [f"<extra_id_{number}>" for number in reversed(range(100))]
        tokenizer.add_special_tokens({"additional_special_tokens": names})
    return tokenizer
