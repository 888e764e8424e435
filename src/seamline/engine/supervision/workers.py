"""What the engine's loop needs of its ranks, wherever they run."""

from abc import ABC, abstractmethod

from seamline.executor.descriptor import Reply, StepDescriptor


class Workers(ABC):
    """All ranks of all replicas, loaded and ready. A replica answers its steps in the order of their submission."""

    @abstractmethod
    def submit(self, replica: int, descriptor: StepDescriptor) -> None:
        """Queue a step. With up to `pp_size` of them in flight, the pipeline's parts work at once."""

    @abstractmethod
    def collect(self, timeout: float | None = None) -> tuple[int, list[Reply]] | None:
        """A replica and the answers of its oldest step, or None after `timeout` seconds.

        Raises EngineError, naming the rank and the cause, if a rank has died or a step has outlasted the watchdog.
        """

    def tick_watchdog(self, seconds: float) -> None:
        """Raise that EngineError if a step that holds up `collect` is stuck. A second thread asks every `seconds`."""
        return None

    @abstractmethod
    def check(self) -> None:
        """Raise that EngineError now if a rank has died. For an engine with nothing in flight."""

    @abstractmethod
    def close(self, fault: BaseException | None = None) -> None:
        """Leave no process and no segment, and tell other hosts of any `fault`. Safe to call twice, from any thread."""
