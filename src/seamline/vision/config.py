"""The sizes of Qwen3-VL's vision tower, which Qwen3.5 shares, and the tensors that they imply."""

import math
from dataclasses import dataclass

from seamline.checkpoint.config import Config
from seamline.checkpoint.section import MOST_LAYERS
from seamline.errors import CheckpointError

PREFIX = "visual."  # of the tower's tensors
CHANNELS = 3
MOST_TOKEN_SIDE, MOST_FRAMES = 256, 16  # an image's memory grows with them. Published towers have 32 pixels, and 2

_QWEN3_VL = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
_QWEN3_5 = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")
_ACTIVATIONS = {"gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu": "none"}

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class VisionConfig:
    placeholder: int  # the token that stands for an image's features in a prompt
    depth: int
    width: int
    ffn_width: int
    heads: int
    gelu: str  # PyTorch's name for the approximation
    patch: int  # pixels along a patch's side
    frames: int  # that a patch spans; a still image is repeated
    merge: int  # patches along a token's side
    table_side: int  # of the square table of learned positions
    rope_base: float
    out_width: int
    deepstack: tuple[int, ...]  # the blocks whose outputs also reach the decoder

    @classmethod
    def of(cls, config: Config) -> "VisionConfig | None":
        """None for a model whose tower, if it has one, is another."""
        if config.architecture not in _QWEN3_VL + _QWEN3_5 or not config.has("vision_config"):
            return None
        c, stacks = config.section("vision_config"), config.architecture in _QWEN3_VL
        c.require("in_channels", CHANNELS)
        spec = cls(
            placeholder=config.size("image_token_id", default=151655 if stacks else 248056, least=0),
            depth=c.size("depth", default=27),
            width=c.size("hidden_size", default=1152),
            ffn_width=c.size("intermediate_size", default=4304),
            heads=c.size("num_heads", default=16),
            gelu=_ACTIVATIONS[c.choice("hidden_act", _ACTIVATIONS, default="gelu_pytorch_tanh")],
            patch=c.size("patch_size", default=16),
            frames=c.size("temporal_patch_size", default=2),
            merge=c.size("spatial_merge_size", default=2),
            table_side=math.isqrt(c.size("num_position_embeddings", default=2304)),
            rope_base=c.section("rope_parameters").number("rope_theta", default=10000.0),
            out_width=config.size("hidden_size"),
            deepstack=c.sizes("deepstack_visual_indexes", default=(8, 16, 24)) if stacks else (),
        )
        for wrong, problem in (
            (spec.depth > MOST_LAYERS, f"depth is over {MOST_LAYERS}"),
            (
                spec.patch * spec.merge > MOST_TOKEN_SIDE,
                f"patch_size times spatial_merge_size is over {MOST_TOKEN_SIDE}",
            ),
            (spec.frames > MOST_FRAMES, f"temporal_patch_size is over {MOST_FRAMES}"),
            (spec.width % (4 * spec.heads), "hidden_size is not a multiple of four times its num_heads"),
            (spec.rope_base <= 0, "rope_theta is not positive"),
            (
                len(set(spec.deepstack) & set(range(min(spec.depth, MOST_LAYERS)))) < len(spec.deepstack),
                "deepstack_visual_indexes are not different blocks within its depth",
            ),
        ):
            if wrong:
                raise CheckpointError(f"The config's vision_config.{problem}. Correct config.json.")
        return spec

    @property
    def patch_width(self) -> int:
        return CHANNELS * self.frames * self.patch**2

    @property
    def shapes(self) -> Shapes:
        """Every tensor of the tower, by its name after `visual.`."""
        width, merged = self.width, self.width * self.merge**2
        block = {
            **dict.fromkeys(("norm1", "norm2"), (width,)),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "mlp.linear_fc1": (self.ffn_width, width),
            "mlp.linear_fc2": (width, self.ffn_width),
        }
        merger = {"norm": (merged,), "linear_fc1": (merged, merged), "linear_fc2": (self.out_width, merged)}
        owners = {f"blocks.{i}": block for i in range(self.depth)}
        owners |= {f"deepstack_merger_list.{i}": merger for i in range(len(self.deepstack))}
        owners["merger"] = merger | {"norm": (width,)}  # the last merger norms each patch, and the others each token
        owners["patch_embed"] = {"proj": (width, CHANNELS, self.frames, self.patch, self.patch)}
        shapes: Shapes = {"pos_embed.weight": (self.table_side**2, width)}
        for owner, modules in owners.items():
            for module, shape in modules.items():
                shapes |= {f"{owner}.{module}.weight": shape, f"{owner}.{module}.bias": shape[:1]}
        return shapes
