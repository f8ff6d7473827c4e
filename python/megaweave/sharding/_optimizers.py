"""Makes an optimizer's state for a shard a shard too, wherever it came from.

What an optimizer derives from a parameter is one already. What it has loaded, or made before the
model was sharded, may be whole, another rank's, or a part without a label.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from megaweave.sharding._tensor import ExpertShard, own_part

# On a shard that files hold with other axes: what can `write` a whole tensor so, and `read` it.
STORED_FORM = "_megaweave_stored_form"


def sharded_state(optimizer: Optimizer) -> Iterator[tuple[ExpertShard, dict[str, Any], str]]:
    """The sharded parameter, its state and a key, for each tensor there that is not a scalar."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, ExpertShard):
                state = optimizer.state.get(parameter, {})
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.dim():
                        yield parameter, state, key


def _shard_state(optimizer: Optimizer, *_: object) -> None:
    for parameter, state, key in sharded_state(optimizer):
        value, share = state[key], parameter._share
        name = f"the optimizer's {key}"
        if value.dim() != parameter.dim() and value.numel() == parameter.numel():
            value = form.read(value) if (form := vars(parameter).get(STORED_FORM)) else value
        if isinstance(value, ExpertShard):
            if value._share != share:
                state[key] = ExpertShard(own_part(value, share, name), share)
        # One row may be a statistic over all experts.
        elif value.shape == parameter.shape or (
            value.shape == parameter._local.shape and len(value) != 1
        ):
            state[key] = ExpertShard(own_part(value, share, name).clone(), share)


register_optimizer_step_pre_hook(_shard_state)
