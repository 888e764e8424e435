"""Multi-head latent attention (MLA), and the indexer of DeepSeek's sparse attention."""

from typing import NamedTuple

from seamline.checkpoint.gguf.keys import Keys
from seamline.checkpoint.gguf.latent_views import KvUpProjection
from seamline.checkpoint.gguf.tensor_names import INDEXER_NAMES, LATENT_ATTENTION_NAMES
from seamline.checkpoint.gguf.translation import Group, Translation
from seamline.checkpoint.gguf.views import wrong_shape


class LatentSizes(NamedTuple):
    """Its fields are keys of a config."""

    num_attention_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int

    @classmethod
    def read(cls, keys: Keys, num_heads: int, suffix: str = "") -> "LatentSizes":
        """Files from before the converter split `kv_b_proj` have the widths of a head under the usual keys."""
        keys.ignore("attention.head_count_kv")
        rotary = keys.size("rope.dimension_count", minimum=0)
        return cls(
            num_heads,
            keys.size("attention.q_lora_rank", default=0, minimum=0) or None,
            keys.size(f"attention.kv_lora_rank{suffix}"),
            keys.size(f"attention.key_length_mla{suffix}", f"attention.key_length{suffix}") - rotary,
            rotary,
            keys.size(f"attention.value_length_mla{suffix}", f"attention.value_length{suffix}"),
        )


def read_latent_attention(model: Translation) -> None:
    """Alike in all layers that have it. Rope is left to the caller."""
    sizes = LatentSizes.read(model.keys, model.keys.size("attention.head_count"))
    model.set(**sizes._asdict())
    model.layer_names |= LATENT_ATTENTION_NAMES
    for layer in model.layers.values():
        join_kv_up_projection(layer, sizes)


def join_kv_up_projection(layer: Group, sizes: LatentSizes) -> None:
    if "attn_k_b.weight" not in layer or "attn_v_b.weight" not in layer:
        return
    keys, values = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight")
    if "attn_kv_b.weight" in layer:  # some files hold both forms
        return
    if keys.shape != (sizes.num_attention_heads, sizes.kv_lora_rank, sizes.qk_nope_head_dim):
        raise wrong_shape(keys)
    if values.shape != (sizes.num_attention_heads, sizes.v_head_dim, sizes.kv_lora_rank):
        raise wrong_shape(values)
    layer["attn_kv_b.weight"] = KvUpProjection(keys, values)


def read_indexer(model: Translation, runs_by_default: list[bool] | None = None) -> None:
    """A layer that runs no indexer reuses the indices of an earlier one. The file may hold one for it all the same."""
    model.copy(
        index_n_heads="attention.indexer.head_count",
        index_head_dim="attention.indexer.key_length",
        index_topk="attention.indexer.top_k",
    )
    model.layer_names |= INDEXER_NAMES
    runs = runs_by_default or model.layers_with("indexer.attn_k.weight")[: model.num_layers]
    if model.keys.has("attention.indexer.types"):
        runs = model.keys.per_layer("attention.indexer.types", model.num_layers)
    model.set(indexer_types=["full" if each else "shared" for each in runs])
    for index, each in enumerate(runs):
        if not each:
            layer = model.layers[index]
            model.layers[index] = {name: layer[name] for name in layer if not name.startswith("indexer")}
