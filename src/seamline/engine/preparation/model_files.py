"""Finds the files that the flags name: the model's, the tokenizer's and the draft's. Hub ids are downloaded."""

from collections.abc import Callable
from pathlib import Path

from seamline.checkpoint.config import Config
from seamline.checkpoint.locate import locate, locate_tokenizer
from seamline.engine.settings import Settings
from seamline.errors import InputError


def read_config(settings: Settings) -> Config:
    """The model's config, with its overrides. Nothing else is downloaded."""
    path = locate(
        settings.model_path,
        weights=False,
        revision=settings.locations.revision,
        download_dir=settings.locations.download_dir,
    )
    return Config.read(path, settings.json_model_override_args)


def find_model(
    settings: Settings, progress: Callable[[int, int], None] | None, before_weights: Callable[[Path], object]
) -> Path:
    """`before_weights` gets the path of the config or header before any weight is downloaded, and may refuse it."""
    return locate(
        settings.model_path,
        settings.reads_weights,
        progress,
        before_weights=before_weights,
        revision=settings.locations.revision,
        download_dir=settings.locations.download_dir,
    )


def find_tokenizer(settings: Settings) -> Path | None:
    """The files of --tokenizer-path, or None where the model's own tokenizer is meant."""
    path = settings.locations.tokenizer_path
    if path is None or path == settings.model_path:
        return None
    if settings.node_rank > 0:  # only host 0 handles text, so the others need not have the files
        return None
    return locate_tokenizer(path, download_dir=settings.locations.download_dir)


def find_draft(settings: Settings) -> Path | None:
    """The checkpoint of the draft model, or None if there is no draft or it lies in the model's own checkpoint."""
    path = settings.speculative_draft_model_path
    if settings.speculative_algorithm == "NEXTN":
        if path not in (None, settings.model_path):
            raise InputError(
                "NEXTN drafts come from the model's own checkpoint. Leave out --speculative-draft-model-path."
            )
        return None
    if not path:
        return None
    return locate(path, settings.reads_weights, download_dir=settings.locations.download_dir)
