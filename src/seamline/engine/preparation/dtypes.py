"""Resolves `--dtype auto` and `--kv-cache-dtype auto` from the checkpoint's config."""

from dataclasses import replace

from seamline.checkpoint.config import Config
from seamline.engine.settings import Settings
from seamline.loading.precision import Precision


def precision_of(settings: Settings, config: Config) -> Precision:
    """A float16 checkpoint keeps its weights and cache in float16, and multiplies in float32."""
    model_dtype = config.dtype if settings.dtype == "auto" else settings.dtype
    cache_dtype = model_dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    matmul_dtype = "bfloat16" if model_dtype == "bfloat16" else "float32"
    return Precision(config.dtype, matmul_dtype, cache_dtype, settings.quantization, scheme=config.fp8)


def with_dtypes(settings: Settings, config: Config) -> Settings:
    """The settings without `auto` for a dtype. A draft then follows the model's checkpoint, and not its own."""
    precision = precision_of(settings, config)
    return replace(settings, dtype=precision.dtype, kv_cache_dtype=precision.cache)
