"""Tensor parallelism: each rank computes some of the heads, the MLP's width and the vocabulary."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from foundry_ext.errors import ConfigError
from foundry_ext.models.description import describe
from foundry_ext.models.structure import split_style
from foundry_ext.parallel import collectives
from foundry_ext.parallel import tensor_layers as layers
from foundry_ext.parallel.collectives import to_compute_type
from foundry_ext.parallel.sequence import Arguments, Keywords, SequenceSplit

# Attention layers that reshape by these attributes must see this rank's share.
_HEAD_ATTRIBUTES = ("n_heads", "inner_dim")
_PLAIN_LORA = re.compile(r"base_layer\.(weight|bias)|lora_[AB]\.[^.]+\.weight")


class TensorParallel:
    """Splits a model as its `tensor_plan` says, and knows which gradients then need adding up.

    A region is a module that holds planned layers: an attention layer or an MLP.

    Args:
        mesh: The ranks that share the work, along one axis.
    """

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        # Named by owner, since sharding replaces the Parameter objects.
        self._partial: list[tuple[nn.Module, str]] = []

    def partial_parameters(self) -> list[nn.Parameter]:
        """Replicated parameters that act on split activations, so that their gradients must be summed."""
        return [owner.get_parameter(name) for owner, name in self._partial]

    def split_block(self, model: nn.Module, block: nn.Module, tokens: SequenceSplit | None) -> None:
        """With `tokens`, each rank holds only its own tokens outside the attention and the MLP."""
        regions = _regions(model, block)
        if tokens:
            self.split_norms(*(child for name, child in block.named_children() if name not in regions))
        for region_name, styles in regions.items():
            region = block.get_submodule(region_name)
            hooks = _RegionHooks(self._mesh, tokens, has_dropout=_has_dropout(region))
            if tokens:
                region.register_forward_pre_hook(hooks.gather_tokens, with_kwargs=True)
            for name, style in styles.items():
                layer = region.get_submodule(name)
                if isinstance(layer, nn.Embedding):
                    layer.weight = layers.split_parameter(layer.weight, 1, self._mesh)
                    layers.compute_as(layer, layers.ColumnEmbedding)
                elif style == "colwise":
                    self._split_outputs(layer)
                    layer.register_forward_pre_hook(hooks.enter)
                else:
                    self._split_inputs(layer)
                    layer.register_forward_hook(hooks.leave)
            region.register_forward_hook(hooks.close, always_call=True)
            self._adjust_region(region, styles)

    def split_norms(self, *norms: nn.Module) -> None:
        """Have these norms' gradients added up, since each rank applies them to its own tokens only."""
        self._partial += [(norm, name) for norm in norms for name, _ in norm.named_parameters()]

    def split_vocabulary(self, model: Any) -> None:
        """Split the embeddings and the head by token, keeping ties. Those with LoRA adapters stay whole."""
        ends = (model.hf_model.get_input_embeddings(), model.hf_model.get_output_embeddings())
        weights = {end.weight for end in ends if isinstance(end, nn.Embedding | nn.Linear)}
        weights.discard(None)  # a head that another pipeline stage holds
        for module in model.modules():
            if hasattr(module, "base_layer") or hasattr(module, "modules_to_save"):
                weights -= set(module.parameters())
        parts = {weight: layers.split_parameter(weight, 0, self._mesh) for weight in weights}
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight in parts:
                layers.compute_as(module, layers.VocabularyEmbedding)
            elif isinstance(module, nn.Linear) and module.weight in parts:
                layers.compute_as(module, layers.VocabularyHead)
                if module.bias is not None:
                    module.bias = layers.split_parameter(module.bias, 0, self._mesh)
            else:
                continue
            module.weight = parts[module.weight]

    def _split_outputs(self, layer: Any) -> None:
        for linear in (_base(layer), *getattr(layer, "lora_B", {}).values()):
            for name, parameter in list(linear.named_parameters()):
                setattr(linear, name, layers.split_parameter(parameter, 0, self._mesh))
            layers.compute_as(linear, layers.ColumnLinear)
        self._partial += [(linear, "weight") for linear in getattr(layer, "lora_A", {}).values()]

    def _split_inputs(self, layer: Any) -> None:
        for linear in (_base(layer), *getattr(layer, "lora_A", {}).values()):
            linear.weight = layers.split_parameter(linear.weight, 1, self._mesh)
            layers.compute_as(linear, layers.RowLinear)
            if linear.bias is not None:
                self._partial.append((linear, "bias"))
        self._partial += [(linear, "weight") for linear in getattr(layer, "lora_B", {}).values()]

    def _adjust_region(self, region: nn.Module, styles: Mapping[str, str]) -> None:
        for attribute in _HEAD_ATTRIBUTES:
            if hasattr(region, attribute):
                setattr(region, attribute, getattr(region, attribute) // self._mesh.size())
        # Another layer here that isn't as wide as the model, such as a q/k norm, sees only this rank's heads.
        exit_name = next(name for name, style in styles.items() if style == "rowwise")
        width = _base(region.get_submodule(exit_name)).out_features
        for child_name, child in region.named_children():
            if child_name not in styles and next(child.children(), None) is None:
                is_by_head = child_name in ("q_norm", "k_norm")  # even if a head is as wide as the model
                for name, value in child.named_parameters():
                    if is_by_head or width not in value.shape:
                        self._partial.append((child, name))


class _RegionHooks:
    """Mark where ranks hold different data: from a layer's colwise projections to its rowwise one."""

    def __init__(self, mesh: DeviceMesh, tokens: SequenceSplit | None, *, has_dropout: bool) -> None:
        self._tokens = tokens
        self._group = mesh.get_group()
        self._rank = mesh.get_local_rank()
        self._has_dropout = has_dropout
        self._last_input: tuple[Tensor, Tensor] | None = None
        self._shared_rng: tuple[torch.Generator, Tensor] | None = None

    def gather_tokens(
        self, region: nn.Module, args: Arguments, kwargs: Keywords
    ) -> tuple[Arguments, Keywords] | None:
        """Gathers before the region and not its projections, as attention takes its length from its input."""
        if not self._splits_tokens():
            return None
        whole = collectives.gather(to_compute_type(args[0] if args else kwargs["hidden_states"]), self._group)
        return ((whole, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": whole})

    def enter(self, layer: nn.Module, args: Arguments) -> Arguments:
        given, *others = args
        if self._has_dropout:
            self._use_rank_rng(given.device)
        if self._splits_tokens():
            return args
        if torch.compiler.is_compiling():  # A checkpointed graph may not change outside objects.
            return (collectives.copy_to_ranks(to_compute_type(given), self._group), *others)
        # q, k and v read one tensor, so one all-reduce serves the three gradients.
        if self._last_input is None or self._last_input[0] is not given:
            self._last_input = (given, collectives.copy_to_ranks(to_compute_type(given), self._group))
        return (self._last_input[1], *others)

    def leave(self, layer: nn.Module, args: Arguments, output: Tensor) -> Tensor:
        self.close()
        if self._splits_tokens():
            return collectives.reduce_scatter(output, self._group)
        return collectives.reduce_from_ranks(output, self._group)

    def _splits_tokens(self) -> bool:
        return self._tokens is not None and self._tokens.is_active

    def close(self, *hook_arguments: object) -> None:
        """Also runs when recomputation stops early, which it does by raising."""
        if self._has_dropout:
            self._restore_shared_rng()
        if not torch.compiler.is_compiling():
            self._last_input = None

    @torch.compiler.disable
    def _use_rank_rng(self, device: torch.device) -> None:
        """Tensor ranks share one random stream, which would drop the same positions in each rank's heads."""
        if self._shared_rng is None:
            seed = int(torch.randint(2**31, ()))
            generators = torch.cuda.default_generators
            generator = generators[device.index] if device.type == "cuda" else torch.default_generator
            self._shared_rng = (generator, generator.get_state())
            generator.manual_seed(seed + self._rank)

    @torch.compiler.disable
    def _restore_shared_rng(self) -> None:
        if self._shared_rng is not None:
            generator, state = self._shared_rng
            generator.set_state(state)
            self._shared_rng = None


def _regions(model: nn.Module, block: nn.Module) -> dict[str, dict[str, str]]:
    """The block's planned layers and their styles, by the name of the module that holds them."""
    owner = type(model).__name__
    plan = describe(model).tensor_plan
    regions: dict[str, dict[str, str]] = {}
    for name, layer in block.named_modules():
        style = split_style(name, plan)
        if style is not None:
            _check_splittable(f"{owner}'s layer '{name}'", layer, style)
            region, _, child = name.rpartition(".")
            regions.setdefault(region, {})[child] = style
    if not regions:
        raise ConfigError(
            f"parallelism.tensor needs a tensor_plan that names layers in the model's blocks, and {owner} "
            "has none. Set parallelism.tensor to 1; replicate and shard work with any model."
        )
    for region, styles in regions.items():
        if set(styles.values()) != {"colwise", "rowwise"}:
            raise ConfigError(
                f"{owner}.tensor_plan must give '{region or type(block).__name__}' both colwise layers and "
                f"the rowwise layer that follows them, but gives it {styles}."
            )
    return regions


def _check_splittable(described: str, layer: nn.Module, style: str) -> None:
    if style not in ("colwise", "rowwise"):
        raise ConfigError(f"The tensor_plan gives {described} the style '{style}'. Use colwise or rowwise.")
    if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Embedding) and style == "colwise"):
        return
    names = [name for name, _ in layer.named_parameters()]
    if isinstance(_base(layer), nn.Linear) and all(_PLAIN_LORA.fullmatch(name) for name in names):
        return
    raise ConfigError(
        f"parallelism.tensor splits linear layers, with or without plain LoRA, but {described} is a "
        f"{type(layer).__name__} holding {', '.join(names)}. Change peft_config (no DoRA, lora_bias or "
        "modules_to_save there), or set parallelism.tensor to 1."
    )


def _base(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def _has_dropout(region: nn.Module) -> bool:
    rates = [part.p for part in region.modules() if isinstance(part, nn.Dropout)]
    rates += [value for name, value in vars(region).items() if "drop" in name and isinstance(value, float)]
    return any(rates)
