"""A subclass's own objective: the manual's reward model and DPO, and the mistakes that are refused."""

import json
import random

import composer
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from foundry_ext import ComposerHFLlama, LoaderContext, TrainSpec, get_train_spec, train
from foundry_ext.checkpoint.export.hf_folder import export
from foundry_ext.cli import main
from foundry_ext.errors import ConfigError
from foundry_ext.models import head
from foundry_ext.training.specs import train_specs
from tests.support.chats import write_records
from tests.support.docs import examples
from tests.support.observing import FirstGradients
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, saved_tokenizer, step_metrics, tiny_config
from tests.support.tokenizers import tiny_tokenizer
from tests.support.wrappers import assert_tensors_close, build, gradients, plain_model

pytestmark = pytest.mark.usefixtures("restored_specs")
SOURCES = dict(zip(("reward", "dpo"), examples("docs/models.md", "python")[2:], strict=True))
_rng = random.Random(0)
RECORDS = [
    {
        "prompt": f"{number}:",
        "chosen": "".join(_rng.choices("abc", k=_rng.randint(1, 12))),
        "rejected": "".join(_rng.choices("cde", k=_rng.randint(1, 12))),
        "score": number / 4,
    }
    for number in range(9)
]
HELD_OUT = RECORDS[:5]  # which no batch size divides, and which leave one rank's last batch empty


def example_class(name):
    names = {"__name__": __name__}
    exec(SOURCES[name].rpartition("register_train_spec(")[0], names)
    return names["Reward" if name == "reward" else "DPO"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    for name, is_tied in (("tied", True), ("untied", False)):
        wrapper = build("llama", overrides={"num_hidden_layers": 2, "tie_word_embeddings": is_tied})
        plain_model(wrapper, torch.float32).save_pretrained(folder / name)
    write_records(folder / "train.jsonl", RECORDS)
    write_records(folder / "held-out.jsonl", HELD_OUT)
    saved_tokenizer(folder)
    return folder


def config(root, run, start="tied", **changes):
    def loader(file):
        dataset = {"path": str(root / file), "max_seq_len": 16, "shuffle": False, "keep_fields": ["score"]}
        return {"name": "finetuning", "dataset": dataset, "drop_last": False}

    settings = {
        "run_dir": str(root / run),
        "model": {"name": "hf_llama", "pretrained_model_name_or_path": str(root / start)},
        "train_loader": loader("train.jsonl"),
        "eval_loader": loader("held-out.jsonl"),
        "max_duration": "2ba",  # the second has one row
        "device_eval_batch_size": 2,
        "optimizer__lr": 0.003,
    }
    return tiny_config("llama", root, **settings | changes)


def train_as(settings, **fields):
    train_specs()["own"] = TrainSpec(name="own", **fields)
    try:
        return train(settings | {"model": settings["model"] | {"name": "own"}})
    finally:
        del train_specs()["own"]


def example_config(root, name, run, **changes):
    own = {"model__reference": str(root / "tied")} if name == "dpo" else {}
    return config(root, run, **own | changes)


def plain_sides(model, record):
    """The last hidden state and the response's log-probability, for chosen and rejected, with no padding."""
    tokenizer = tiny_tokenizer()
    prompt = tokenizer(record["prompt"])["input_ids"]
    for side in ("chosen", "rejected"):
        ids = torch.tensor(prompt + tokenizer(record[side])["input_ids"] + [tokenizer.eos_token_id])
        outputs = model(ids[None], output_hidden_states=True)
        by_token = outputs.logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        yield outputs.hidden_states[-1][0, -1], by_token[len(prompt) - 1 :].sum()


def dpo_margins(policy, reference, records):
    margins = []
    for record in records:
        (_, chosen), (_, rejected) = plain_sides(policy, record)
        (_, old_chosen), (_, old_rejected) = plain_sides(reference, record)
        margins.append(0.1 * (chosen - old_chosen - rejected + old_rejected))
    return torch.stack(margins)


def in_float64(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)


@pytest.fixture(scope="module")
def dpo(root):
    probe = FirstGradients()
    settings = example_config(root, "dpo", "dpo", device_train_microbatch_size=3, keep_best="eval_margin")
    settings["keep_best_direction"] = "higher"
    train_as(settings, cls=example_class("dpo"), build_metrics_processor_fn=lambda _: probe)
    return probe


def test_dpos_gradient_and_held_out_terms_are_those_of_float64(root, dpo):
    policy, reference = in_float64(root / "tied"), in_float64(root / "tied").requires_grad_(False)
    (-functional.logsigmoid(dpo_margins(policy, reference, RECORDS[:8])).mean()).backward()
    assert_tensors_close(dpo.gradients, gradients(policy))

    with torch.no_grad():
        margins = dpo_margins(in_float64(root / "dpo/hf"), reference, HELD_OUT)
    line = read_metrics(root / "dpo")[-1]
    assert (
        line["eval_margin"] == pytest.approx(float(margins.mean()), abs=1e-5) and line["eval_margin"] > 0.05
    )
    assert line["eval_loss"] == pytest.approx(float(-functional.logsigmoid(margins).mean()), abs=1e-5)
    assert not (root / "dpo/hf/subclass").exists()


def test_a_reward_model_skips_the_head_and_its_own_is_exported_and_read_back(root, monkeypatch, tmp_path):
    (tmp_path / "reward.py").write_text(SOURCES["reward"])
    fused_loss = head.fused_loss

    def only_in_evaluation(*arguments):
        assert not torch.is_grad_enabled()
        return fused_loss(*arguments)

    monkeypatch.setattr(head, "fused_loss", only_in_evaluation)
    settings = config(root, "reward", model__name="reward", code_paths=[str(tmp_path / "reward.py")])
    trained = train(settings).state.model.head.weight
    assert step_metrics(root / "reward", "cross_entropy") == [None, None]

    for folder in (root / "reward/hf", export(root / "reward", tmp_path / "out")):
        for init_device in ("cpu", "mixed"):
            again = get_train_spec("reward").cls(
                pretrained_model_name_or_path=str(folder), init_device=init_device
            )
            assert torch.equal(again.to("cpu").head.weight, trained)
    model = in_float64(tmp_path / "out")
    with torch.no_grad():
        states = torch.stack(
            [
                chosen - rejected
                for (chosen, _), (rejected, _) in (plain_sides(model, each) for each in HELD_OUT)
            ]
        )
        expected = float(-functional.logsigmoid(states @ trained.double().T).mean())
    assert read_metrics(root / "reward")[-1]["eval_loss"] == pytest.approx(expected, abs=1e-5)
    words = ["eval", str(tmp_path / "out"), "--data", str(root / "held-out.jsonl"), "--trust_remote_code"]
    words += ["--batch_size", "3", "--max_new_tokens", "1", "--output", str(tmp_path / "scores.json")]
    assert main([*words, "--device", "cpu"]) == 0
    assert json.loads((tmp_path / "scores.json").read_text())["eval_loss"] == pytest.approx(
        expected, abs=1e-5
    )


def train_examples(runs):
    for name, settings in runs:
        train_as(settings, cls=example_class(name) if name in SOURCES else name)


def assert_same_run(found, expected):
    lines = list(zip(read_metrics(found), read_metrics(expected), strict=True))
    for line, wanted in lines:
        for key in wanted.keys() & {"loss", "grad_norm", "eval_loss", "eval_margin", "eval_cross_entropy"}:
            assert line[key] == pytest.approx(wanted[key], rel=5e-4), (found.name, key)
    assert "eval_loss" in lines[-1][0]


@pytest.fixture(scope="module")
def untied_reward(root):
    train_examples([("reward", config(root, "untied-reward", "untied"))])
    return root / "untied-reward"


def on_layouts(root, prefix, layouts, **changes):
    return [
        (name, example_config(root, name, f"{prefix}-{name}-{number}", parallelism=layout, **changes, **own))
        for number, layout in enumerate(layouts)
        for name, own in (("dpo", {}), ("reward", {"start": "untied"}))
    ]


class Regression(ComposerHFLlama):
    mean_over = "rows"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.head = torch.nn.Linear(self.config.hidden_size, 1)

    def loss(self, outputs, batch):
        return (self.head(outputs.hidden[:, 2]).flatten() - batch["score"]).square().mean()


class OnlyTheHead(Regression):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model.requires_grad_(False)


@pytest.mark.slow
def test_the_examples_are_the_same_on_every_layout(root, dpo, untied_reward):
    runs = on_layouts(
        root, "ranks", [{"shard": 2}, {"tensor": 2}, {"replicate": 2}], device_train_microbatch_size=2
    )
    others = {"pipeline": Regression, "shard": OnlyTheHead}
    train_examples([(cls, config(root, f"alone-{axis}")) for axis, cls in others.items()])
    split = [
        (cls, config(root, axis, parallelism={axis: 2}, device_train_microbatch_size=2))
        for axis, cls in others.items()
    ]
    run_ranks(train_examples, 2, runs + split)
    for name, settings in runs:
        assert_same_run(root / settings["run_dir"], root / "dpo" if name == "dpo" else untied_reward)
    for axis in others:
        assert_same_run(root / axis, root / f"alone-{axis}")


@pytest.mark.slow
@pytest.mark.xla
def test_the_examples_are_the_same_on_xla(root, dpo, untied_reward):
    runs = on_layouts(root, "xla", [{"shard": 2}], device="xla")
    run_ranks(train_examples, 1, runs, env={"CPU_NUM_DEVICES": "2"})
    for name, settings in runs:
        assert_same_run(root / settings["run_dir"], root / "dpo" if name == "dpo" else untied_reward)


class Summed(ComposerHFLlama):
    mean_over = "rows"

    def loss(self, outputs, batch):
        return (outputs.hidden[:, 0, 0] - batch["score"]).square().sum()


class TokensAsRows(ComposerHFLlama):
    mean_over = "rows"

    def loss(self, outputs, batch):
        return super().loss(outputs, batch)


class Contrastive(ComposerHFLlama):
    def loss(self, outputs, batch):
        vectors = outputs.hidden[:, 0]
        spread = (vectors @ vectors.T / 10).logsumexp(1).mean()
        return {"total": outputs.loss + spread, "spread": spread}


@pytest.mark.parametrize("rows", [1, 8])
def test_a_wrong_kind_of_mean_is_refused_with_the_line_to_add(root, rows, tmp_path):
    def run(cls, name="other"):
        train_as(example_config(root, name, tmp_path, device_train_microbatch_size=rows), cls=cls)

    with pytest.raises(ConfigError, match='\n    mean_over = "rows"\n'):  # though every row's loss is log 2
        run(type("Forgetful", (example_class("dpo"),), {"mean_over": "tokens"}), "dpo")
    with pytest.raises(ConfigError, match='\n    mean_over = "tokens"\n'):
        run(TokensAsRows)
    for cls in (Summed, Contrastive):
        with pytest.raises(ConfigError, match="Return means"):
            run(cls)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_term_may_depend_on_the_batch_and_the_rest_is_still_checked(root, tmp_path):
    declared = type("Declared", (Contrastive,), {"batch_dependent_terms": ("spread",)})
    with pytest.raises(ConfigError, match='mean_over = "tokens"'):
        train_as(config(root, tmp_path), cls=type("Wrong", (declared,), {"mean_over": "rows"}))
    with pytest.raises(ConfigError, match="Did you mean 'eval_spread'"):
        train_as(config(root, tmp_path, keep_best="eval_spraed"), cls=declared)
    train_as(config(root, tmp_path), cls=declared)
    assert read_metrics(tmp_path)[-1]["eval_spread"] > 0


def test_the_check_leaves_a_run_with_dropout_as_it_was(root, tmp_path):
    class Noisy(ComposerHFLlama):
        calls = 0

        def loss(self, outputs, batch):
            self.calls += 1
            return outputs.loss * (1 + (self.calls + torch.rand(())) / 100)

    unchecked = type("Unchecked", (Noisy,), {"batch_dependent_terms": ("total",)})
    for cls in (Noisy, unchecked):
        dropout = {"attention_dropout": 0.3}
        train_as(config(root, tmp_path / cls.__name__, model__config_overrides=dropout), cls=cls)
    assert step_metrics(tmp_path / "Noisy", "loss") == step_metrics(tmp_path / "Unchecked", "loss")


def test_our_own_loss_refuses_to_drop_the_rejected_responses(root, tmp_path):
    with pytest.raises(ConfigError, match="response_field: chosen"):
        train(config(root, tmp_path))


@pytest.mark.parametrize("lora", [None, {"r": 2, "target_modules": ["q_proj"]}])
def test_a_plain_trainers_checkpoint_is_exported(root, lora, tmp_path):
    cls, tokenizer = example_class("reward"), tiny_tokenizer()
    wrapper = cls(pretrained_model_name_or_path=str(root / "tied"), tokenizer=tokenizer, peft_config=lora)
    section = config(root, tmp_path)["train_loader"]
    loader = get_train_spec("hf_llama").build_dataloader_fn(section, tokenizer, LoaderContext(4))
    trainer = composer.Trainer(
        model=wrapper,
        train_dataloader=loader,
        optimizers=torch.optim.SGD([each for each in wrapper.parameters() if each.requires_grad], lr=0.1),
        max_duration="1ba",
        device_train_microbatch_size=2,
        save_folder=str(tmp_path / "saved"),
        device="cpu",
        progress_bar=False,
    )
    trainer.fit()
    trainer.close()
    out = export(tmp_path / "saved/latest-rank0.pt", tmp_path / "out")
    source = {"pretrained_model_name_or_path": str(root / "tied" if lora else out)}
    again = cls(**source, pretrained_lora_id_or_path=str(out) if lora else None)
    assert_tensors_close(dict(again.named_parameters()), dict(wrapper.named_parameters()), tolerance=0)
    assert set(load_file(out / "subclass/weights.safetensors")) == {"head.weight"}
    assert type(tokenizer).from_pretrained(out)("a b")["input_ids"] == tokenizer("a b")["input_ids"]
