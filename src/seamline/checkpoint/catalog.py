"""A checkpoint's scheme and weights, each worked out once. A large MoE has 70,000 of them, which takes seconds."""

from dataclasses import dataclass
from functools import cached_property

from seamline.checkpoint.interface import Checkpoint
from seamline.checkpoint.schemes.config import Scheme, parse_rules
from seamline.checkpoint.schemes.rules import Rule
from seamline.checkpoint.section import Section
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.checkpoint.weights import Weight
from seamline.errors import CheckpointError


@dataclass
class _Named:
    """What depends on a map of names. A model and its draft layer each have one."""

    name_map: WeightNameMap
    scheme: Scheme | None
    views: dict[str, Weight] | None = None


class WeightCatalog:
    """A config shares one with all its changed copies. Making it reads nothing."""

    def __init__(self, config: Section, checkpoint: Checkpoint | None) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._named: list[_Named] = []

    @property
    def fault(self) -> str | None:
        """Why the `quantization_config` is of no scheme that can be loaded."""
        return self._rules if isinstance(self._rules, str) else None

    def scheme(self, name_map: WeightNameMap) -> Scheme | None:
        return self._under(name_map).scheme

    def views(self, name_map: WeightNameMap) -> dict[str, Weight]:
        """The weights under a map's names. Raises CheckpointError if the files cannot be read."""
        named = self._under(name_map)
        if named.views is None:
            named.views = name_map.views(self._checkpoint.weights(named.scheme) if self._checkpoint else {})
        return named.views

    def _under(self, name_map: WeightNameMap) -> _Named:
        for named in self._named:
            if named.name_map == name_map:
                return named
        scheme = None if isinstance(self._rules, str) else Scheme(self._rules, name_map)
        self._named.append(_Named(name_map, scheme))
        return self._named[-1]

    @cached_property
    def _rules(self) -> list[Rule] | str:
        try:
            return parse_rules(self._config.section("quantization_config"))
        except CheckpointError as error:
            return str(error)
