"""Four XLA CPU devices against one CPU process. XLA must start before any backward pass, hence a process."""

import pytest
import torch

from foundry_ext import train
from foundry_ext.errors import ConfigError
from tests.support.observing import FirstGradients, train_with
from tests.support.processes import run_ranks
from tests.support.runs import read_metrics, step_metrics, tiny_config
from tests.support.wrappers import assert_tensors_close

pytest.importorskip("torch_xla")
pytestmark = pytest.mark.slow

STEPS = 6
COMMON = {
    "max_duration": f"{STEPS}ba",
    "scheduler": {"name": "cosine_with_warmup", "t_warmup": "2ba"},
    "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 3.0}},
}
EVALUATED = {"train_loader__dataset__eval_fraction": 0.1, "eval_interval": "2ba"}
CAPS = {"attn_logit_softcapping": 0.05, "final_logit_softcapping": 1.0, "sliding_window": 8}
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
PACKED_PAIRS = {"train_loader__name": "finetuning", "train_loader__dataset__packing": True}
PACKED_PAIRS |= {f"train_loader__dataset__{key}_field": "text" for key in ("prompt", "response")}
PACKED_PAIRS |= {"max_seq_len": 128, "train_loader__dataset__max_seq_len": 128}
GEMMA_4 = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "hidden_size_per_layer_input"), 32),
    **dict.fromkeys(("head_dim", "global_head_dim"), 8),
    **{"vocab_size": 384, "num_attention_heads": 2, "initializer_range": 0.2},
    **{"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1},
}
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"]}
# name: (family, settings for both runs, settings for the XLA run alone)
CASES = {
    "t5": (
        "t5",
        {**EVALUATED, "optimizer": {"name": "adamw_scaled", "lr": 0.02}},
        {"model__init_device": "meta"},
    ),
    "llama": ("llama", {"train_loader__dataset__mask_documents": True}, {"device_train_microbatch_size": 1}),
    "gemma": ("gemma", {"model__config_overrides": CAPS}, {"model__init_device": "mixed"}),
    "t5 tensor": (
        "t5",
        {
            "model__config_overrides": {"tie_word_embeddings": True},
            "optimizer": {"name": "adafactor", "lr": 0.01},
        },
        {"parallelism": {"shard": 2, "tensor": 2}, "activation_checkpointing": True},
    ),
    "gemma tensor": (
        "gemma",
        {"model__config_overrides": CAPS},
        {"parallelism": {"replicate": 2, "tensor": 2}},
    ),
    "t5gemma": (
        "t5",
        {"model__name": "hf_t5gemma", "model__config_overrides": WINDOWS, **PACKED_PAIRS},
        {"parallelism": {"shard": 2, "tensor": 2}},
    ),
    "gemma4": (
        "gemma",
        {"model__flavor": "4-e2b", "model__config_overrides": GEMMA_4},
        {"activation_checkpointing": True},
    ),
    "llama lora": (
        "llama",
        {"model__peft_config": LORA},
        {
            "parallelism": {"replicate": 2, "shard": 2},
            "activation_checkpointing": True,
            "model__init_device": "meta",
        },
    ),
}
DROPOUT = {
    "model__config_overrides": {"attention_dropout": 0.3, "num_hidden_layers": 1},
    "max_duration": "2ba",
}
VARIANTS = {
    "bf16": ("gemma", {"model__config_overrides": CAPS, "precision": "amp_bf16", "max_duration": "3ba"}),
    "dropout": ("llama", DROPOUT),
    "dropout recomputed": ("llama", {**DROPOUT, "activation_checkpointing": True}),
}


class XlaObserver(FirstGradients):
    accepts_late_steps = True

    def __init__(self):
        self.compilations, self.reads, self.unread, self.shardings = [], [], [], {}

    @staticmethod
    def count(metric):
        from torch_xla.debug import metrics

        return (metrics.metric_data(metric) or [0])[0]

    def note(self, kind, named_tensors):
        import torch_xla

        self.shardings[kind] = {name: torch_xla._XLAC._get_xla_sharding_spec(t) for name, t in named_tensors}

    def before_dataloader(self, state, logger):
        self.reads.append(-self.count("TransferFromDeviceTime"))

    def before_forward(self, state, logger):
        self.note("inputs", state.batch.items())

    def after_train_batch(self, state, logger):
        super().after_train_batch(state, logger)
        self.note("gradients", ((n, p.grad) for n, p in state.model.named_parameters() if p.requires_grad))

    def batch_end(self, state, logger):
        self.reads[-1] += self.count("TransferFromDeviceTime")
        self.unread.append(bool(state.unread))
        self.note("parameters", state.model.named_parameters())
        moments = state.optimizers[0].state
        named = (
            (n, p, k, v) for n, p in state.model.named_parameters() for k, v in moments.get(p, {}).items()
        )
        self.note("optimizer", ((f"{n}/{k}", v) for n, p, k, v in named if v.shape == p.shape))

    def batch_checkpoint(self, state, logger):
        self.compilations.append(self.count("CompileTime"))


def run_all_on_xla(folder):
    from torch_xla.debug import metrics

    results = {}
    runs = {name: (family, {**both, **own}) for name, (family, both, own) in CASES.items()} | VARIANTS
    for name, (family, settings) in runs.items():
        observer = XlaObserver()
        config = tiny_config(family, folder / name, **{**COMMON, **settings, "device": "xla"})
        trainer = train_with(config, build_metrics_processor_fn=lambda config, observer=observer: observer)
        results[name] = vars(observer)
        if name == "t5":
            batch = {
                "input_ids": torch.arange(32).view(4, 8),
                "decoder_input_ids": torch.arange(12).view(4, 3),
            }
            placed = trainer.state.device.batch_to_device(batch)
            results[name]["logits"] = (batch, trainer.state.model.eval()(placed).logits.detach().cpu())
        trainer.close()
        del trainer
    results["fallbacks"] = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("xla")


@pytest.fixture(scope="module")
def on_xla(folder):
    return run_ranks(run_all_on_xla, 1, folder, timeout=1800)[0]


@pytest.mark.parametrize("case", CASES)
def test_losses_norms_gradients_and_evaluations_match_the_cpu(case, on_xla, folder, tmp_path):
    family, settings, _ = CASES[case]
    observer = FirstGradients()
    train_with(
        tiny_config(family, tmp_path, **COMMON, **settings), build_metrics_processor_fn=lambda _: observer
    )
    assert_tensors_close(on_xla[case]["gradients"], observer.gradients)
    expected, actual = read_metrics(tmp_path / "run"), read_metrics(folder / case / "run")
    assert len(expected) >= STEPS
    for cpu_record, xla_record in zip(expected, actual, strict=True):
        cpu_record.pop("step_seconds", None), xla_record.pop("step_seconds", None)
        assert xla_record == pytest.approx(cpu_record, abs=1e-4)


@pytest.mark.parametrize("kind", ["parameters", "gradients", "optimizer", "inputs"])
@pytest.mark.parametrize("case", ["t5", "llama", "gemma"])
def test_everything_is_split_four_ways(case, kind, on_xla):
    shardings = on_xla[case]["shardings"][kind]
    assert shardings
    assert {
        name: s for name, s in shardings.items() if not s.startswith(("{devices=[4]", "{devices=[4,1]"))
    } == {}


@pytest.mark.parametrize("kind", ["parameters", "gradients"])
def test_tensor_parallelism_splits_heads_and_the_vocabulary(kind, on_xla):
    shardings = on_xla["t5 tensor"]["shardings"][kind]
    attention = "model.encoder.block.0.layer.0.SelfAttention"
    rows_by_tensor, columns_by_tensor = "{devices=[2,2]0,2,1,3}", "{devices=[2,2]0,1,2,3}"
    assert shardings[f"{attention}.q.weight"] == shardings["model.shared.weight"] == rows_by_tensor
    assert shardings[f"{attention}.o.weight"] == columns_by_tensor
    assert shardings[f"{attention}.relative_attention_bias.weight"] == columns_by_tensor


@pytest.mark.parametrize("case", CASES)
def test_nothing_compiles_after_step_3_and_a_step_reads_once(case, on_xla, folder):
    assert len(set(step_metrics(folder / case / "run", "lr")[3:])) == STEPS - 3
    compilations = on_xla[case]["compilations"]
    assert compilations[0] > 0
    assert compilations[3:] == [compilations[2]] * (STEPS - 3)  # in "t5", evaluations fall in between
    # Step 1 is read at once, as is a step before an evaluation.
    reads = [0, 0, 1, 0, 1] if case == "t5" else [0, 1, 1, 1, 1]
    assert on_xla[case]["reads"][1:STEPS] == reads
    assert on_xla[case]["unread"] == [False] + [True] * (STEPS - 1)


def test_no_operation_falls_back_to_the_cpu(on_xla):
    assert on_xla["fallbacks"] == []


def test_bf16_stays_near_fp32(on_xla, folder):
    low, exact = (step_metrics(folder / case / "run", "loss")[:2] for case in ("bf16", "gemma"))
    assert low != exact
    assert low == pytest.approx(exact, abs=5e-3)
    assert_tensors_close(on_xla["bf16"]["gradients"], on_xla["gemma"]["gradients"], tolerance=0.1)


def test_recomputation_draws_the_same_dropout(on_xla):
    assert_tensors_close(on_xla["dropout recomputed"]["gradients"], on_xla["dropout"]["gradients"])


def test_the_exported_model_has_the_trained_logits(on_xla, folder):
    from transformers import T5ForConditionalGeneration

    batch, logits = on_xla["t5"]["logits"]
    exported = T5ForConditionalGeneration.from_pretrained(folder / "t5/run/hf")
    assert_tensors_close({"logits": exported(**batch).logits}, {"logits": logits})


def assert_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        train(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallelism": {"pipeline": 2}}, "pipeline is not available on XLA"),
        ({"parallelism": {"cpu_offload": True}}, "cpu_offload is not available"),
        ({"precision": "amp_fp16"}, "Use amp_bf16"),
        ({"device": "tpu"}, "tpu"),
    ],
)
def test_what_xla_lacks_is_refused(settings, message, tmp_path):
    run_ranks(assert_refused, 1, tiny_config("llama", tmp_path, **{"device": "xla", **settings}), message)
