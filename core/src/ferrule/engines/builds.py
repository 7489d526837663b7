"""Builds an engine, or loads it from the cache on disk."""

from __future__ import annotations

import contextlib
import json
import logging
from typing import Any

from ferrule.engines.models import SegmentModel
from ferrule.providers import EngineProvider, NodesRefused, cache
from ferrule.providers.selection import OpenProvider

logger = logging.getLogger("ferrule")

MAX_CACHE_BYTES = 8 << 30  # For each provider.


def engine_for(entry: OpenProvider, model: SegmentModel, *, may_store: bool) -> tuple[Any, str]:
    """With "built" or "cached". A `NodesRefused` names the user's nodes, and is cached as an engine is."""
    provider = entry.provider
    assert isinstance(provider, EngineProvider)
    can_save = may_store and type(provider).save is not EngineProvider.save
    folder = cache.cache_folder(entry.name, provider.cache_dir) if can_save else None
    if folder is None:
        return _built(provider, model), "built"
    settings = provider.settings
    key = model.digest(entry.manifest.version, provider.version, sorted(settings.options.items()), settings.threads)
    if (data := cache.read(folder, key)) is not None:
        try:
            return provider.load(data), "cached"
        except Exception as error:
            logger.info("the provider '%s' cannot load a cached engine, and builds it again: %r", entry.name, error)
    if (data := cache.read(folder, f"{key}-refused")) is not None:
        raise NodesRefused(json.loads(data))
    try:
        engine = _built(provider, model)
    except NodesRefused as refusal:
        cache.write(folder, f"{key}-refused", json.dumps(refusal.reasons).encode(), MAX_CACHE_BYTES)
        raise
    try:
        data = provider.save(engine)
    except Exception as error:
        logger.info("the provider '%s' cannot save an engine: %r", entry.name, error)
    if data is not None:
        cache.write(folder, key, data, MAX_CACHE_BYTES)
    return engine, "built"


def _built(provider: EngineProvider, model: SegmentModel) -> Any:
    with contextlib.closing(model):
        try:
            return provider.build(model)
        except NodesRefused as refusal:
            reasons = refusal.reasons.items()
            named = {origin: str(why) for name, why in reasons for origin in model.origins.get(name, (name,))}
            raise NodesRefused(named) from refusal
