"""From the engine's flags to a question for the cost model."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any

from seamline.advice.hardware import Hardware, load_hardware
from seamline.advice.local import measure_local
from seamline.advice.search import Question, least_ranks, with_listed_sizes
from seamline.advice.serving import Limits, Workload
from seamline.advice.shard_sizes import ShardSizes
from seamline.advice.stored import as_stored
from seamline.checkpoint.config import Config
from seamline.engine.preparation.cgroups import available_bytes
from seamline.engine.preparation.cores import Machine
from seamline.engine.preparation.devices import TRITON_CAPABILITY, check_device
from seamline.engine.preparation.draft_and_adapter_memory import left_out
from seamline.engine.preparation.memory import precision_of
from seamline.engine.preparation.model_files import read_config
from seamline.engine.settings import Settings, resolve_synonyms
from seamline.errors import InputError
from seamline.flags import flag_names
from seamline.models.registry import describe
from seamline.planning.layout import Layout
from seamline.planning.shards import divisors


@dataclass(frozen=True)
class SearchSpec:
    settings: Settings  # with the default layout
    config: Config
    question: Question
    rank_counts: list[int]  # what to try if the user names none
    notes: list[str]
    runnable: bool  # whether the engine can run what is costed


def search_spec(
    model: str | os.PathLike[str],
    flags: dict[str, Any],
    hardware: str,
    lengths: dict[str, int],
    stored: str | None = None,
) -> SearchSpec:
    """`flags` and the workload's `lengths` hold only what was given. The layout flags among them are pinned.

    With `stored`, it is about a checkpoint of this model that was quantised to that format.
    """
    flags = resolve_synonyms(flags)
    pins = with_listed_sizes({name: flags.pop(name) for name in flag_names(Layout) if name in flags})
    settings, least, workload = Settings.from_flags(model, **flags), least_ranks(pins), Workload(**lengths)
    profile = None if hardware == "local" else load_hardware(hardware)
    config = read_config(settings)
    decoder = describe(config)

    # A quantised config often names no dtype, which elsewhere means float32.
    half = profile and (stored or config.quantization) and settings.dtype == "auto" and config.dtype == "float32"
    settings = replace(settings, dtype="bfloat16") if half else settings
    precision, notes = as_stored(precision_of(settings, config), config, stored)
    context = settings.context_length or decoder.context_length
    shortened = {"input_len": max(1, context // 2), "output_len": max(1, context // 4)}
    defaults = {name: min(most, getattr(workload, name)) for name, most in shortened.items()}
    workload = replace(workload, **defaults | lengths)
    if workload.input_len + workload.output_len > context:
        notes.append(f"A request of this workload is longer than the model's context of {context:,} tokens.")

    usual = [profile.devices_per_host] if profile else divisors(settings.threads or Machine.detect().usable)
    counts = [count for count in usual if count % least == 0 and "tp_size" not in pins] or [least]
    limits = Limits(**{entry.name: flags.get(entry.name) for entry in fields(Limits)})
    profile = profile or _this_machine(settings, precision.dtype)
    question = Question(ShardSizes(decoder, precision), profile, workload, limits, pins, settings.numerics)
    obstacles = _obstacles(settings, config, profile, stored)
    return SearchSpec(settings, config, question, counts, [*obstacles, *notes, *left_out(settings)], not obstacles)


def on_its_device(spec: SearchSpec) -> SearchSpec:
    """The same, with the `--device` of its hardware. Refuses flags that cannot run there."""
    settings, hardware = spec.settings, spec.question.hardware
    if settings.device not in ("auto", hardware.device):
        raise InputError(
            f"--device {settings.device} is not the device of {hardware.name}, which is {hardware.device}. "
            "Leave --device out, or choose another --hardware."
        )
    try:
        check_device(settings, hardware.device)
    except InputError as error:
        raise InputError(f"{error} For this machine's CPU, give --hardware local.") from None
    device = settings.device if hardware.device == "cpu" else hardware.device
    return replace(spec, settings=replace(settings, device=device))


def _obstacles(settings: Settings, config: Config, hardware: Hardware, stored: str | None) -> list[str]:
    """Why the engine could not run what is costed."""
    obstacles = []
    if config.unloadable and settings.load_format != "dummy":
        obstacles.append(config.unloadable)
    if stored:
        obstacles.append(f"Seamline cannot load or make {stored} weights, so it has no command to run these layouts.")
    if hardware.device == "cuda" and hardware.capability < TRITON_CAPABILITY:
        obstacles.append(
            f"Seamline's GPU kernels need sm_{TRITON_CAPABILITY}, and this card is sm_{hardware.capability}, "
            "so it has no command to run these layouts."
        )
    return obstacles


def _this_machine(settings: Settings, dtype: str) -> Hardware:
    (affinity,) = Machine.detect().affinities(1, settings.threads)
    return measure_local(affinity.threads, affinity.cores, dtype, available_bytes(), Settings.chunked_prefill_size)
