"""The options of our wrappers: the `model` section of a YAML, and their keyword arguments."""

import os
import re
import warnings
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from foundry_ext.config.keys import Block
from foundry_ext.config.validation import validate_or_raise
from foundry_ext.errors import nearest_hint

_ATTENTION_NAMES = {
    "auto": "auto",
    "disabled": "disabled",
    "eager": "disabled",
    "sdpa": "sdpa",
    "fa2": "fa2",
    "flash_attention_2": "fa2",
    "flex_attention": "flex_attention",
}
DTYPE_NAMES = {
    **dict.fromkeys(("float32", "fp32", "f32"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16", "f16"), "float16"),
}
_NO_EFFECT_ON_LOGITS = re.compile(r"drop|dtype|use_cache|output_|_loss_|(bos|eos|pad)_token_id")
DTYPE_OVERRIDES = ("torch_dtype", "dtype")


class ModelOptions(BaseModel):
    """What Foundry's `hf_t5` and `hf_causal_lm` accept, and our additions."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    name: str | None = None
    pretrained_model_name_or_path: str | None = None
    adapt_from: str | None = None  # a decoder-only Gemma. It is read as the path above, which it then sets
    revision: str | None = None
    flavor: str | None = None
    pretrained: bool | None = None  # unset: true with a path, as in Foundry, and false with a flavor
    init_device: Literal["cpu", "meta", "mixed"] = "cpu"
    mimetic_init: bool = False
    config_overrides: Block | None = None
    z_loss: float = Field(default=0.0, ge=0)
    flash_attn: str = "auto"
    adapt_vocab_for_denoising: bool = False

    trust_remote_code: bool = False
    load_trust_pickle: bool = False  # for `.bin` weights; a run passes its own key of this name on
    use_auth_token: bool | str = Field(default=False, repr=False)
    use_flash_attention_2: bool = False
    attn_implementation: str | None = None
    load_in_8bit: bool = False
    master_weights_dtype: Literal["bf16", "bfloat16", "f16", "float16"] | None = None
    allow_embedding_resizing: bool = False
    peft_config: Block | None = None
    pretrained_lora_id_or_path: str | None = None
    should_save_peft_only: bool = False
    use_train_metrics: bool = True
    additional_train_metrics: list[str] | None = None
    additional_eval_metrics: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _adapted_source(cls, given: object) -> object:
        if not isinstance(given, Mapping) or not isinstance(source := given.get("adapt_from"), str):
            return given
        if given.get("flavor") or given.get("pretrained_model_name_or_path"):
            raise ValueError("adapt_from gives the model. Remove flavor and pretrained_model_name_or_path.")
        export = os.path.join(source, "hf")  # where a run keeps its final model
        is_run = os.path.isdir(export) and not os.path.exists(os.path.join(source, "config.json"))
        return {**given, "pretrained_model_name_or_path": export if is_run else source}

    @field_validator("flash_attn", "attn_implementation")
    @classmethod
    def _known_attention(cls, name: str | None) -> str | None:
        if name is not None and name not in _ATTENTION_NAMES:
            raise ValueError(
                f"'{name}' is not an attention backend: use auto, disabled, sdpa or fa2."
                + nearest_hint(name, _ATTENTION_NAMES)
            )
        return name

    @field_validator("load_in_8bit")
    @classmethod
    def _trainable_weights(cls, load_in_8bit: bool) -> bool:
        if load_in_8bit:
            raise ValueError("8-bit weights can't be trained. Remove it; peft_config saves memory instead.")
        return load_in_8bit

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.flavor and self.pretrained_model_name_or_path:
            raise ValueError("set either flavor or pretrained_model_name_or_path, not both.")
        if self.flavor and self.pretrained:
            raise ValueError(
                "a flavor is a size and has no weights. For pretrained: true, give "
                "pretrained_model_name_or_path in its place."
            )
        if self.init_device == "meta" and self.loads_weights:
            raise ValueError(
                "init_device: meta can't load pretrained weights. Use init_device: mixed, "
                "or set pretrained: false."
            )
        if self.mimetic_init and self.loads_weights:
            raise ValueError(
                "mimetic_init is for training from scratch. Remove it, or set pretrained: false."
            )
        if self.peft_config is not None and self.pretrained_lora_id_or_path:
            raise ValueError("pretrained_lora_id_or_path brings its own LoRA settings. Remove peft_config.")
        if self.revision and (self.flavor or os.path.exists(self.pretrained_model_name_or_path or "")):
            raise ValueError("revision is for a model on the hub, not a flavor or a folder. Remove it.")
        if _ATTENTION_NAMES[self.flash_attn] not in ("auto", self.attention):
            raise ValueError(
                "flash_attn, attn_implementation and use_flash_attention_2 ask for different backends. "
                "Keep only flash_attn."
            )
        if _ATTENTION_NAMES[self.attn_implementation or "auto"] not in ("auto", self.attention):
            message = "model.use_flash_attention_2 overrides model.attn_implementation, as in Foundry."
            warnings.warn(message, stacklevel=1)
        return self

    @model_validator(mode="after")
    def _known_dtype(self) -> Self:
        asked = self._dtype_override()
        if asked and asked not in DTYPE_NAMES:
            raise ValueError(
                f"config_overrides.torch_dtype must be float32, bfloat16 or float16, not {asked}."
            )
        if asked and DTYPE_NAMES[asked] != self.weights_dtype:
            warnings.warn(
                f"The weights are {self.weights_dtype}: as in Foundry, model.config_overrides.torch_dtype "
                "applies only to weights that aren't pretrained, and model.master_weights_dtype wins.",
                stacklevel=1,
            )
        return self

    def _dtype_override(self) -> str | None:
        overrides = self.config_overrides or {}
        asked = overrides.get("torch_dtype") or overrides.get("dtype")
        return str(asked).removeprefix("torch.") if asked else None

    @property
    def weights_dtype(self) -> str:
        """The name of a torch dtype."""
        override = None if self.loads_weights else self._dtype_override()
        return DTYPE_NAMES[self.master_weights_dtype or override or "float32"]

    @property
    def attention(self) -> str:
        """The backend that the three spellings ask for, as a value of `flash_attn`."""
        if self.use_flash_attention_2:
            return "fa2"
        if self.attn_implementation and self.attn_implementation != "auto":
            return _ATTENTION_NAMES[self.attn_implementation]
        return _ATTENTION_NAMES[self.flash_attn]

    @property
    def loads_weights(self) -> bool:
        return self.pretrained_model_name_or_path is not None and self.pretrained is not False

    @property
    def builds_published_model(self) -> bool:
        """Whether `from_pretrained` on the path gives the same function, before LoRA and added tokens."""
        changed = [key for key in self.config_overrides or {} if not _NO_EFFECT_ON_LOGITS.search(key)]
        return self.loads_weights and not changed and not self.adapt_from

    @property
    def state_dict_is_adapter_only(self) -> bool:
        """`should_save_peft_only` for a plain Composer Trainer, under which it defaults to true."""
        return self.should_save_peft_only or "should_save_peft_only" not in self.model_fields_set

    @property
    def hub_token(self) -> bool | str | None:
        """False would hide the user's login from the hub; None uses it where there is one."""
        return self.use_auth_token or None

    @classmethod
    def parse(cls, options: Mapping[str, object]) -> Self:
        """Validate the options, reporting every mistake in one ConfigError."""
        return validate_or_raise(cls, dict(options), ("model",))
