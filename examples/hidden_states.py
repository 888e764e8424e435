"""Find the sentence nearest to a question, by the mean of a middle layer's hidden states.

python examples/hidden_states.py [MODEL]
"""

import sys

import numpy as np

import seamline

QUESTION = "How long should I boil the pasta?"
SENTENCES = ["The train to Lyon leaves at noon.", "Cook the spaghetti for nine minutes.", "Prime numbers never end."]
LAYER = 15


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with seamline.Engine(model, pp_size=2, max_total_tokens=256) as engine:
        results = engine.generate([QUESTION, *SENTENCES], {"max_new_tokens": 0}, return_hidden_states=[LAYER])
    # The first token's state is huge, and alike in all texts.
    means = np.array([np.mean(result["meta_info"]["hidden_states"][0][1:], axis=0) for result in results])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    for likeness, sentence in sorted(zip(means[1:] @ means[0], SENTENCES, strict=True), reverse=True):
        print(f"{likeness:.2f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:])
