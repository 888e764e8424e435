"""Hunyuan-V4: gated sparse attention with sinks, on four residual streams that each stay themselves (iHC)."""

from seamline.blocks.block import Block, Weights
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import Add, Read
from seamline.blocks.streams import Hyper, HyperRead
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.models.drafts import MTP, next_n
from seamline.models.experts import SIGMOID_ROUTING, clipped, dense, expert_sizes, is_sparse, routed, shared_expert
from seamline.models.indexers import reuses_indices, token_indexer
from seamline.models.layers import hyper_layer, layer_kind, mla, pre_norm, rms_norm
from seamline.models.registry import family

SPELLING = WeightNameMap(
    [
        (r"\.hc_pre\.", "."),  # which `save_pretrained` writes in other places than the authors do
        (r"\.hc_attn_layer\.hc_", ".attn_hc."),
        (r"\.hc_mlp_layer\.hc_", ".ffn_hc."),
        (r"\.hc_head\.hc_(head_)?", ".hc_head."),
        (r"\.learnable_sink_param$", ".sinks"),
        (r"\.linear_gate\.", ".gate_proj."),
        (r"^model\.mtp_layers\.", "mtp.layers."),
    ]
)


@family("HYV4ForCausalLM")
def hunyuan_v4(c: Config) -> Decoder:
    c = c.with_defaults(**SIGMOID_ROUTING, n_shared_experts=1, routed_scaling_factor=2.827, first_k_dense_replace=1)
    c = c.with_defaults(rms_norm_eps=1e-5, swiglu_limit=10.0, index_topk_freq=4, index_skip_topk_offset=2)
    c = c.with_defaults(**expert_sizes(256, 768), q_lora_rank=1536)
    c.require("enable_ihc", True)
    norm, eps, activation = rms_norm(c), c.number("hc_eps", default=1e-6), clipped(c, "swiglu_limit")
    hyper = Hyper(c.size("hc_mult", default=4), eps, c.number("hc_magnitude", default=2.0), output_eps=eps)
    per_head = c.choice("gating_type", ("elementwise", "headwise"), default="elementwise") == "headwise"

    def attention(at: Weights, reuses: bool = False) -> Block:
        gate = OutputGate(Direct(at / "self_attn.gate_proj"), per_head=per_head)
        return mla(
            c,
            at,
            gate=gate if c.flag("gated_mla", default=True) else None,
            sinks=c.flag("learnable_sink", default=True),
            indexer=token_indexer(c, at, eps=c.number("rms_norm_eps"), rope_last=True),
            reuses_indices=reuses,
        )

    def experts(at: Weights) -> list[Block]:
        return [routed(c, at / "mlp", activation), *shared_expert(c, at / "mlp")]  # only the routed ones clip

    def layer(i: int, at: Weights) -> list[Stage]:
        layer_kind(c, i, "indexed_attention")
        terms = experts(at) if is_sparse(c, i) else [dense(c, at / "mlp")]
        return hyper_layer(at, hyper, norm, attention(at, reuses_indices(c, i)), *terms)

    def merge(at: Weights) -> Read:
        return HyperRead(Weights("model.hc_head"), hyper, norm(at), last=True)

    draft = next_n(c, norm, lambda at: pre_norm(at, norm, attention(at), *experts(at)), at=MTP)
    return Decoder(c, layer, merge, embedding=Add(into=range(hyper.streams)), name_map=SPELLING, next_n=draft)
