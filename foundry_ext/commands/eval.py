"""`foundry-ext eval`: score a saved model on text, on pairs and on lm-evaluation-harness's tasks."""

import itertools
import math
import os
import warnings
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from composer import DataSpec
from composer.models import HuggingFaceModel
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from foundry_ext.checkpoint.live_run import base_model
from foundry_ext.commands import eval_data, eval_output
from foundry_ext.commands.eval_data import Batch
from foundry_ext.commands.eval_output import Results
from foundry_ext.commands.model_arguments import EvalOptions
from foundry_ext.commands.saved_model import SavedModel, open_model
from foundry_ext.config.hardware import DEVICE_TYPES
from foundry_ext.config.interpolation import look_up
from foundry_ext.config.sections import LoaderSection
from foundry_ext.data.batches import without_filler
from foundry_ext.data.finetuning.chat import ChatTemplate, set_template_defaults
from foundry_ext.data.loaders import LoaderContext
from foundry_ext.errors import ConfigError
from foundry_ext.evaluation import answers
from foundry_ext.evaluation.decoding import end_ids, position_limit
from foundry_ext.evaluation.likelihood import HeldOutTerms, Likelihood
from foundry_ext.evaluation.progress import with_progress
from foundry_ext.models.description import describe
from foundry_ext.parallel.ranks import Ranks
from foundry_ext.parallel.runtime import Runtime
from foundry_ext.parallel.start import start_runtime
from foundry_ext.redaction import hide_in_text
from foundry_ext.training.resolve import ResolvedRun

_PUBLISHED_SEQ_LEN = 512  # for a model whose run isn't known
_TASK_BATCH_SIZE = 8  # the harness holds a batch's logits whole


def evaluate(options: EvalOptions) -> None:
    with open_model(options.model, options.trust_remote_code) as saved:
        run = saved.resolve(options.device, options.precision, to_generate=bool(options.tasks))
        runtime = start_runtime(run.config, run.placement)
        with runtime.supervise(), runtime.tuned():
            results, files = _evaluate(options, saved, run, runtime)
    if runtime.is_main:
        eval_output.publish(results, files, options.output)


def _evaluate(
    options: EvalOptions, saved: SavedModel, run: ResolvedRun, runtime: Runtime
) -> tuple[Results, dict[Path, bytes]]:
    """The figures, and any file of predictions. All that can be refused comes before reading the weights."""
    ranks, model, tokenizer = Ranks(), saved.build(run), run.tokenizer
    if saved.trained_with.get("accumulate_train_batch_on_tokens") is False:
        model.mean_over = "rows"
    if options.chat and not tokenizer.chat_template:
        raise ConfigError(f"The tokenizer of {options.model} has no chat template. Leave out --chat.")
    is_causal, trained = not model.config.is_encoder_decoder, saved.trained_with.get("train_loader") or {}
    set_template_defaults(tokenizer, look_up(trained, ("dataset", "chat_template_kwargs")) or {})
    section, sources = None, []
    if options.has_data:
        section = eval_data.loader_section(options.data, options.overrides, trained, is_causal)
        sources = eval_data.sources_of(section)
    has_pairs = section is not None and section.name == "finetuning"
    if (options.max_new_tokens or options.num_beams > 1) and not has_pairs:
        raise ConfigError("--max_new_tokens and --num_beams are for pairs in --data. A task sets its own.")
    inputs = [*sources, *filter(os.path.isfile, options.tasks)]
    predictions = ranks.on_first(lambda: eval_output.check_files(options.output, inputs, has_pairs))
    if options.tasks:
        from foundry_ext.evaluation.harness import Scorer, Tasks

        _check_length(options.max_seq_len or 0, model.config)
        tasks = Tasks(options.tasks)
    if section is not None:
        length = _max_seq_len(options, section, saved, model.config)
        rows = options.batch_size or max(DEVICE_TYPES[runtime.device_type].microbatch_tokens // length, 1)
        rows = min(rows, options.limit or rows) * runtime.devices_per_slice
        context = LoaderContext(rows, is_train=False, is_encoder_decoder=not is_causal, max_seq_len=length)
        loader = _own_batches(run, runtime, section, context)

    if runtime.ranks_take_own_batches:
        runtime.materialise(model, model)
    else:
        run.spec.parallelize_fn(model, runtime, run.config)

    results: Results = {"model": hide_in_text(saved.name), "precision": runtime.precision}
    files = {}
    if section is not None:
        results |= {
            "data": hide_in_text(", ".join(sources)),
            "objective": section.name,
            "max_seq_len": length,
        }
        figures, pairs = _score(model, tokenizer, runtime, ranks, loader, rows, options.limit, has_pairs)
        results |= figures
    if predictions:
        made = answers.answer_prompts(
            model, tokenizer, runtime, ranks, pairs, rows, options.max_new_tokens, options.num_beams
        )
        if runtime.is_main:
            scores, files[predictions] = answers.score_answers(made)
            cut_short = sum(answer.cut_short for answer in made)
            results |= {"examples": len(made), **scores, "cut_short": cut_short}
            results["predictions"] = str(predictions)
    if options.tasks:
        rows = options.batch_size or _TASK_BATCH_SIZE
        if options.chat:  # a model's generation config may lack the token that ends its turn
            ends = end_ids(base_model(model), tokenizer) | ChatTemplate(tokenizer, {}).stop_ids()
            base_model(model).generation_config.eos_token_id = sorted(ends)
        scorer = Scorer(base_model(model), tokenizer, runtime, ranks, rows, options.max_seq_len, options.chat)
        results["tasks"] = tasks.run(scorer, options.num_fewshot, options.limit)
    return results, files


def _max_seq_len(
    options: EvalOptions, section: LoaderSection, saved: SavedModel, config: PretrainedConfig
) -> int:
    if section.dataset.get("max_seq_len") and options.max_seq_len:
        raise ConfigError("Give --max_seq_len or dataset.max_seq_len, not both.")
    length = (
        options.max_seq_len
        or section.dataset.get("max_seq_len")
        or look_up(saved.trained_with, ("train_loader", "dataset", "max_seq_len"))
        or saved.trained_with.get("max_seq_len")
        or min(_PUBLISHED_SEQ_LEN, position_limit(config) or _PUBLISHED_SEQ_LEN)
    )
    _check_length(length, config)
    return length


def _check_length(length: int, config: PretrainedConfig) -> None:
    limit = position_limit(config)
    if limit and length > limit:
        message = f"Rows of {length:,} tokens are longer than the model's {limit:,} positions"
        if not getattr(config, "rope_parameters", None):
            raise ConfigError(f"{message}. Lower --max_seq_len.")
        warnings.warn(f"{message}, so the scores measure how it extrapolates.", stacklevel=1)


def _own_batches(
    run: ResolvedRun, runtime: Runtime, section: LoaderSection, context: LoaderContext
) -> Collection[Batch]:
    rank, size = runtime.data_rank, runtime.data_size
    if section.options is not None:
        return run.build_loader(section, replace(context, data_rank=rank, data_size=size)).dataloader
    # Foundry's loader would repeat examples to fill the last batch, so its batches are dealt out here.
    own = itertools.islice(run.build_loader(section, context).dataloader, rank, None, size)
    return [{name: each[name] for name in each if isinstance(each[name], Tensor)} for each in own]


def _score(
    model: HuggingFaceModel,
    tokenizer: PreTrainedTokenizerBase,
    runtime: Runtime,
    ranks: Ranks,
    loader: Collection[Batch],
    rows: int,
    limit: int | None,
    has_pairs: bool,
) -> tuple[dict[str, float], list[answers.Pair]]:
    """The likelihood of the first `limit` rows, and all ranks' pairs in them."""
    is_causal, count = not model.config.is_encoder_decoder, len(loader)
    if limit:
        count = min(count, math.ceil(limit / (rows * runtime.data_size)))
    likelihood, by_batch = Likelihood(model, runtime, is_causal), []
    terms, description = HeldOutTerms(model, runtime), describe(model)
    takes_any_shape = runtime.generates_with_cache and not description.has_own_loss
    for batch in with_progress(eval_data.first_rows(loader, limit, rows, runtime), count, "Scoring"):
        scored = eval_data.without_padding(batch, is_causal) if takes_any_shape else batch
        if description.mean_over == "rows":
            scored = without_filler(scored, DataSpec(loader))
        terms.add(likelihood.add(scored))
        if has_pairs:
            by_batch.append(list(answers.pairs_in(batch, is_causal)))
    own = {f"eval_{name}": value for name, value in terms.finish(ranks).items()}
    return likelihood.results(tokenizer, ranks) | own, answers.gather_pairs(by_batch, runtime, ranks)
