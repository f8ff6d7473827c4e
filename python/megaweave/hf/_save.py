"""What a sharded model in a pickle of version 0.1.0 has as its save_pretrained."""

from typing import Any

from ..sharding._modules import find_shards


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    find_shards(model)
    type(model).save_pretrained(model, *args, **kwargs)
