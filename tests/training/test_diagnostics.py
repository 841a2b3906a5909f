"""`diagnostics_interval`, against plain transformers in float64 and between layouts."""

from unittest import mock

import pytest
import torch
from composer.core import DataSpec
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from foundry_ext.training.report import draw
from foundry_ext.training.run_log import RunLog
from tests.support.checkpoints import curve
from tests.support.configs import VALID, mistakes
from tests.support.observing import train_with
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, tiny_config

LENGTH = 11  # which no ranks divide


def global_batch():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 200, (8, LENGTH), generator=generator)
    real = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (8, 1), generator=generator)
    return {"input_ids": tokens, "attention_mask": real.long(), "labels": tokens.masked_fill(~real, -100)}


def own_rows(section, tokenizer, context):
    batch = {key: value.chunk(context.data_size)[context.data_rank] for key, value in global_batch().items()}
    return DataSpec([batch] * 3)


def measured(folder, name, family="llama", **changes):
    """The figures of step 2. Every other query is sampled."""
    settings = {
        "run_dir": str(folder / name),
        "max_seq_len": 64,
        "max_duration": "2ba",
        "diagnostics_interval": "2ba",
        "device_train_microbatch_size": 2,
        "optimizer": {"name": "muon", "lr": 0.02},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.1}},
    }
    if family == "t5":
        settings["model__config_overrides"] = {"dropout_rate": 0.0}
    with mock.patch("foundry_ext.training.report.draw"):
        trainer = train_with(tiny_config(family, folder, **settings | changes), build_dataloader_fn=own_rows)
    return {key: value for key, value in trainer.state.step_record.items() if "/" in key or "exp" in key}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("diagnostics")
    return folder, measured(folder, "llama")


def rms(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).square().mean().sqrt().item()


def test_the_figures_are_those_of_plain_transformers(alone):
    folder, figures = alone
    measured(folder, "before", max_duration="1ba")
    batch, expected = global_batch(), {}
    real = batch["attention_mask"].bool()

    def attention(module, query, key, value, mask, scaling, **options):
        logits = query @ key.repeat_interleave(module.num_key_value_groups, 1).mT * scaling + mask
        sampled = real & (torch.arange(LENGTH) % 2 == 0)
        expected[f"max_attention_logit/block.{module.layer_idx}"] = (
            logits.transpose(1, 2)[sampled].max().item()
        )
        return eager_attention_forward(module, query, key, value, mask, scaling, **options)

    AttentionInterface.register("watched", attention)
    AttentionMaskInterface.register("watched", eager_mask)
    model = AutoModelForCausalLM.from_pretrained(folder / "before/hf", attn_implementation="watched").double()
    after = AutoModelForCausalLM.from_pretrained(folder / "llama/hf").model.layers
    outputs = []
    for block in model.model.layers:
        block.register_forward_hook(lambda block, inputs, output: outputs.append(output[real]))
    logits = model(batch["input_ids"]).logits[:, :-1][real[:, 1:]]
    loss = torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:][real[:, 1:]])
    (loss + 1e-3 * logits.logsumexp(-1).square().mean()).backward()

    expected["log_sum_exp"] = logits.logsumexp(-1).mean().item()
    for index, block in enumerate(model.model.layers):
        pairs = zip(after[index].parameters(), block.parameters(), strict=True)
        expected[f"activation_rms/block.{index}"] = rms([outputs[index]])
        expected[f"weight_rms/block.{index}"] = rms(block.parameters())
        expected[f"gradient_rms/block.{index}"] = rms(weight.grad for weight in block.parameters())
        expected[f"update_rms/block.{index}"] = rms(new - old for new, old in pairs)
    assert figures == pytest.approx(expected, rel=1e-4)
    assert "log_sum_exp" not in read_metrics(folder / "llama")[0]


def test_measuring_changes_no_step_even_with_dropout_and_recomputation(tmp_path):
    settings = {"model__config_overrides": {"dropout_rate": 0.3}, "activation_checkpointing": "selective"}
    figures = measured(tmp_path, "on", "t5", diagnostics_interval="1ba", **settings)
    measured(tmp_path, "off", "t5", diagnostics_interval=None, **settings)
    assert {"max_attention_logit/encoder.0", "update_rms/decoder.1"} <= figures.keys()
    without = [{key: line[key] for key in line if key not in figures} for line in curve(tmp_path / "on")]
    assert without == curve(tmp_path / "off")


def on_layouts(folder, cases):
    return [measured(folder, f"{family}-{axis}", family, parallelism={axis: 2}) for family, axis in cases]


@pytest.mark.slow
def test_every_layout_measures_the_same(alone):
    folder, llama = alone
    expected = {"llama": llama, "t5": measured(folder, "t5", "t5")}
    cases = [("llama", "shard"), ("llama", "context"), ("llama", "tensor"), ("t5", "pipeline")]
    for results in run_ranks(on_layouts, 2, folder, cases):
        for (family, axis), figures in zip(cases, results, strict=True):
            assert figures == pytest.approx(expected[family], rel=1e-4), axis


def on_xla(folder):
    return measured(folder, "xla", device="xla")


@pytest.mark.slow
def test_so_does_xla(alone):
    pytest.importorskip("torch_xla")
    folder, expected = alone
    assert run_ranks(on_xla, 1, folder, env={"CPU_NUM_DEVICES": "2"}) == [pytest.approx(expected, rel=1e-4)]


def test_the_report_has_a_line_for_each_block(alone, tmp_path):
    folder, figures = alone
    picture = draw([RunLog.read(folder / "llama")], tmp_path / "report.png")
    (panel,) = [axes for axes in picture.axes if axes.get_title("left") == "RMS of updates"]
    drawn = {f"update_rms/{line.get_label()}": line.get_ydata()[0] for line in panel.lines}
    assert drawn == {key: value for key, value in figures.items() if key.startswith("update_rms")}


def test_the_interval_is_in_steps(tmp_path):
    [mistake] = mistakes(tmp_path, VALID, "diagnostics_interval=1ep")
    assert "such as 100ba" in mistake
