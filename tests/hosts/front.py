"""A user's script, the same on every host: `front.py MODEL FLAGS`. It takes orders as lines of JSON."""

import json
import sys
import time

import seamline

GREEDY = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 4}


def score(engine, prompts):
    results = engine.generate(None, GREEDY, prompts, return_logprob=True, logprob_start_len=0)
    names = ("input_token_logprobs", "output_token_logprobs")
    return [[list(entry[:2]) for name in names for entry in result["meta_info"][name]] for result in results]


def main(model, flags):
    with seamline.Engine(model, **json.loads(flags)) as engine:
        print('"ready"', flush=True)
        for order, *arguments in map(json.loads, sys.stdin):
            print(json.dumps(score(engine, *arguments) if order == "score" else order), flush=True)
            while order == "busy":
                score(engine, [[5, 6, 7]])
            while order == "idle":
                engine.check()
                time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
