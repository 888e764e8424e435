"""The bytes of a weight file, as it was when its header was read.

They are copied and never mapped: a mapping of a file that someone cuts short ends the process with SIGBUS.
"""

import io
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seamline.checkpoint.stamps import Stamp, changed_error
from seamline.errors import CheckpointError


class WeightFile:
    """It is open only during a read, unless `keep_open` was called. A checkpoint may have hundreds of files."""

    def __init__(self, path: Path, stamp: Stamp) -> None:
        self.path = path
        self._stamp = stamp
        self._open_file: io.FileIO | None = None

    def keep_open(self) -> None:
        """Reads then give the same bytes even after the path has been deleted, or replaced by another file."""
        if self._open_file is None:
            with self._explain_failures():
                self._open_file = io.FileIO(self.path)
            weakref.finalize(self, self._open_file.close)

    def read_into(self, buffer: memoryview, offset_bytes: int) -> None:
        """Fill the buffer, or raise CheckpointError. Any number of threads may read at once."""
        with self._explain_failures(), self._opened() as file:
            while buffer:
                count = os.preadv(file.fileno(), [buffer], offset_bytes)
                if not count:
                    raise changed_error(self.path)
                buffer = buffer[count:]
                offset_bytes += count
            if not self._is_unchanged(os.fstat(file.fileno())):
                raise changed_error(self.path)

    def _is_unchanged(self, status: os.stat_result) -> bool:
        stamp = Stamp.of(status)
        if self._open_file and status.st_nlink == 0:  # deleting a file changes its inode, but not its bytes
            stamp = stamp._replace(changed_ns=self._stamp.changed_ns)
        return stamp == self._stamp

    @contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        if self._open_file:
            yield self._open_file
        else:
            with io.FileIO(self.path) as file:
                yield file

    @contextmanager
    def _explain_failures(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise changed_error(self.path) from None
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.path}: {error.strerror}. Check the file and its disk.") from None
