"""Soak a two-rank server with mixed, cancelled and malformed requests. Exits 1 if anything is amiss.

The cache and the queue are small, so that requests are preempted and refused too. The server runs in exact mode, so
each seeded request must give the text that it gave on the idle server, whatever else is going on.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai

from tests.server import puppet
from tests.server.served import WEATHER, Served, events

CACHE_TOKENS = 640
MAX_GROWTH = 0.02  # of resident memory, from the second fifth of the soak to the last
PREAMBLES = [letter * 120 for letter in "abc"]
QUIET = {"chat_template_kwargs": {"enable_thinking": False}}
MALFORMED = [
    b"{",
    b"[" * 5000,
    b'{"prompt": "\xff"}',
    b'{"prompt": [99999]}',
    b'{"prompt": "a", "n": 0}',
    b'{"prompt": "a", "max_tokens": 5000}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "stop": [[]]}',
    b'{"prompt": {"a": 1}}',
]


class Clients:
    """Each method makes one request, and fails unless what comes back is right."""

    def __init__(self, server):
        self._server = server
        self._known = [self._seeded(seed) for seed in range(16)]

    def seeded(self, rng):
        seed = rng.randrange(len(self._known))
        assert self._seeded(seed) == self._known[seed], "a seeded text changed"

    def streamed(self, rng):
        body = self._completion(rng) | {"stream": True, "n": 2, "echo": True, "logprobs": 2, "stop": ["ab", "OP"]}
        choices = [event["choices"][0] for event in events(self._post("/v1/completions", body))]
        assert sorted(choice["index"] for choice in choices if choice["finish_reason"]) == [0, 1]

    def batched(self, rng):
        params = {"max_new_tokens": rng.randint(1, 120), "ignore_eos": True}
        results = self._post("/generate", {"text": [self._prompt(rng)] * 2, "sampling_params": params}).json()
        assert [len(result["output_ids"]) for result in results] == [params["max_new_tokens"]] * 2

    def chat(self, rng):
        choice = self._server.chat(self._prompt(rng), **puppet.say("thinks")).choices[0]
        assert (choice.message.content, choice.message.reasoning_content) == ("Paris", "Hmm, so.")

    def tool(self, rng):
        (call,) = self._server.chat(tools=[WEATHER], tool_choice=WEATHER, **QUIET).choices[0].message.tool_calls
        assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")

    def regex(self, rng):
        digits = rng.randint(1, 8)
        text = self._server.complete(self._prompt(rng), regex=f"[0-9]{{{digits}}}").choices[0].text
        assert (len(text), text.isdecimal()) == (digits, True)

    def cancelled(self, rng):
        body = self._completion(rng) | {"max_tokens": 400, "ignore_eos": True, "stream": rng.random() < 0.5}
        with self._server.send(body):
            time.sleep(rng.uniform(0, 0.3))

    def half_sent(self, rng):
        with self._server.send({}, length=100):
            time.sleep(rng.uniform(0, 0.1))

    def malformed(self, rng):
        reply = self._server.http.post("/v1/completions", content=rng.choice(MALFORMED))
        assert reply.status_code in (400, 429), reply.text
        assert reply.json()["error"]["message"]

    def operator(self, rng):
        path = rng.choice(["/health", "/metrics", "/v1/models", "/server_info", "/flush_cache"])
        assert self._server.http.request("POST" if path == "/flush_cache" else "GET", path).status_code == 200

    def _seeded(self, seed):
        return self._server.complete(**self._completion(random.Random(seed)), seed=seed).choices[0].text

    def _completion(self, rng):
        return {"prompt": self._prompt(rng), "max_tokens": rng.randint(0, 40)}

    def _prompt(self, rng):
        return rng.choice(PREAMBLES) + rng.randbytes(rng.randint(1, 30)).hex()

    def _post(self, path, body):
        reply = self._server.http.post(path, json=body)
        if reply.status_code == 429:
            raise openai.RateLimitError(reply.text, response=reply, body=None)
        return reply.raise_for_status()


def soak(server, seconds, crowd, period):
    """Returns what is amiss."""
    clients, started = Clients(server), time.monotonic()
    kinds = [name for name in vars(Clients) if not name.startswith("_")]
    files, faults = server.family()[0].num_fds(), []

    def client(number):
        rng, outcomes = random.Random(number), Counter()
        while (now := time.monotonic() - started) < seconds:
            time.sleep(-now % period if period else 0)
            kind = rng.choice(kinds)
            try:
                getattr(clients, kind)(rng)
            except openai.RateLimitError:
                kind = "refused with 429"
                time.sleep(1)  # as Retry-After asks
            except Exception as error:
                faults.append(f"{kind}: {error!r}")
            outcomes[kind] += 1
        return outcomes

    with ThreadPoolExecutor(crowd) as threads:
        outcomes, fifths = threads.map(client, range(crowd)), [[] for _ in range(5)]
        for sample in range(50):
            time.sleep(seconds / 50)
            fifths[sample // 10].append(sum(process.memory_info().rss for process in server.family()) / 2**20)
        outcomes = sum(outcomes, Counter())
    memory = [round(statistics.median(fifth), 1) for fifth in fifths]

    server.await_load(0)
    server.http.post("/flush_cache")
    stats, metrics = server.http.get("/server_info").json()["stats"], server.metrics()
    spare_files = server.family()[0].num_fds() - files
    print(f"{outcomes.total()} requests in {seconds:g} s from {crowd} clients: {dict(outcomes)}")
    print(f"{stats['steps']} steps, {stats['preemptions']} preemptions, {spare_files} more open files")
    print(f"Resident MiB of all processes, in each fifth of the soak: {memory}")
    filled = server.complete([5] * CACHE_TOKENS, max_tokens=1).usage.prompt_tokens  # it needs every page
    checks = {
        "memory grew": memory[-1] > memory[1] * (1 + MAX_GROWTH),
        "sockets stayed open": spare_files > crowd,  # each client may keep one
        "cache pages stayed out": (stats["used_pages"], stats["cached_pages"], filled) != (0, 0, CACHE_TOKENS),
        "a reply had a status of 5xx": any("http_responses_total" in name and name[-3] == "5" for name in metrics),
        "the server logged a traceback": "Traceback" in server.log,
    }
    return faults + [name for name, failed in checks.items() if failed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--period", type=float, default=0, help="all clients ask at once, every so many seconds")
    args = parser.parse_args()
    flags = ("--tp-size", 2, "--exact", "--max-total-tokens", CACHE_TOKENS, "--max-queued-requests", 32)
    with puppet.temporary() as model, Served(model, *flags, "--chunked-prefill-size", 128) as server:
        faults = soak(server, args.seconds, args.clients, args.period)
        for fault, count in Counter(faults).most_common(20):
            print(f"{count} times: {fault}")
        print(server.log if faults else "Nothing is amiss.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
