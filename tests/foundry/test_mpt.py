"""Foundry's MPT under transformers 5."""

import pytest
import torch
from llmfoundry.models.mpt import MPTConfig, MPTForCausalLM
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import foundry_ext.foundry.registry  # noqa: F401

ROTARY = {
    "rope": True,
    "rope_impl": "hf",
    "rope_theta": 50,
    "rope_hf_config": {"type": "linear", "factor": 2.0},
}
TOKENS = torch.tensor([[5, 9, 2, 7]])


def tiny_mpt(tied=True, **attention):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "n_heads": 2, "n_layers": 2, "vocab_size": 32, "max_seq_len": 16}
    attention = {"attn_impl": "torch", **attention}
    return MPTForCausalLM(MPTConfig(**sizes, tie_word_embeddings=tied, attn_config=attention)).eval()


@pytest.mark.parametrize(("tied", "attention"), [(True, {}), (False, ROTARY), (True, {"alibi": True})])
def test_it_is_read_back_whole_and_generates_its_likeliest_tokens(tied, attention, tmp_path):
    model = tiny_mpt(tied, **attention)
    model.save_pretrained(tmp_path)
    loaded = MPTForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    made = loaded.generate(TOKENS, attention_mask=torch.ones_like(TOKENS), max_new_tokens=5, use_cache=True)
    assert made[0, 4:].tolist() == model(made).logits[0, 3:-1].argmax(-1).tolist()


def test_its_rotary_embedding_has_the_base_and_the_scaling_that_were_asked_for():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50}
    llama = LlamaRotaryEmbedding(LlamaConfig(hidden_size=16, num_attention_heads=2, rope_parameters=rope))
    assert torch.equal(tiny_mpt(**ROTARY).transformer.rotary_embedding.inv_freq, llama.inv_freq)
