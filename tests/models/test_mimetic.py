"""What `mimetic_init` promises, seen through plain transformers."""

import pytest
import torch
from transformers import AutoConfig

from foundry_ext import ComposerHFT5
from foundry_ext.errors import ConfigError
from tests.support.wrappers import assert_same_weights, build, plain_model

SENTINEL, PLACE, LENGTH = 300, 40, 100


@pytest.fixture(params=["t5", "mt5", "umt5"])
def published_config(request, tmp_path):
    """Its heads together are wider than the model, so that a wrong transpose can't fit."""
    sizes = {"d_model": 128, "d_kv": 32, "num_heads": 6, "d_ff": 128, "num_layers": 2, "vocab_size": 384}
    AutoConfig.for_model(
        request.param, **sizes, feed_forward_proj="gated-gelu", tie_word_embeddings=False
    ).save_pretrained(tmp_path)
    return {"pretrained_model_name_or_path": str(tmp_path), "pretrained": False}


def read_a_sentinel(wrapper):
    inputs = torch.randint(3, 259, (8, LENGTH), generator=torch.Generator().manual_seed(0))
    inputs[:, PLACE] = SENTINEL
    targets = torch.tensor([[0, SENTINEL]] * len(inputs))
    model = plain_model(wrapper).eval()
    return model, inputs, model(inputs, decoder_input_ids=targets, output_attentions=True)


@pytest.mark.parametrize("mimetic", [True, False])
def test_the_decoder_finds_its_sentinel_in_the_input(published_config, mimetic):
    _, _, outputs = read_a_sentinel(build("t5", **published_config, mimetic_init=mimetic))
    share = outputs.cross_attentions[0][:, :, 1, PLACE].mean()
    assert share > 0.5 if mimetic else share < 5 / LENGTH


def test_the_encoder_attends_to_neighbours_and_some_head_sees_far(published_config):
    _, _, outputs = read_a_sentinel(build("t5", **published_config, mimetic_init=True))
    for layer in outputs.encoder_attentions:
        near = layer[:, :, PLACE, PLACE - 3 : PLACE + 4].sum(-1).mean(0)
        assert near[0] > 0.9 and near[-1] < 0.3


def test_attention_passes_on_what_it_reads(published_config):
    model = build("t5", **published_config, mimetic_init=True).model
    read = torch.randn(64, model.config.d_model, generator=torch.Generator().manual_seed(0))
    for layer in (
        model.encoder.block[1].layer[0].SelfAttention,
        model.decoder.block[1].layer[1].EncDecAttention,
    ):
        assert torch.cosine_similarity(layer.o(layer.v(read)), read).mean() > 0.7
        assert layer.o.weight.std().item() == pytest.approx(layer.inner_dim**-0.5, rel=0.05)


@pytest.mark.parametrize("mimetic", [True, False])
def test_a_deep_encoder_keeps_a_token_as_well_as_a_shallow_one(published_config, mimetic):
    def likeness(depth):
        overrides = {"num_layers": depth, "num_decoder_layers": 1}
        wrapper = build("t5", **published_config, overrides=overrides, mimetic_init=mimetic)
        model, inputs, outputs = read_a_sentinel(wrapper)
        return torch.cosine_similarity(outputs.encoder_last_hidden_state, model.shared(inputs), dim=-1).mean()

    kept = likeness(24) / likeness(2)
    assert kept > 0.95 if mimetic else kept < 0.7


def test_every_other_weight_is_as_without_it():
    usual, mimetic = (build("t5", mimetic_init=choice).model.state_dict() for choice in (False, True))
    changed = {name for name in usual if not torch.equal(usual[name], mimetic[name])}
    endings = ("relative_attention_bias.weight", "EncDecAttention.q.weight", ".o.weight", ".wo.weight")
    assert changed == {name for name in usual if name.endswith(endings)}


@pytest.mark.parametrize("init_device", ["meta", "mixed"])
def test_a_block_that_is_made_later_gets_the_same_weights(init_device):
    later = build("t5", mimetic_init=True, init_device=init_device)
    torch.manual_seed(99)
    assert_same_weights(later.to("cpu").state_dict(), build("t5", mimetic_init=True).state_dict())


def test_it_follows_a_subclasss_keys():
    class Doubled(ComposerHFT5):
        def initial_weight(self, name, shape, generator):
            return super().initial_weight(name, shape, generator) * (2 if ".k." in name else 1)

    name = "decoder.block.0.layer.1.EncDecAttention.q.weight"
    doubled, usual = (build("t5", mimetic_init=True, cls=cls).model for cls in (Doubled, None))
    assert torch.equal(doubled.get_parameter(name), 2 * usual.get_parameter(name))


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(ConfigError, match="is for T5 and its kin, not ComposerHFLlama"):
        build("llama", mimetic_init=True)
    with pytest.raises(ConfigError, match="is for training from scratch"):
        ComposerHFT5(pretrained_model_name_or_path="any", mimetic_init=True)
    with pytest.raises(ConfigError, match="already built"):
        ComposerHFT5(build("t5").model, mimetic_init=True)
