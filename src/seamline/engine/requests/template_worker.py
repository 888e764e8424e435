"""A script that renders chat templates, one after another, within limits on time and memory.

Jinja's sandbox keeps a template from files and from Python's objects, but not from `10 ** 10 ** 10`, which no thread
can interrupt. A process can be ended. Its argument is the descriptor of a socket, on which each request and each
answer is JSON. Its standard input is a pipe that the parent holds open, and never writes to.
"""

import fcntl
import json
import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

TIME_LIMIT_SECONDS = 5
MEMORY_LIMIT_BYTES = 1 << 30
MAX_CHARACTERS = 1 << 26
MAX_ERROR_CHARACTERS = 2000
OUT_OF_MEMORY = 3  # an exit status


def _limit_memory() -> None:
    """To `MEMORY_LIMIT_BYTES` more than the process has now."""
    mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    mapped = mapped_pages * resource.getpagesize()
    inherited = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
    limit = min([mapped + MEMORY_LIMIT_BYTES, *inherited])
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _end_with_parent() -> None:
    """The kernel sends SIGKILL when the pipe closes. PR_SET_PDEATHSIG would do so when the parent's thread ends."""
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def _serve(connection: Connection) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    _limit_memory()
    while True:
        messages, template, variables = json.loads(connection.recv_bytes())
        signal.alarm(TIME_LIMIT_SECONDS)  # which ends this process
        try:
            texts = render_jinja_template([messages], chat_template=template, **variables)[0]
            text = texts[0]
            if len(text) > MAX_CHARACTERS:
                raise ValueError(f"it writes more than {MAX_CHARACTERS} characters")
            answer = {"text": text}
        except MemoryError:
            sys.exit(OUT_OF_MEMORY)
        except Exception as error:  # a template can raise nearly any kind
            answer = {"error": str(error)[:MAX_ERROR_CHARACTERS]}
        signal.alarm(0)
        connection.send_bytes(json.dumps(answer).encode())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that drains still needs it, and ends it afterwards
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    _end_with_parent()
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
