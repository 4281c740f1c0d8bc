"""From a name to a backbone."""

from functools import lru_cache

import torch

from coopkit.backbones.base import Backbone
from coopkit.backbones.cache import FeatureCache
from coopkit.backbones.library import LibraryBackbone, Loaded
from coopkit.backbones.sources import find_source
from coopkit.clip.architecture import OtherArchitecture
from coopkit.clip.model import KEPT_LOADED, load_clip
from coopkit.clip.sources import DEFAULT_BACKBONE


def load_backbone(
    name: str = DEFAULT_BACKBONE,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    truncate: bool = False,
    cache: FeatureCache | None = None,
) -> Backbone:
    """The backbone of that name, path or repository id. Calls that follow each other in one process share its weights.

    truncate: cut a text that is too long, rather than refuse it.
    cache: where a library's model keeps its text features, so that later runs need not load its text encoder.
    """
    try:
        clip = load_clip(name, device, dtype, truncate)
        clip.cache = cache
        return clip
    except OtherArchitecture as other:
        config = other.config
    return LibraryBackbone(name, _loaded(find_source(name, config), torch.device(device), dtype), truncate, cache)


_loaded = lru_cache(maxsize=KEPT_LOADED)(Loaded)
