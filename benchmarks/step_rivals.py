"""The step benchmark's other sides: `stock FILE` is Foundry's own train, `transformers FILE` a tuned loop."""

import sys

import torch
import yaml
from step_turns import Turns


def train_with_stock_foundry(path: str) -> None:
    from llmfoundry.command_utils import train_from_yaml

    train_from_yaml(path, [])


def train_with_tuned_transformers(path: str) -> None:
    import transformers

    with open(path) as file:
        config = yaml.safe_load(file)
    folder = config["model"]["pretrained_model_name_or_path"]
    hf_config = transformers.AutoConfig.from_pretrained(folder)
    is_t5 = hf_config.is_encoder_decoder
    # SDPA has no soft-cap.
    sdpa_is_exact = getattr(hf_config, "attn_logit_softcapping", None) is None
    model_class = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model = model_class.from_pretrained(folder, attn_implementation="sdpa" if sdpa_is_exact else "eager")
    compiled = torch.compile(model.train())
    options = config["optimizer"]
    optimizer = torch.optim.AdamW(
        model.parameters(),
        options["lr"],
        options["betas"],
        options["eps"],
        weight_decay=options["weight_decay"] / options["lr"],  # torch multiplies it by lr; Composer doesn't.
        fused=True,
    )
    threshold = config["algorithms"]["gradient_clipping"]["clipping_threshold"]
    batches = torch.load(config["train_loader"]["path"])
    turns = Turns()
    for batch in batches:
        loss = compiled(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), threshold)
        optimizer.step()
        optimizer.zero_grad()
        turns.end_step(loss.item())


if __name__ == "__main__":
    {"stock": train_with_stock_foundry, "transformers": train_with_tuned_transformers}[sys.argv[1]](
        sys.argv[2]
    )
