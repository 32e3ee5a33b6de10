"""Which parameters `optimizer.no_decay` spares. They are those that the `Trainer` of transformers spares."""

import re

from torch import nn

_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)", re.IGNORECASE)


def find_biases_and_norms(model: nn.Module) -> frozenset[str]:
    """Return the names of the parameters that lie in an `nn.LayerNorm`, or are named like a bias or a norm."""
    names = {name for name, _ in model.named_parameters() if _BIAS_OR_NORM.search(name)}
    for module_name, module in model.named_modules():
        if isinstance(module, nn.LayerNorm):
            names.update(name for name, _ in module.named_parameters(module_name))
    return frozenset(names)
