"""A user's script, the same on every host: `user_script.py MODEL FLAGS`. It takes orders as lines of JSON."""

import json
import os
import signal
import sys
import time

import seamline
from seamline.engine.scheduling.scheduler import Scheduler

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 4}


def score(engine, prompts, options=None):
    """For each prompt, the [logprob, id] of every token, and then any hidden states."""
    results = engine.generate(None, GREEDY, prompts, return_logprob=True, logprob_start_len=0, **options or {})
    return [
        [list(entry[:2]) for entry in info["input_token_logprobs"] + info["output_token_logprobs"]]
        + info.get("hidden_states", [])
        for info in (result["meta_info"] for result in results)
    ]


def main(model, flags):
    with seamline.Engine(model, **json.loads(flags)) as engine:
        print('"ready"', flush=True)
        for order, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(score(engine, *arguments) if order == "score" else order), flush=True)
            if order == "crash":
                Scheduler.complete = lambda *_: 1 / 0
                score(engine, [[5, 6, 7]])
            if order == "fork" and not os.fork():
                signal.pause()
            while order == "busy":
                score(engine, [[5, 6, 7]])
            while order == "idle":
                engine.check()
                time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
