"""The models, batches and settings that every side of the step benchmark trains with."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

LR, BETAS, EPS, DECAY, CLIP = 1e-3, (0.9, 0.95), 1e-8, 1e-5, 1.0


@dataclass(frozen=True)
class Workload:
    model: dict[str, Any]
    rows: int
    length: int
    target_length: int | None = None  # for an encoder-decoder

    @property
    def model_class(self) -> Any:
        return transformers.AutoModelForSeq2SeqLM if self.target_length else transformers.AutoModelForCausalLM

    def new_model(self) -> Any:
        config = transformers.AutoConfig.for_model(**self.model)
        return self.model_class.from_config(config, attn_implementation="eager")

    def flops(self) -> int:
        """The matmuls of a plain step, counting attention's masked half too."""
        with FakeTensorMode():
            model = self.new_model()
            inputs = torch.zeros(self.rows, self.length, dtype=torch.long)
            labels = torch.zeros(self.rows, self.target_length or self.length, dtype=torch.long)
            with FlopCounterMode(display=False) as counter:
                model(input_ids=inputs, labels=labels, use_cache=False).loss.backward()
        return counter.get_total_flops()

    def batches(self, count: int) -> list[dict[str, torch.Tensor]]:
        """Tokens with Zipf's frequencies, so that the loss falls and a wrong update would show."""
        generator = torch.Generator().manual_seed(0)
        frequencies = 1 / torch.arange(1.0, self.model["vocab_size"] - 2)

        def draw(length: int) -> torch.Tensor:
            return 3 + frequencies.multinomial(self.rows * length, True, generator=generator).view(-1, length)

        inputs = [draw(self.length) for _ in range(count)]
        return [
            {"input_ids": ids, "labels": draw(self.target_length) if self.target_length else ids.clone()}
            for ids in inputs
        ]

    def write(self, folder: Path, steps: int) -> None:
        """Save the starting weights, the batches, and a tokenizer, which Foundry insists on."""
        torch.manual_seed(0)
        model = self.new_model()
        if self.target_length:  # HF's untied T5 head would start the loss near 100.
            head = torch.randn(model.lm_head.weight.shape) * model.config.d_model**-0.5
            model.lm_head.weight = torch.nn.Parameter(head)  # a new one, since transformers 5 ties every T5
        model.save_pretrained(folder)
        words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "<unk>": 2}, unk_token="<unk>"))
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
        ).save_pretrained(folder)
        torch.save(self.batches(steps), folder / "batches.pt")

    def run_config(self, folder: Path, steps: int) -> dict[str, Any]:
        """One YAML for stock Foundry and for us."""
        return {
            "code_paths": [str(Path(__file__).with_name("step_plugins.py"))],
            "model": {
                "name": "hf_t5" if self.target_length else "hf_causal_lm",
                "pretrained_model_name_or_path": str(folder),
                "pretrained": True,
            },
            "tokenizer": {"name": str(folder)},
            "train_loader": {"name": "saved_batches", "path": str(folder / "batches.pt")},
            "optimizer": {
                "name": "decoupled_adamw",
                "lr": LR,
                "betas": list(BETAS),
                "eps": EPS,
                "weight_decay": DECAY,
            },
            "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
            "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": CLIP}},
            "callbacks": {"take_turns": {}},
            "seed": 0,
            "precision": "fp32",
            "max_seq_len": self.length,
            "max_duration": f"{steps}ba",
            "global_train_batch_size": self.rows,
            "device_train_microbatch_size": self.rows,
            "device_eval_batch_size": self.rows,
        }


def _decoder(
    kind: str, vocabulary: int, width: int, mlp: int, layers: int, heads: int, kv: int
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": width // heads,
        "tie_word_embeddings": True,
    }


_T5_V1_1_SMALL = {
    "model_type": "t5",
    "vocab_size": 32128,
    "d_model": 512,
    "d_ff": 1024,
    "d_kv": 64,
    "num_heads": 6,
    "num_layers": 8,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "dropout_rate": 0.0,
    "decoder_start_token_id": 0,
}

WORKLOADS = {
    "t5": Workload(_T5_V1_1_SMALL, rows=4, length=512, target_length=114),
    "llama": Workload(_decoder("llama", 49152, 576, 1536, layers=6, heads=9, kv=3), rows=2, length=1024),
    "gemma": Workload(
        {**_decoder("gemma2", 256000, 256, 1024, layers=4, heads=4, kv=2), "query_pre_attn_scalar": 64},
        rows=2,
        length=512,
    ),
    # To try the benchmark itself.
    "tiny": Workload(_decoder("llama", 512, 32, 64, layers=2, heads=2, kv=1), rows=2, length=32),
}

if __name__ == "__main__":
    WORKLOADS[sys.argv[1]].write(Path(sys.argv[2]), int(sys.argv[3]))
