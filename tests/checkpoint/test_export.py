import ctypes
import json
import subprocess
import sys

import psutil
import pytest
import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from foundry_ext import train
from foundry_ext.checkpoint.export import hf_folder as exporting
from foundry_ext.checkpoint.export.hf_folder import export, write_hf_folder
from foundry_ext.checkpoint.export.weights import live_weights
from foundry_ext.cli import main
from foundry_ext.commands.saved_model import open_model
from foundry_ext.errors import CheckpointError, ConfigError
from foundry_ext.parallel.ranks import Ranks
from tests.support.checkpoints import contents, save_step, saved_tensors
from tests.support.processes import run_ranks
from tests.support.runs import tiny_config

pytestmark = pytest.mark.slow

TOKENS = torch.arange(5, 21).view(2, 8)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
PLAIN_TRANSFORMERS = """
import sys, torch, transformers
sys.modules["foundry_ext"] = None
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(sys.argv[1])
tokens = torch.arange(5, 21).view(2, 8)
torch.save(model(input_ids=tokens, labels=tokens).logits, sys.argv[2])
"""


def logits(model):
    with torch.no_grad():
        return model.eval()(**BATCH).logits


def load_whole(folder):
    is_t5 = json.loads((folder / "config.json").read_text())["model_type"] == "t5"
    auto = AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not any(report.values()), report
    return model


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t5")
    return folder / "run", train(tiny_config("t5", folder, max_duration="2ba"))


def test_plain_transformers_gives_the_trained_logits(t5, tmp_path):
    run, trainer = t5
    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    subprocess.run(
        [sys.executable, "-c", PLAIN_TRANSFORMERS, tmp_path / "out", tmp_path / "logits"], check=True
    )
    torch.testing.assert_close(torch.load(tmp_path / "logits"), logits(trainer.state.model.model))
    model, tokenizer = load_whole(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    assert model.config.use_cache and model.generation_config.use_cache
    assert (tmp_path / "out/generation_config.json").exists()
    assert tokenizer("<extra_id_0><extra_id_99>").input_ids == [len(tokenizer) - 1, len(tokenizer) - 100]


def test_a_tied_model_in_several_shards(tmp_path, monkeypatch):
    trainer = train(tiny_config("gemma", tmp_path, max_duration="2ba"))
    monkeypatch.setattr(exporting, "SHARD_BYTES", 100_000)
    out = export(tmp_path / "run/checkpoints/latest", tmp_path / "out")
    assert len(list(out.glob("*.safetensors"))) > 3
    torch.testing.assert_close(logits(load_whole(out)), logits(trainer.state.model.model))


def test_dtype(t5, tmp_path):
    out = export(t5[0], tmp_path / "out", dtype="bfloat16")
    expected = {name: value.bfloat16() for name, value in load_file(t5[0] / "hf/model.safetensors").items()}
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "bfloat16"


def test_mistakes_are_explained_and_overwrite_nothing(t5, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="already exists"):
        export(t5[0], tmp_path)
    with pytest.raises(ConfigError, match="Did you mean 'bfloat16'"):
        export(t5[0], tmp_path / "out", dtype="bfloat")
    with pytest.raises(ConfigError, match="no LoRA adapter"):
        export(t5[0], tmp_path / "out", merge_lora=True)
    with pytest.raises(CheckpointError, match="no checkpoint at"):
        export(tmp_path / "nowhere", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_checkpoint_without_all_weights_is_not_exported(tmp_path):
    train(tiny_config("llama", tmp_path, save_ignore_keys=["*model.norm*"], only_composer_checkpoint=True))
    with pytest.raises(CheckpointError, match=r"lacks model\.norm\.weight, which save_ignore_keys"):
        export(tmp_path / "run", tmp_path / "out")


def test_the_final_folder_replaces_only_an_export(t5, tmp_path):
    _, trainer = t5
    for _ in range(2):
        write_hf_folder(trainer.state.model, trainer.runtime, tmp_path / "hf")
    assert [path.name for path in tmp_path.iterdir()] == ["hf"]
    (tmp_path / "hf/README.md").write_text("mine")
    write_hf_folder(trainer.state.model, trainer.runtime, tmp_path / "hf")
    assert [path.read_text() for path in tmp_path.glob("hf.earlier-*/README.md")] == ["mine"]


def peak_growth(action):
    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    before = psutil.Process().memory_info().rss
    action()
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 - before


def growth_in_an_export(checkpoint, out, shard_bytes, warm_up):
    export(warm_up, out.with_name("warm"))  # or the libraries' code would count as it is paged in
    exporting.SHARD_BYTES = shard_bytes
    # M_MMAP_THRESHOLD: map each tensor, as glibc does a real model's. Its heap keeps holes of varying size.
    ctypes.CDLL(None).mallopt(-3, 2**20)
    return peak_growth(lambda: export(checkpoint, out))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_stays_near_one_shard(tmp_path):
    model = {f"w{index}": torch.ones(2**20) for index in range(64)}  # 8 shards of 32 MiB
    checkpoint = save_step(tmp_path, 1, model=model, assets={"config.json": b"{}"})
    tiny = save_step(tmp_path / "tiny", 1, model={"w": torch.ones(8)}, assets={"config.json": b"{}"})
    [growth] = run_ranks(growth_in_an_export, 1, checkpoint, tmp_path / "out", 2**25, tiny)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 8
    assert growth < 2 * 2**25


def growth_in_fetching_the_last_ranks_weight(size):
    torch.distributed.init_process_group("gloo")
    ranks, stage = Ranks(), torch.nn.Module()
    if ranks.rank == ranks.size - 1:
        stage.head = torch.nn.Parameter(torch.full((size // 4,), 7.0))
    with live_weights(stage, ranks) as weights:
        if weights is not None:
            assert (weights["head"].load() == 7).all()
            return peak_growth(weights["head"].load)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_fetching_a_live_weight_takes_its_size_whatever_the_number_of_ranks():
    assert run_ranks(growth_in_fetching_the_last_ranks_weight, 3, 2**26)[0] < 1.5 * 2**26


@pytest.mark.parametrize(
    ("family", "adapter"),
    [
        ("t5", {"target_modules": ["q", "wo"], "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": ["q_proj", "down_proj"], "use_dora": True}),
        ("llama", {"target_modules": ["v_proj", "lm_head"]}),  # a tied head, which merging must untie
    ],
)
def test_lora_as_an_adapter_and_merged(tmp_path, family, adapter):
    train(tiny_config(family, tmp_path, run_dir=str(tmp_path / "base"), max_duration="1ba"))
    model = {"name": f"hf_{family}", "pretrained_model_name_or_path": str(tmp_path / "base/hf")}
    config = tiny_config(
        family, tmp_path, model=model, model__peft_config={"r": 2, **adapter}, optimizer__lr=0.05
    )
    trained = logits(train(config).state.model.model)
    assert not torch.allclose(trained, logits(load_whole(tmp_path / "base/hf")), atol=0.01)

    out = export(tmp_path / "run", tmp_path / "adapter")
    torch.testing.assert_close(
        logits(PeftModel.from_pretrained(load_whole(tmp_path / "base/hf"), out)), trained
    )
    assert PeftConfig.from_pretrained(out).base_model_name_or_path == str(tmp_path / "base/hf")
    assert contents(out) == contents(tmp_path / "run/hf")
    merged = load_whole(export(tmp_path / "run", tmp_path / "merged", merge_lora=True))
    torch.testing.assert_close(logits(merged), trained, rtol=1e-4, atol=1e-4)


def test_a_moved_adapter_is_opened_on_its_own_base(tmp_path):
    lora = {"max_duration": "1ba", "model__peft_config": {"r": 2, "target_modules": ["q_proj"]}}
    trained = logits(train(tiny_config("llama", tmp_path, **lora)).state.model.model)
    (tmp_path / "run").rename(tmp_path / "old")
    train(tiny_config("llama", tmp_path, seed=1, **lora))  # another base, where the adapter's was
    with open_model(str(tmp_path / "old/hf"), trust_remote_code=False) as saved:
        model = saved.build(saved.resolve("cpu", "fp32", to_generate=True)).to("cpu")
    torch.testing.assert_close(logits(model.model), trained)


def test_a_checkpoint_of_only_the_adapter_resumes_and_exports(tmp_path):
    lora = {
        "model__peft_config": {"r": 2, "target_modules": ["q_proj"]},
        "model__should_save_peft_only": True,
    }
    exporter = {"hf_checkpointer": {"save_folder": str(tmp_path / "run"), "save_interval": "1dur"}}
    train(tiny_config("llama", tmp_path, run_dir=str(tmp_path / "unbroken"), **lora))
    train(tiny_config("llama", tmp_path, max_duration="2ba", **lora))
    train(tiny_config("llama", tmp_path, callbacks=exporter, **lora))
    saved = saved_tensors(tmp_path / "run")
    assert all("lora_" in name for name in saved)
    torch.testing.assert_close(saved, saved_tensors(tmp_path / "unbroken"), rtol=0, atol=0)
    torch.testing.assert_close(
        load_file(export(tmp_path / "run", tmp_path / "adapter") / "adapter_model.safetensors"),
        load_file(tmp_path / "run/huggingface/ba4/adapter_model.safetensors"),
    )
    with pytest.raises(CheckpointError, match="should_save_peft_only"):
        export(tmp_path / "run", tmp_path / "merged", merge_lora=True)
