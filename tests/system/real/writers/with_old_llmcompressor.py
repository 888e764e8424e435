"""Writes a checkpoint whose groups are in act-order, which llm-compressor no longer does."""

from llmcompressor.modifiers.gptq import GPTQModifier

from tests.system.real.writers.common import write_cases
from tests.system.real.writers.with_llmcompressor import dequantize, group, recipe, write

CASES = {
    "untied-act-order": lambda: recipe(group("W4A16_ASYM", group_size=64), modifier=GPTQModifier, actorder="group")
}

if __name__ == "__main__":
    write_cases("old-llmcompressor", CASES, write, dequantize)
