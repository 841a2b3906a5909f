"""Stored tensors under the names and shapes that transformers 5 gives them."""


def converted(model, locations, read):
    """Stored tensors under the model's names. Each fused one becomes a function that reads its parts."""
    import copy
    from functools import partial

    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(model)
    fusing = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renaming, result, parts = [rule for rule in rules if rule not in fusing], {}, {}

    def fuse(name):
        rule = copy.deepcopy(next(rule for rule in fusing if parts[name][0][1] in rule.source_patterns))
        for key, pattern in parts[name]:
            rule.add_tensor(name, key, pattern, partial(read, *locations[key]))
        value = rule.convert(name, model=model, config=model.config)[name]
        return value[0] if isinstance(value, list) else value

    for key in sorted(locations, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renaming, fusing)
        parts.setdefault(name, []).append((key, pattern))
        result[name] = locations[key] if pattern is None else (fuse, name)
    return result
