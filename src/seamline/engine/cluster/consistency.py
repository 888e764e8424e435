"""What hosts must have in common, as named facts, and the words for where they differ."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import seamline
from seamline.checkpoint.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, QUANT_CONFIG
from seamline.checkpoint.digest import digest_of_weights
from seamline.checkpoint.files import brief, read_json
from seamline.checkpoint.header import Stored, read_header
from seamline.checkpoint.index import stored_in
from seamline.engine.preparation.deployment import RankConfig
from seamline.engine.settings import Settings, adapter_paths
from seamline.flags import spelled

Facts = dict[str, str]

OWN_FLAGS = {"node_rank", "dist_init_addr", "threads", "trace"}  # each host's own affair
PATH_FLAGS = {"speculative_draft_model_path", "lora_paths"}  # what they point to must agree, wherever it lies
IDLE_KEYS = {"_name_or_path", "base_model_name_or_path", "transformers_version"}  # they tell only how it was saved
MOST_LINES = 12


def launch_facts(settings: Settings) -> Facts:
    """What is known before the model is looked for."""
    sources = sorted(Path(seamline.__file__).parent.rglob("*.py"))
    return {
        "Seamline's version": f"{version('seamline')} (source {_digest(map(Path.read_bytes, sources))})",
        "PyTorch's version": version("torch").partition("+")[0],
        "the names in --lora-paths": _shown(list(adapter_paths(settings))),
        **_flag_facts(settings),
    }


def model_facts(job: RankConfig) -> Facts:
    """The flags count again, now that each `auto` is resolved. The job's stamps tie the facts to what ranks load."""
    facts, real = _flag_facts(job.settings), job.settings.load_format != "dummy"
    with job.stamps.checked():
        for title, name in (("the model", job.folder), ("the draft", job.draft_folder)):
            if not name:
                continue
            facts |= _config_facts(title, Path(name, CONFIG))
            if Path(name, QUANT_CONFIG).exists():
                facts[f"{title}'s {QUANT_CONFIG}"] = _shown(read_json(Path(name, QUANT_CONFIG)))
            if real:
                facts |= _weight_facts(title, stored_in(Path(name)))
        for name, folder in zip(adapter_paths(job.settings), job.adapter_folders, strict=True):
            title = f"adapter {name}"
            facts |= _config_facts(title, Path(folder, ADAPTER_CONFIG))
            facts |= _weight_facts(title, read_header(Path(folder, ADAPTER_WEIGHTS)))
    return facts


def disagreement(hosts: Mapping[int, Facts]) -> str | None:
    lines = []
    for name in dict.fromkeys(name for facts in hosts.values() for name in facts):
        holders = defaultdict(list)
        for host, facts in sorted(hosts.items()):
            holders[facts.get(name, "absent")].append(str(host))
        if len(holders) > 1:
            sides = (f"{value} on host{'s' * (len(who) > 1)} {', '.join(who)}" for value, who in holders.items())
            lines.append(f"  {name}: {'; '.join(sides)}")
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"  and {len(lines) - MOST_LINES} more"]
    opening = "The hosts disagree. Start each with the same version, flags and model."
    return "\n".join([opening, *lines]) if lines else None


def _flag_facts(settings: Settings) -> Facts:
    return {
        spelled(entry.name): _shown(getattr(owner, entry.name))
        for owner in (settings.layout, settings)
        for entry in fields(owner)
        if "doc" in entry.metadata and entry.name not in OWN_FLAGS | PATH_FLAGS
    }


def _config_facts(title: str, path: Path) -> Facts:
    return {
        f"{key} in {title}'s config": _shown(value) for key, value in read_json(path).items() if key not in IDLE_KEYS
    }


def _weight_facts(title: str, tensors: Mapping[str, Stored]) -> Facts:
    """Neither depends on how the tensors are dealt to files. Two tunings of one model differ only in the second."""
    names = sorted(tensors)
    headers = _digest(f"{name} {tensors[name].dtype} {tensors[name].shape}\n".encode() for name in names)
    return {
        f"the names, types and shapes of {title}'s weights": f"{len(names)} tensors with digest {headers}",
        f"the values of {title}'s weights": f"digest {digest_of_weights(tensors)}",
    }


def _shown(value: object) -> str:
    """Short, and equal only for equal values. Neither the order of keys counts, nor 5 against 5.0."""
    text = json.dumps(json.loads(json.dumps(value), parse_float=_number), sort_keys=True, ensure_ascii=False)
    short = brief(json.loads(text))
    return text if short == text else f"{short} (digest {_digest([text.encode()])})"


def _number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:12]
