"""Ask two questions about an image. The second finds the image in the prefix cache.

python examples/images.py [MODEL] [--image photo.jpg] [--tp-size 2]
"""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw

import seamline

QUESTIONS = ["What is in this image?", "Which colours does it have?"]
CHAT = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>{}<|im_end|>\n<|im_start|>assistant\n"


def drawing() -> Image.Image:
    image = Image.new("RGB", (320, 256), "skyblue")
    ImageDraw.Draw(image).ellipse((96, 64, 224, 192), "red")
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3-VL-2B-Instruct")
    parser.add_argument("--image", type=Path, help="default: a red disc on blue")
    parser.add_argument("--tp-size", type=int, default=1)
    args = parser.parse_args()
    image = args.image.read_bytes() if args.image else drawing()

    with seamline.Engine(args.model, tp_size=args.tp_size, max_image_tokens=256, max_total_tokens=1024) as engine:
        for question in QUESTIONS:
            result = engine.generate(CHAT.format(question), {"temperature": 0, "max_new_tokens": 48}, image_data=image)
            info = result["meta_info"]
            print(f"{question} ({info['cached_tokens']} of {info['prompt_tokens']} tokens cached)\n{result['text']}\n")


if __name__ == "__main__":
    main()
