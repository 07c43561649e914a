"""convert: which of a model's modules are replaced, and what the new ones inherit."""

from __future__ import annotations

import logging
import sys
import warnings
from collections import Counter, OrderedDict
from collections.abc import Collection

import torch

from xpu.nn.exact_linear import ExactLinear
from xpu.nn.layers import Activation, Norm, exact_twin
from xpu.nn.linear import Linear, float_matrix

_log = logging.getLogger("xpu.nn")

_OUTPUT = "lm_head"
# Their forward passes compute with a child's `.weight` instead of calling it.
_READERS_OF_WEIGHTS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)
# These round nothing, or are xpu's already.
_EXACT = (
    *(torch.nn.Embedding, torch.nn.Dropout, torch.nn.Identity, torch.nn.ReLU),
    *(Linear, ExactLinear, Activation, Norm),
)


def convert(
    model: torch.nn.Module,
    skip: Collection[str] | None = None,
    *,
    exact: bool = False,
    bits: int = 8,
) -> torch.nn.Module:
    """Replace each linear layer of a model with a quantized one, in place.

    With `exact`, weights are rotated and may have 4 `bits`. Norms, activations and a transformers
    model's attention then run on xpu too, so that a row does not depend on its batch.

    `skip` names modules, or those that hold them, by their dotted path or any stretch of it. By
    default it is "lm_head", or with `exact` nothing. What stays in torch is logged to "xpu.nn" at
    the level INFO.
    """
    _check(model, exact, bits)
    modules = list(model.named_modules(remove_duplicate=False))[1:]
    names = [skip] if isinstance(skip, str) else list(skip or ())
    for name in names:
        if not any(_names([name], path) for path, _ in modules):
            warnings.warn(f"skip has {name!r}, but no module has that name", stacklevel=2)
    names += [_OUTPUT] * (skip is None and not exact)
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    made: dict[torch.nn.Module, torch.nn.Module | None] = {}
    replacements = []
    for path, module in modules:
        is_linear = float_matrix(module) is not None
        is_leaf = not any(True for _ in module.children())
        if not (is_linear or (exact and is_leaf)) or isinstance(module, _EXACT):
            continue
        parent = model.get_submodule(path.rpartition(".")[0])
        is_tied = is_linear and uses[id(module.weight)] > 1
        reasons = {
            "skip names it": _names(names, path),
            "its parent reads its weight": isinstance(parent, _READERS_OF_WEIGHTS),
            f"it is a {type(module).__name__}": torch.nn.Linear in type(module).__mro__[1:],
            "its weight is tied": is_tied and not exact,
            "its forward was replaced": _has_own_forward(module),
        }
        reason = next((text for text, holds in reasons.items() if holds), None)
        if not reason and module not in made:
            if not is_linear:
                made[module] = exact_twin(module)
            elif exact:  # An output layer loses the most in 4 bits.
                made[module] = ExactLinear(
                    module, 8 if is_tied or _names([_OUTPUT], path) else bits
                )
            else:
                made[module] = Linear.from_float(module)
        if reason or made[module] is None:
            reason = reason or f"no op of xpu does the work of a {type(module).__name__}"
            _log.info("%s stays in floats, because %s", path, reason)
        else:
            replacements.append((path, module))

    if not any(isinstance(each, Linear | ExactLinear) for each in made.values()):
        warnings.warn(
            f"no linear layer of this {type(model).__name__} was converted; "
            'the log "xpu.nn" names, at the level INFO, each one that stayed',
            stacklevel=2,
        )
    # Only now, so that an error leaves the model whole.
    for path, module in replacements:
        parent_path, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent_path), name, _heir(module, made[module]))
    if replacements and "transformers.modeling_utils" in sys.modules:
        from xpu.nn import pretrained

        pretrained.adapt(model, exact)
    return model


def _check(model: object, exact: object, bits: object) -> None:
    if not isinstance(model, torch.nn.Module) or float_matrix(model) is not None:
        raise TypeError(
            f"model must be a torch.nn.Module that holds layers, not {type(model).__name__}; "
            "for a single layer, use xpu.nn.Linear.from_float"
        )
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, not {type(exact).__name__}")
    if bits not in ((8, 4) if exact else (8,)):
        raise ValueError(f"bits is {bits!r}; it must be 8, or with exact=True, 8 or 4")


def _names(names: Collection[str], path: str) -> bool:
    return any(f".{name}." in f".{path}." for name in names)


def _has_own_forward(module: torch.nn.Module) -> bool:
    """accelerate's only moves the input, as the parent's does, unless weights are offloaded."""
    only_moves = hasattr(module, "_hf_hook") and not any(p.is_meta for p in module.parameters())
    return "forward" in vars(module) and not only_moves


def _heir(old: torch.nn.Module, new: torch.nn.Module) -> torch.nn.Module:
    """It takes the attributes, and the very dicts of hooks, so that their handles still work."""
    for name, value in vars(old).items():
        if name.startswith("_forward_") or name == "training":
            vars(new)[name] = value
        elif not name.startswith("_") and not hasattr(new, name):
            setattr(new, name, value)
    if "weight" in vars(old):  # Pruning and weight_norm compute it in a hook, whose work is done.
        new._forward_pre_hooks = OrderedDict(
            (key, hook)
            for key, hook in old._forward_pre_hooks.items()
            if not type(hook).__module__.startswith("torch.nn.utils")
        )
    return new
