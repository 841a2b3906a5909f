"""Try every decoder and encoder-decoder type of transformers at a tiny size, for docs/model-types.md.

    python scripts/sweep_models.py [--split] [TYPE ...]

Each must match transformers in loss and gradients, or be refused. With --split, decoders are also run on two
ranks under tensor, pipeline and context parallelism. The exit status is 1 if any type is wrong.
"""

import argparse
import logging
import os
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["HF_HUB_OFFLINE"] = "1"  # importing some families would fetch kernels

from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from foundry_ext.errors import ConfigError
from foundry_ext.training.specs import spec_for_model_type
from tests.support import model_types
from tests.support.processes import run_ranks

AXES = ("tensor", "pipeline", "context")
KINDS = {
    "decoder": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def outcome(model_type: str, folder: Path, seq2seq: bool) -> str:
    try:
        plain = model_types.load_plain(model_types.saved_tiny(model_type, folder, seq2seq))
        for _ in range(2):
            plain(**model_types.padded_batch(seq2seq), use_cache=False).loss.backward()
        plain.zero_grad()
    except Exception as error:
        return f"not tried, as transformers itself fails at this size: {one_line(error)}"
    try:
        wrapper = model_types.load(folder)
        model_types.assert_same_objective(wrapper, plain)
        features = {
            "fused loss": wrapper.fuses_head,
            "packing": not seq2seq and model_types.keeps_documents_apart(wrapper, plain),
            "from scratch": model_types.starts_from_scratch(folder),
        }
    except ConfigError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"WRONG: {one_line(error)}"
    return "matches: " + ", ".join(name for name, works in features.items() if works)


def exact_axes(folders: dict[str, Path]) -> dict[str, list[str]]:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    exact = {}
    for model_type, folder in folders.items():
        errors = model_types.split_gradient_errors(folder, AXES)
        print(f"{model_type}: {errors}", file=sys.stderr, flush=True)
        exact[model_type] = [axis for axis in AXES if isinstance(errors[axis], float) and errors[axis] < 1e-4]
    return exact


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--split", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    by_outcome, splittable = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        for kind, known in KINDS.items():
            for model_type in (each for each in known if each in args.types or not args.types):
                folder = Path(scratch, kind, model_type)
                result = outcome(model_type, folder, seq2seq=kind != "decoder")
                print(f"{kind} {model_type}: {result}", file=sys.stderr, flush=True)
                by_outcome[kind, result].append(model_type)
                is_own_type = (
                    "matches" in result and AutoConfig.from_pretrained(folder).model_type == model_type
                )
                if is_own_type and "fused loss, packing" in result and not spec_for_model_type(model_type):
                    splittable[model_type] = folder
        for (kind, result), types in sorted(by_outcome.items()):
            print(f"{kind}, {result}\n    {' '.join(types)}", flush=True)
        if args.split:
            splittable.pop("llama4_text", None)  # its ranks never finish
            ranks = run_ranks(exact_axes, 2, splittable)
            for axis in AXES:
                exact = [each for each in splittable if all(axis in rank[each] for rank in ranks)]
                print(f"exact under {axis} parallelism\n    {' '.join(exact)}")
    return int(any(result.startswith("WRONG") for _, result in by_outcome))


if __name__ == "__main__":
    sys.exit(main())
