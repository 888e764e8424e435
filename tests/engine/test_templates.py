"""A chat template is a stranger's program. One that runs away fails its own request, and leaves nothing behind."""

import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context

import psutil
import pytest

from seamline.engine.requests import template_worker
from seamline.engine.requests.template_renderer import TemplateRenderer
from seamline.errors import EngineError, InputError
from seamline.vision.cancellation import abandoned_on_exit

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Hi"}]
ECHO = "{{ messages[0].content }}"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
PATIENCE = 60  # seconds; it only keeps a broken build from hanging the suite


def workers_of(process):
    return [child for child in process.children() if template_worker.__file__ in child.cmdline()]


def until_busy(worker):
    spent, deadline = worker.cpu_times().user, time.monotonic() + PATIENCE
    while worker.cpu_times().user < spent + 0.05:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def started():
    """A renderer that has rendered, and its one worker."""
    others, renderer = workers_of(psutil.Process()), TemplateRenderer()
    assert renderer.render(CHAT, ECHO, {}) == "Hi"
    [worker] = set(workers_of(psutil.Process())) - set(others)
    yield renderer, worker
    renderer.close()


def test_a_template_that_loops_is_refused_at_the_limit_and_holds_up_no_other(started):
    renderer, worker = started
    with ThreadPoolExecutor(1) as threads:
        looping = threads.submit(renderer.render, CHAT, LOOP, {})
        until_busy(worker)
        worker.suspend()  # so the other chat cannot have waited for it
        assert renderer.render(CHAT, ECHO, {}) == "Hi"
        worker.resume()
        with pytest.raises(InputError, match="takes more than 5 seconds"):
            looping.result(PATIENCE)
    assert not worker.is_running()
    with pytest.raises(InputError, match="needs more than 1 GiB"):
        renderer.render(CHAT, "{{ messages[0].content * 2000000000 }}", {})


@pytest.mark.parametrize(("leaver", "error"), [("client", CancelledError), ("engine", EngineError)])
def test_a_template_that_loops_ends_with_its_client_or_its_engine(leaver, error, started):
    renderer, worker = started
    with ThreadPoolExecutor(1) as threads:
        with abandoned_on_exit():
            looping = threads.submit(copy_context().run, renderer.render, CHAT, LOOP, {})
            until_busy(worker)
            if leaver == "engine":
                renderer.close()
        assert isinstance(looping.exception(PATIENCE), error)
    assert not worker.is_running()


def test_a_template_that_loops_does_not_outlive_a_script_that_is_terminated():
    script = (
        "from seamline.engine.requests.template_renderer import TemplateRenderer;"
        f"renderer = TemplateRenderer(); print(renderer.render({CHAT}, {ECHO!r}, {{}}), flush=True);"
        f"renderer.render({CHAT}, {LOOP!r}, {{}})"
    )
    with psutil.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as front:
        assert front.stdout.readline() == b"Hi\n"
        [worker] = workers_of(front)
        until_busy(worker)
        front.send_signal(signal.SIGTERM)
    deadline = time.monotonic() + PATIENCE
    with suppress(psutil.NoSuchProcess):
        spent = worker.cpu_times().user
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert worker.cpu_times().user < spent + 0.5
            assert time.monotonic() < deadline
            time.sleep(0.01)
