"""The top-level keys of a run: all of Foundry's `TrainConfig`, and ours."""

from typing import Annotated, Literal

from pydantic import Field, PrivateAttr, model_validator

from foundry_ext.config.datasets import Strict
from foundry_ext.config.interpolation import escape
from foundry_ext.config.keys import Block, Key
from foundry_ext.config.problems import Origins
from foundry_ext.config.sections import (
    LoaderSection,
    ModelSection,
    OptimizerSection,
    Section,
    TokenizerSection,
    plain_copy,
)
from foundry_ext.config.values import (
    AnyCase,
    Count,
    CountOrAll,
    FlagOrPeriod,
    LoadTemplate,
    Number,
    RowsOrAuto,
    RunLength,
    Steps,
    Template,
    Time,
    TimedTemplate,
    Whole,
    split_time,
)


class ParallelismConfig(Strict):
    """How the devices share the work. One of the five sizes may be -1: the remaining devices."""

    replicate: CountOrAll = 1
    shard: CountOrAll = -1
    context: CountOrAll = 1
    tensor: CountOrAll = 1
    pipeline: CountOrAll = 1
    pipeline_schedule: Annotated[Literal["1f1b", "gpipe"], AnyCase] = "1f1b"
    cpu_offload: bool = False
    reshard_after_forward: bool = True

    @model_validator(mode="after")
    def _leave_the_remaining_devices_to_one_axis(self) -> "ParallelismConfig":
        others = (self.replicate, self.context, self.tensor, self.pipeline)
        if "shard" not in self.model_fields_set and -1 in others:
            self.shard = 1
        return self


class RunConfig(Strict):
    """A validated run. A default that depends on the device is None."""

    model: ModelSection
    tokenizer: TokenizerSection
    train_loader: LoaderSection
    optimizer: OptimizerSection
    scheduler: Section
    max_seq_len: Annotated[Whole, Field(ge=2)]  # one token alone has nothing to predict
    max_duration: RunLength
    global_train_batch_size: Count

    # Keys that Foundry doesn't have
    run_dir: str | None = None
    device: Annotated[Literal["auto", "cpu", "gpu", "xla", "tpu"], AnyCase] = "auto"
    parallelism: ParallelismConfig = Field(default_factory=ParallelismConfig)
    activation_checkpointing: FlagOrPeriod = False
    deterministic: bool = False
    replay_steps: bool = True
    max_skipped_steps: Annotated[Whole, Field(ge=0)] = 0
    loss_spikes: Annotated[Literal["warn", "skip", "rollback"], AnyCase] = "warn"
    load_trust_pickle: bool = False
    keep_best: str | None = None
    keep_best_direction: Annotated[Literal["lower", "higher"] | None, AnyCase] = None
    patience: Count | None = None
    diagnostics_interval: Steps | None = None

    run_name: str | None = None
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 17
    variables: Block | None = None
    code_paths: list[str] | None = None
    metadata: Block | None = None
    flatten_metadata: bool = True

    precision: Annotated[Literal["fp32", "amp_bf16", "amp_fp16", "amp_fp8"] | None, AnyCase] = None
    device_train_microbatch_size: RowsOrAuto | None = None
    accumulate_train_batch_on_tokens: bool = True
    train_subset_num_batches: CountOrAll = -1
    spin_dataloaders: bool = True
    compile_config: Block | None = None
    algorithms: Section | None = None
    callbacks: Block | None = None
    profiler: Block | None = None

    dist_timeout: Annotated[Number, Field(gt=0)] = 600.0
    max_split_size_mb: Count | None = None
    expandable_segments: bool = True
    cuda_load_lazy: bool = False

    eval_loader: LoaderSection | None = None  # a list under this key is moved to eval_loaders
    eval_loaders: list[LoaderSection] | None = None
    eval_interval: Time = 1
    eval_first: bool = False
    eval_subset_num_batches: Annotated[Whole, Field(ge=-1)] = -1
    device_eval_batch_size: Count | None = None
    eval_generate: bool = False
    eval_max_new_tokens: Count | None = None
    eval_num_beams: Count | None = None
    icl_tasks: list[Block] | str | None = None
    icl_tasks_str: str | None = None
    icl_subset_num_batches: CountOrAll | None = None
    icl_seq_len: Count | None = None
    eval_gauntlet: Block | str | None = None
    eval_gauntlet_str: str | None = None

    loggers: Block | None = None
    progress_bar: bool = False
    log_to_console: bool = True
    console_log_interval: Time = "1ba"
    log_config: bool = True
    python_log_level: Annotated[Literal["debug", "info", "warning", "error", "critical"] | None, AnyCase] = (
        None
    )

    autoresume: bool | None = None
    save_folder: Template | None = None
    save_filename: TimedTemplate | None = None
    save_latest_filename: Template | None = None
    save_interval: Time = "1000ba"
    save_num_checkpoints_to_keep: Annotated[Whole, Field(ge=-1)] = -1
    save_overwrite: bool = False
    save_weights_only: bool = False
    save_ignore_keys: list[str] | None = None
    load_path: LoadTemplate | None = None
    load_weights_only: bool = False
    load_strict_model_weights: bool = True
    load_ignore_keys: list[str] | None = None
    only_hf_checkpoint: bool = False
    only_composer_checkpoint: bool = False

    # Always None after parsing: the first two become `parallelism`, and the others are computed by the run.
    fsdp_config: Block | None = None
    tp_config: Block | None = None
    n_gpus: Count | None = None
    device_train_batch_size: Number | None = None
    device_train_grad_accum: RowsOrAuto | None = None

    _origins: Origins = PrivateAttr(default_factory=Origins)
    _validated: Block | None = PrivateAttr(default=None)

    @property
    def origins(self) -> Origins:
        """Where each key was written, for the messages of checks that run later."""
        return self._origins

    @property
    def recompute_every(self) -> int:
        """Every n-th block is recomputed whole; 0 for none."""
        return 0 if self.activation_checkpointing == "selective" else int(self.activation_checkpointing)

    @property
    def diagnostics_every(self) -> int:
        """Every n-th step is measured; 0 for none."""
        return int(split_time(self.diagnostics_interval)[0]) if self.diagnostics_interval else 0

    def loaders(self) -> dict[Key, LoaderSection]:
        """Every loader, by its key in the config."""
        loaders: dict[Key, LoaderSection] = {("train_loader",): self.train_loader}
        if self.eval_loader is not None:
            loaders["eval_loader",] = self.eval_loader
        for index, loader in enumerate(self.eval_loaders or ()):
            loaders["eval_loaders", index] = loader
        return loaders

    def to_dict(self) -> Block:
        """The keys that were set, as plain values that parse to an equal config."""
        values = {name: getattr(self, name) for name in type(self).model_fields}
        values["parallelism"] = self.parallelism.model_dump(exclude_unset=True)
        return escape(plain_copy({name: values[name] for name in values if name in self.model_fields_set}))
