"""Resolves `--dtype auto` and `--kv-cache-dtype auto` from the checkpoint's config."""

from dataclasses import replace

from seamline.checkpoint.config import Config
from seamline.engine.settings import Settings
from seamline.loading.precision import Precision


def precision_of(settings: Settings, config: Config) -> Precision:
    """A float16 checkpoint keeps its weights and cache in float16, and multiplies in float32.

    If it is quantised to integers, it is meant to be fast, and its inputs may be rounded as under bfloat16.
    """
    model_dtype = config.dtype if settings.dtype == "auto" else settings.dtype
    cache_dtype = model_dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    has_integers = config.has_integer_weights
    rounds_inputs = model_dtype == "bfloat16" or (model_dtype == "float16" and has_integers)
    return Precision(
        config.dtype,
        "bfloat16" if rounds_inputs else "float32",
        cache_dtype,
        settings.quantization,
        scheme=config.scheme,
        keeps_floats=has_integers,
    )


def with_dtypes(settings: Settings, config: Config) -> Settings:
    """The settings without `auto` for a dtype. A draft then follows the model's checkpoint, and not its own."""
    precision = precision_of(settings, config)
    return replace(settings, dtype=precision.dtype, kv_cache_dtype=precision.cache)
