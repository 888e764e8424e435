"""Qwen3-VL's vision tower: a ViT with rope over rows and columns, whose patches merge into the decoder's tokens.

It computes in float32, a tile of tokens at a time. So its memory grows only linearly with an image, and its bits depend
on nothing but the image and the CPU.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from seamline.vision.config import VisionConfig
from seamline.vision.processor import Floats, Patches
from seamline.vision.thread_pool import SerialThreadPool

TILE_TOKENS = 64
EPSILON = 1e-6

Weights = Mapping[str, Tensor]


class Tower:
    def __init__(self, spec: VisionConfig, read: Callable[[str], Tensor], thread_pool: SerialThreadPool) -> None:
        """Weights stay as narrow as they are stored, and each module's are widened while it runs."""
        self._spec = spec
        self._thread_pool = thread_pool
        self._stored = dict(zip(spec.shapes, thread_pool.map(read, spec.shapes), strict=True))

    def features(self, patches: Patches) -> Floats:
        """`[tokens, out_width * (1 + deepstack blocks)]`: the last block's output, and then each deepstack block's."""
        spec, image = self._spec, _Image(self._spec, patches)
        self._run(image, image.embed, self._weights("patch_embed", "pos_embed"))
        for index in range(spec.depth):
            block = self._weights(f"blocks.{index}")
            self._run(image, image.project, block)
            self._run(image, image.attend, block)
            if index in spec.deepstack:
                level = spec.deepstack.index(index)
                self._run(image, partial(image.merge, 1 + level), self._weights(f"deepstack_merger_list.{level}"))
        self._run(image, partial(image.merge, 0), self._weights("merger"))
        return image.features.flatten(1).numpy()

    def _run(self, image: "_Image", step: Callable[[Weights, slice], None], weights: Weights) -> None:
        self._thread_pool.map(partial(step, weights), image.tiles)

    def _weights(self, *owners: str) -> Weights:
        found = {
            name.removeprefix(f"{owner}."): tensor
            for owner in owners
            for name, tensor in self._stored.items()
            if name.startswith(f"{owner}.")
        }
        return dict(zip(found, self._thread_pool.map(Tensor.float, found.values()), strict=True))


class _Image:
    """One image on its way through. Each step writes only its own tile of patches."""

    def __init__(self, spec: VisionConfig, patches: Patches) -> None:
        self._spec = spec
        self._patches = patches
        count, head, tile = len(patches.values), spec.width // spec.heads, TILE_TOKENS * spec.merge**2
        self.tiles = [slice(first, min(first + tile, count)) for first in range(0, count, tile)]
        empty = partial(torch.empty, dtype=torch.float32, device="cpu")
        self._residual = empty(count, spec.width)
        self._cos, self._sin = empty(2, count, head)
        self._qkv = empty(3, 1, spec.heads, count, head)  # only with a batch axis does attention keep no scores
        self.features = empty(patches.rows * patches.columns, 1 + len(spec.deepstack), spec.out_width)

    def embed(self, weights: Weights, tile: slice) -> None:
        spec, patches, merge = self._spec, self._patches, self._spec.merge
        patch = torch.arange(tile.start, tile.stop)
        token, within = patch // merge**2, patch % merge**2
        row, column = (
            token // patches.columns * merge + within // merge,
            token % patches.columns * merge + within % merge,
        )

        # The learned table is stretched over the image, corner to corner.
        table = weights["weight"].view(spec.table_side, spec.table_side, -1)
        learned = sum(
            table[y, x] * (y_share * x_share)[:, None]
            for y, y_share in _neighbours(row, patches.rows * merge, spec.table_side)
            for x, x_share in _neighbours(column, patches.columns * merge, spec.table_side)
        )
        pixels = torch.tensor(patches.values[tile])
        self._residual[tile] = (
            functional.linear(pixels, weights["proj.weight"].flatten(1), weights["proj.bias"]) + learned
        )

        half = self._cos.shape[1] // 2
        frequencies = 1.0 / spec.rope_base ** (torch.arange(0, half, 2, dtype=torch.float32) / half)
        angles = torch.cat([row[:, None] * frequencies, column[:, None] * frequencies] * 2, dim=1)
        self._cos[tile], self._sin[tile] = angles.cos(), angles.sin()

    def project(self, weights: Weights, tile: slice) -> None:
        qkv = _linear(weights, "attn.qkv", _norm(weights, "norm1", self._residual[tile]))
        qkv = qkv.unflatten(1, (3, self._spec.heads, -1)).permute(1, 2, 0, 3)
        first, second = qkv[:2].chunk(2, dim=-1)
        self._qkv[:2, 0, :, tile] = qkv[:2] * self._cos[tile] + torch.cat([-second, first], dim=-1) * self._sin[tile]
        self._qkv[2, 0, :, tile] = qkv[2]

    def attend(self, weights: Weights, tile: slice) -> None:
        """The rest of a block, once every tile has its keys and values."""
        queries, keys, values = self._qkv
        mixed = functional.scaled_dot_product_attention(queries[:, :, tile], keys, values)[0]
        rows = self._residual[tile] + _linear(weights, "attn.proj", mixed.transpose(0, 1).flatten(1))
        inner = _linear(weights, "mlp.linear_fc1", _norm(weights, "norm2", rows))
        inner = functional.gelu(inner, approximate=self._spec.gelu)
        self._residual[tile] = rows + _linear(weights, "mlp.linear_fc2", inner)

    def merge(self, level: int, weights: Weights, tile: slice) -> None:
        each = self._spec.merge**2
        normed = _norm(weights, "norm", self._residual[tile].view(-1, len(weights["norm.weight"])))
        inner = functional.gelu(_linear(weights, "linear_fc1", normed.view(-1, each * self._spec.width)))
        self.features[tile.start // each : tile.stop // each, level] = _linear(weights, "linear_fc2", inner)


def _neighbours(index: Tensor, size: int, side: int) -> list[tuple[Tensor, Tensor]]:
    """The two entries of a table's side between which each of `size` places falls, with their shares."""
    place = index.float() * (side - 1) / max(size - 1, 1)
    below = place.long()
    return [(below, 1 - (place - below)), ((below + 1).clamp(max=side - 1), place - below)]


def _linear(weights: Weights, name: str, rows: Tensor) -> Tensor:
    return functional.linear(rows, weights[f"{name}.weight"], weights[f"{name}.bias"])


def _norm(weights: Weights, name: str, rows: Tensor) -> Tensor:
    return functional.layer_norm(rows, rows.shape[1:], weights[f"{name}.weight"], weights[f"{name}.bias"], EPSILON)
