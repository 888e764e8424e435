"""Rope's settings, gathered from wherever a version of transformers, or an override, has put them.

They lie in sections, one over the other. A later section replaces the scaling of those below it, but keeps their base.
A section may be nested by kind of layer.
"""

from collections.abc import Mapping
from typing import Any

from seamline.checkpoint.section import Section
from seamline.errors import CheckpointError

Json = dict[str, Any]

STORED = ("rope_parameters", "rope_scaling")
OVERRIDE = "overridden rope"
ORIGINAL = "original_max_position_embeddings"
SLIDING = "sliding_attention"

_BASE = ("rope_theta", "partial_rotary_factor", "rotary_dim", "mrope_section", "mrope_interleaved")
_UNWINDOWED = ("full_attention", "indexed_attention")


def gathered(config: Section) -> Json:
    """All settings in one flat object. It has a `rope_type`."""
    values = _base(config.values)
    for key in (*STORED, OVERRIDE):
        section = config.section(key)
        if kinds := _kinds(section):
            raise CheckpointError(
                f"Seamline does not implement rope settings by kind of layer ({key}.{kinds[0]}) for this model. "
                "Give one rope for all layers."
            )
        if section.values:
            values = _base(values) | section.values
    if "factor" in values and values.keys().isdisjoint(("rope_type", "type")):
        raise CheckpointError('The rope settings have a factor but no rope_type. Add one, such as "rope_type": "yarn".')
    values.setdefault("rope_type", values.pop("type", "default"))
    # Unlike the others, this key wins at the top level.
    values[ORIGINAL] = config.values.get(ORIGINAL, values.get(ORIGINAL))
    if values[ORIGINAL] is None and config.has("max_position_embeddings"):
        values[ORIGINAL] = config.size("max_position_embeddings")
    return values


def sections_of(config: Section, kind: str) -> Json:
    """The sections as one kind of layer sees them. A flat override is not for sliding layers, which see no further."""
    names = (kind,) if kind == SLIDING else (kind, *_UNWINDOWED)
    sections: Json = {}
    for key in STORED:
        if config.section(key).has(*names):
            sections[key] = config.section(key).section(*names).values
    override = config.section(OVERRIDE)
    if unknown := [name for name in _kinds(override) if name not in (SLIDING, *_UNWINDOWED)]:
        raise CheckpointError(f"The overridden rope names {unknown[0]}. Use {SLIDING} or {_UNWINDOWED[0]}.")
    if _kinds(override) or kind == SLIDING:
        sections[OVERRIDE] = override.section(*names).values
    return sections


def overridden_sections(stored: Section, changes: Mapping[str, Any]) -> Json:
    """The sections after the `changes`. The stored ones stay, since they may hold the base."""
    base = _base(Section(changes).values)
    sections: Json = {key: _rebased(stored.section(key), base) for key in STORED if stored.has(key)}
    if named := [key for key in STORED if key in changes]:
        given = [values for key in named if (values := Section(changes).section(key).values)]
        sections[OVERRIDE] = _base(given[0]) | given[-1] if given else {"rope_type": "default"}
        if ORIGINAL in sections[OVERRIDE] and ORIGINAL not in changes:
            sections[ORIGINAL] = None
    return sections


def _rebased(section: Section, base: Json) -> Json:
    if kinds := _kinds(section):
        return section.values | {kind: section.values[kind] | base for kind in kinds if kind != SLIDING}
    return section.values and section.values | base


def _base(values: Mapping[str, Any]) -> Json:
    return {key: values[key] for key in _BASE if key in values}


def _kinds(section: Section) -> list[str]:
    return [key for key, value in section.values.items() if isinstance(value, dict)]
