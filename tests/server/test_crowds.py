"""More clients than the usual limit of open files: each gets an answer, and so does /health."""

import http.client
import json
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import pytest

from seamline.server.connections import raise_file_limit
from tests.server.served import ENDLESS, KEY, PATIENCE_SECONDS, Served, until

pytestmark = pytest.mark.slow

CLIENTS = 1100
HEAD = f"POST {{}} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {{}}\r\n\r\n"


@contextmanager
def limited(model, ulimit):
    """One request runs at a time, so an endless one keeps all others open."""
    raise_file_limit()  # for the clients
    launcher = ["sh", "-c", f'ulimit {ulimit} && exec "$@"', "sh"]
    with Served(model, "--max-running-requests", 1, "--client-timeout", 600, launcher=launcher) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def capped(model):
    with limited(model, "-n 1024") as server:  # the hard limit too
        yield server


def request(path, body):
    data = json.dumps(body)
    return (HEAD.format(path, len(data)) + data).encode()


@contextmanager
def crowd(server, sent):
    """All connect before any sends."""
    address = ("127.0.0.1", urlsplit(server.url).port)
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(address, PATIENCE_SECONDS)) for _ in range(CLIENTS)]
        for client in clients:
            client.sendall(sent)
        yield clients
    until(lambda: server.metrics()["sglang:num_queue_reqs"] + server.metrics()["sglang:num_running_reqs"] == 0)


def status_of(client):
    with http.client.HTTPResponse(client) as reply:
        reply.begin()
        if reply.status == 429:
            assert (json.load(reply)["error"]["code"], reply.headers["Retry-After"]) == ("queue_full", "1")
        return reply.status


def is_healthy(server):
    """On a new connection, as a probe asks."""
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), PATIENCE_SECONDS) as probe:
        probe.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return status_of(probe) == 200


def test_a_soft_limit_of_open_files_turns_nobody_away(model):
    sent = request("/v1/completions", ENDLESS | {"stream": True})
    with limited(model, "-Sn 1024") as server, crowd(server, sent) as clients:
        assert Counter(map(status_of, clients)) == {200: CLIENTS}
        assert is_healthy(server)


def test_under_a_hard_limit_each_client_gets_200_or_429_from_a_fresh_server_and_a_warm_one(capped):
    """The chats need files of their own, for imports and for the processes of templates and grammars."""
    chat = {"messages": [{"role": "user", "content": "Hi"}], "regex": "a{9999}", "enable_thinking": False}
    short = request("/v1/completions", {"prompt": [5], "max_tokens": 1})
    for sent in (request("/v1/chat/completions", chat | {"stream": True}), short):
        with crowd(capped, sent) as clients:
            assert is_healthy(capped)
            statuses = Counter(map(status_of, clients))
            assert statuses.keys() <= {200, 429}
            assert statuses[200] > 500
            assert is_healthy(capped)


def test_clients_that_say_nothing_or_half_cannot_keep_a_probe_out(capped):
    whole = request("/v1/completions", {"prompt": [5], "max_tokens": 1})
    with crowd(capped, b"") as clients:
        assert is_healthy(capped)
        clients[0].sendall(whole)
        assert status_of(clients[0]) == 200
    with crowd(capped, whole[:-1]) as clients:
        assert is_healthy(capped)
        assert status_of(clients[0]) == 429
        clients[-1].sendall(whole[-1:])
        assert status_of(clients[-1]) == 200
