"""GLM5-Next: KDA, and sparse attention over pooled keys, on four residual streams that flow into one another (MHC)."""

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.rules import Add, Read
from seamline.blocks.streams import Hyper, MeanRead
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.kernels.operands import Selection
from seamline.models.delta_nets import KDA_CONVOLUTIONS, kda
from seamline.models.drafts import next_n
from seamline.models.experts import V3_ROUTING, clipped, expert_sizes, ffn, sparse
from seamline.models.indexers import reuses_indices, token_indexer
from seamline.models.layers import hyper_layer, layer_is, mla, pre_norm, rms_norm
from seamline.models.registry import family

SPELLING = WeightNameMap([(r"\.hc_(attn|ffn)_", r".\1_hc.")], [KDA_CONVOLUTIONS])


@family("Glm5NextForConditionalGeneration")
def glm5_next(c: Config) -> Decoder:
    c = c.with_defaults(**V3_ROUTING, **expert_sizes(288, 2048), q_lora_rank=1536, first_k_dense_replace=3)
    c = c.with_defaults(qk_rope_head_dim=0, swiglu_limit=10.0, linear_lower_bound=-5.0)
    c.require("mhc", True)
    c.require("qk_rope_head_dim", 0)
    c.require("index_kpool_always_select_tail", True)
    norm, linear, activation = rms_norm(c, eps=1e-5), c.section("linear_attn_config"), clipped(c, "swiglu_limit")
    iterations = c.size("hc_sinkhorn_iters", default=20)
    hyper = Hyper(c.size("hc_mult", default=4), c.number("hc_eps", default=1e-6), iterations=iterations)
    floor = linear.number("gate_lower_bound", default=c.number("gate_lower_bound", "linear_lower_bound", default=-5.0))
    linear.require("safe_gate", True)

    def attention(at: Weights, reuses: bool = False) -> Block:
        pool = c.size("index_kpool", default=16)
        indexer = token_indexer(c, at, selection=Selection(max(1, c.size("index_topk") // pool), pool), pooled=True)
        return mla(c, at, norm=lambda at, _: norm(at), indexer=indexer, reuses_indices=reuses)

    def mixer(i: int, at: Weights) -> Block:
        recurs = i in linear.sizes("kda_layers") if linear.has("kda_layers") else i % 4 != 3
        if layer_is(c, i, "linear_attention", "indexed_attention", unlisted=recurs):
            return kda(c, at, norm, floor)
        return attention(at, reuses_indices(c, i))

    def layer(i: int, at: Weights) -> list[Stage]:
        return hyper_layer(at, hyper, norm, mixer(i, at), *ffn(c, i, at / "mlp", activation))

    def merge(at: Weights) -> Read:
        return MeanRead(hyper.streams, norm(at))

    draft = next_n(c, norm, lambda at: pre_norm(at, norm, attention(at), *sparse(c, at / "mlp", activation)))
    return Decoder(c, layer, merge, embedding=Add(into=range(hyper.streams)), name_map=SPELLING, next_n=draft)
