"""Images to test with, a tiny checkpoint that can chat about them, and what transformers makes of both."""

import base64
import functools
import io
import json
import shutil

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import Qwen2VLImageProcessorPil

from tests.support.tiny_checkpoints import SELECTION_MARGIN, ClosestSelection, load_reference
from tests.support.tiny_configs import FIRST_ORDINARY, IMAGE, IMAGE_END, IMAGE_START, VOCABULARY

PROCESSOR = {
    "size": {"shortest_edge": 256, "longest_edge": 16384},
    "patch_size": 4,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.25],
}
SLOT = [IMAGE_START, IMAGE, IMAGE_END]
SPECIAL = [
    f"<|{name}|>"
    for name in ("pad", "im_start", "im_end", "image_pad", "video_pad", "vision_start", "vision_end", "a", "b")
]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def noise(width, height, seed=0, channels=3):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def with_processor(tiny_folder, root):
    """A copy with the files that published checkpoints have: a tokenizer, and the processor's settings and template."""
    folder = shutil.copytree(tiny_folder, root / tiny_folder.name)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())[: VOCABULARY - FIRST_ORDINARY]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(SPECIAL + letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, values in {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"},
        "chat_template.json": {"chat_template": TEMPLATE},
        "preprocessor_config.json": PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessorFast"},
    }.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def processed(images):
    return Qwen2VLImageProcessorPil(**PROCESSOR)(images, return_tensors="pt")


@functools.cache
def reference(folder):
    return load_reference(folder.name, folder)


def expanded(prompt, images):
    counts = iter((processed(images)["image_grid_thw"].prod(1) // 4).tolist())
    return [each for token in prompt for each in [token] * (next(counts) if token == IMAGE else 1)]


def image_error(folder, prompt, images, output_ids, logprobs):
    """How far a greedy completion's logprobs and choices are from transformers'. `prompt` has a slot an image."""
    ids = torch.tensor([(expanded(prompt, images) if images else prompt) + output_ids[:-1]])
    seen = {**processed(images), "mm_token_type_ids": (ids == IMAGE).int()} if images else {}
    with torch.no_grad(), ClosestSelection() as closest:
        rows = reference(folder)(input_ids=ids, use_cache=False, **seen).logits[0, -len(output_ids) :]
    assert closest.margin >= SELECTION_MARGIN, "Rounding could change a choice of experts. Use another seed."
    rows = rows.double().log_softmax(-1)
    chosen = rows[range(len(output_ids)), output_ids]
    return float(torch.cat([(chosen - torch.tensor(logprobs)).abs(), rows.max(-1).values - chosen]).max())
