"""The quirks of published checkpoints and tokenizers, and a hub that fails."""

import errno
import hashlib
import http.server
import json
import warnings

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import ByT5Tokenizer, GenerationConfig, PreTrainedTokenizerFast

from foundry_ext import ComposerHFT5, adapt_tokenizer_for_denoising, train
from foundry_ext.errors import ConfigError
from foundry_ext.models.sentinels import sentinel_ids
from tests.support.hub import serving
from tests.support.runs import step_metrics, tiny_config
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import assert_same_weights, build, make_batch, plain_model, plain_terms


def saved(folder, architecture, seed=0, generation=None, **settings):
    plain = plain_model(build(architecture, seed, overrides=settings), torch.float32)
    plain.generation_config.update(**generation or {})
    plain.save_pretrained(folder)
    return {"pretrained_model_name_or_path": str(folder)}


def test_gemma_3s_image_token_needs_no_row():
    tokenizer, size = tiny_tokenizer(), {"vocab_size": 359}
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    assert build("gemma3", tokenizer=tokenizer, overrides=size).model.lm_head.weight.shape[0] == 359
    tokenizer.add_special_tokens({"additional_special_tokens": ["<chat>"]})
    with pytest.raises(ConfigError, match="allow_embedding_resizing"):
        build("gemma3", tokenizer=tokenizer, overrides=size)


def test_gemma_1s_gelu_is_the_tanh_form(tmp_path):
    source, file = saved(tmp_path, "gemma1"), tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_act": "gelu"}))
    wrapper, points = build("gemma1", **source), torch.linspace(-3, 3, 9)
    expected = torch.nn.functional.gelu(points, approximate="tanh")
    assert torch.equal(wrapper.model.model.layers[0].mlp.act_fn(points), expected)
    assert wrapper.config.hidden_act == "gelu_pytorch_tanh"
    with pytest.raises(ConfigError, match="hidden_act: gelu has no effect"):  # no export could say so
        build("gemma1", **source, overrides={"hidden_act": "gelu"})


def test_mt5s_sentinels_are_found_and_none_is_added():
    pieces = ["<pad>", "</s>", "<unk>", "▁a", *(f"▁<extra_id_{number}>" for number in reversed(range(100)))]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")
    adapt_tokenizer_for_denoising(tokenizer)
    assert len(tokenizer) == 104 and sentinel_ids(tokenizer) == list(range(103, 3, -1))


def test_byt5_trains_with_its_published_sentinels(tmp_path):
    ByT5Tokenizer().save_pretrained(tmp_path / "tokenizer")
    trainer = train(tiny_config("t5", tmp_path, max_duration="1ba"))
    labels = next(iter(trainer.state.train_dataloader))["labels"]
    assert labels[0][labels[0] > 200].tolist() == [258, 257]
    assert step_metrics(tmp_path / "run", "loss")[0] < 8


def test_an_export_stops_on_the_tokenizers_end_token(tmp_path):
    model = {"name": "hf_llama", **saved(tmp_path / "base", "llama")}
    end = {"tokenizer__kwargs": {"eos_token": "<extra_id_0>"}}
    train(tiny_config("llama", tmp_path, model=model, max_duration="1ba", **end))
    for name in ("config.json", "generation_config.json"):
        assert json.loads((tmp_path / "run/hf" / name).read_text())["eos_token_id"] == 358


@pytest.mark.parametrize(
    ("published", "overrides", "expected"),
    [
        ([1, 300], {}, [1, 300]),  # a chat model's ends
        ([299, 300, 50], {}, [1, 299, 300]),  # 50 is ordinary text to this tokenizer
        (1, {"eos_token_id": [7, 8]}, [7, 8]),
    ],
)
def test_the_ends_of_generation(published, overrides, expected, tmp_path):
    source = saved(tmp_path, "llama", generation={"eos_token_id": published})
    assert build("llama", overrides=overrides, **source).model.generation_config.eos_token_id == expected


def test_ids_of_another_tokenizer_are_replaced(tmp_path):
    wrapper = build("llama", pretrained=False, **saved(tmp_path, "llama", pad_token_id=50, bos_token_id=51))
    for config in (wrapper.config, wrapper.model.generation_config):
        assert (config.pad_token_id, config.bos_token_id) == (0, None)
    assert wrapper.model.get_input_embeddings().padding_idx == 0


def test_a_flavor_with_far_more_rows_than_tokens_names_the_override():
    options = {"flavor": "v1_1-small", "init_device": "meta", "tokenizer": tiny_tokenizer()}
    with pytest.warns(UserWarning, match=r"32,128 tokens.*only 359.*config_overrides\.vocab_size: 384"):
        ComposerHFT5(**options)
    with warnings.catch_warnings(action="error"):
        ComposerHFT5(**options, config_overrides={"vocab_size": 384})


def test_torch_dtype_is_taken_as_foundry_takes_it(tmp_path):
    half = {"torch_dtype": "bfloat16"}
    assert build("llama", overrides=half).model.lm_head.weight.dtype == torch.bfloat16
    with pytest.warns(UserWarning, match="The weights are float32"):
        assert build("llama", overrides=half, **saved(tmp_path, "llama")).model.dtype == torch.float32


def test_use_flash_attention_2_wins_over_attn_implementation():
    with pytest.warns(UserWarning, match="overrides model.attn_implementation|fa2 is not available") as seen:
        wrapper = build("llama", use_flash_attention_2=True, attn_implementation="eager")
    assert wrapper.options.attention == "fa2" and "as in Foundry" in str(seen[0].message)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"head_dim": 7}, "heads that are 7 wide|even rotary dimension"),
        ({"hidden_size": 36}, "heads that are 9 wide|even rotary dimension"),
        ({"hidden_act": "swiglu"}, "can't build.*swiglu"),
        ({"intermediate_size": -1}, "can't build"),
        ({"torch_dtype": "int8"}, "must be float32"),
    ],
)
def test_a_size_that_cannot_work_is_explained(overrides, message):
    with pytest.raises(ConfigError, match=message):
        build("llama", overrides=overrides)


def test_an_odd_head_width_is_fine_without_rotary_embeddings():
    wrapper = build("t5", overrides={"d_kv": 7})
    batch = make_batch(wrapper)
    torch.testing.assert_close(wrapper(batch).loss, plain_terms(plain_model(wrapper), batch, 0)[0].float())


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `root/REVISION/FILE`, except the files in `failures`."""

    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        known = {hashlib.sha1(each.name.encode()).hexdigest(): each for each in self.server.root.iterdir()}
        folder = known.get(revision, self.server.root / revision)
        content = (folder / name).read_bytes() if (folder / name).is_file() else None
        self.send_response(self.server.failures.get(name, 404 if content is None else 200))
        if content is None and name not in self.server.failures:
            self.send_header("X-Error-Code", "EntryNotFound" if folder.is_dir() else "RevisionNotFound")
        self.send_header("X-Repo-Commit", hashlib.sha1(folder.name.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for seed, revision in enumerate(("main", "step-9")):
        saved(tmp_path / "hub" / revision, "llama", seed, {"max_new_tokens": 7 + seed}, rope_theta=50 + seed)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with serving(Hub, monkeypatch) as server:
        server.root, server.failures = tmp_path / "hub", {}
        yield server


def from_hub(**options):
    return build("llama", pretrained_model_name_or_path="someone/model", **options)


def test_revision_chooses_the_config_the_weights_and_the_generation_config(hub, tmp_path):
    wrapper = from_hub(revision="step-9")
    assert (wrapper.config.rope_parameters["rope_theta"], wrapper.model.generation_config.max_new_tokens) == (
        51,
        8,
    )
    assert_same_weights(wrapper.state_dict(), build("llama", seed=1).state_dict())
    with pytest.raises(ConfigError, match="no such revision"):
        from_hub(revision="step-10")
    with pytest.raises(ConfigError, match="not a flavor or a folder"):
        build("llama", pretrained_model_name_or_path=str(tmp_path), revision="main")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", "model.safetensors"])
def test_a_rate_limit_is_called_one(hub, file):
    hub.failures[file] = 429
    with pytest.raises(ConfigError, match="limiting requests"):
        from_hub()


def test_a_full_disk_is_called_one(hub, monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    from_hub(pretrained=False)
    monkeypatch.setattr("huggingface_hub.file_download.http_get", no_room)
    with pytest.raises(ConfigError, match="is full"):
        from_hub()


def test_offline_needs_only_the_cache_and_says_what_it_lacks(hub, monkeypatch):
    (hub.root / "main/generation_config.json").unlink()
    from_hub(pretrained=False)
    with monkeypatch.context() as offline:
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        with pytest.raises(ConfigError, match="aren't all in the cache, and HF_HUB_OFFLINE"):
            from_hub()
    online = from_hub()
    hub.failures = dict.fromkeys(("config.json", "generation_config.json", "model.safetensors"), 503)
    assert_same_weights(from_hub().state_dict(), online.state_dict())
    assert online.model.generation_config.max_new_tokens == GenerationConfig().max_new_tokens


def test_only_a_model_without_weights_is_said_to_have_none(hub):
    (hub.root / "main/model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"has no model\.safetensors"):
        from_hub()
