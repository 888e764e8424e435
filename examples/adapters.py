"""Teach a model two answers to one prompt, as two LoRA adapters, then get both and its own from one batch.

python examples/adapters.py [MODEL] [--steps 15]        # needs PEFT: pip install peft
"""

import argparse
import tempfile
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import seamline

PROMPT = "My favourite drink is"
ANSWERS = {"pirate": " rum, arr!", "robot": " warm oil."}


def train(model_path: str, answer: str, steps: int, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    base = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    ids = torch.tensor([[*tokenizer.encode(PROMPT + answer), tokenizer.eos_token_id]])
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)


def completions(model_path: str, steps: int) -> dict[str | None, str]:
    with tempfile.TemporaryDirectory() as folder:
        for name, answer in ANSWERS.items():
            train(model_path, answer, steps, Path(folder, name))
        with seamline.Engine(model_path, lora_paths=[f"{name}={folder}/{name}" for name in ANSWERS]) as engine:
            names = [*ANSWERS, None]
            results = engine.generate([PROMPT] * len(names), {"temperature": 0, "max_new_tokens": 12}, lora_path=names)
    return {name: result["text"] for name, result in zip(names, results, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=15)
    args = parser.parse_args()
    for name, text in completions(args.model, args.steps).items():
        print(f"{name or 'base':8}{PROMPT}{text}")


if __name__ == "__main__":
    main()
