"""Hunyuan-V4: gated sparse attention with sinks, on four residual streams that never mix (iHC)."""

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.projections import Direct, OutputGate
from seamline.blocks.rules import AddOutput, ReadRule
from seamline.blocks.streams import Hyper, HyperRead
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.models.drafts import MTP, next_n
from seamline.models.experts import (
    SIGMOID_ROUTING,
    clamped_swiglu,
    dense,
    is_moe_layer,
    routed_experts,
    shared_experts,
)
from seamline.models.indexers import reuses_indices, token_indexer
from seamline.models.layers import INDEXED, hyper_pre_norm, layer_type, mla, pre_norm, rms_norm
from seamline.models.registry import family

NAME_MAP = WeightNameMap(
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
def hunyuan_v4(config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-5,
        q_lora_rank=1536,
        index_topk_freq=4,
        index_skip_topk_offset=2,
        swiglu_limit=10.0,
        first_k_dense_replace=1,
        n_routed_experts=256,
        moe_intermediate_size=768,
        n_shared_experts=1,
        routed_scaling_factor=2.827,
        **SIGMOID_ROUTING,
    )
    config.require("enable_ihc", True)
    norm = rms_norm(config)
    routed_activation = clamped_swiglu(config, "swiglu_limit")  # no other FFN clamps
    num_streams = config.size("hc_mult", default=4)
    hyper_eps = config.number("hc_eps", default=1e-6)
    hyper = Hyper(num_streams, hyper_eps, config.number("hc_magnitude", default=2.0), output_eps=hyper_eps)
    gating = config.choice("gating_type", ("elementwise", "headwise"), default="elementwise")

    def attention(at: WeightPath, reuses: bool = False) -> Block:
        gate = OutputGate(Direct(at / "self_attn.gate_proj"), per_head=gating == "headwise")
        return mla(
            config,
            at,
            gate=gate if config.flag("gated_mla", default=True) else None,
            sinks=config.flag("learnable_sink", default=True),
            indexer=token_indexer(config, at, eps=config.number("rms_norm_eps"), rope_last=True),
            reuses_indices=reuses,
        )

    def experts(at: WeightPath) -> list[Block]:
        return [routed_experts(config, at / "mlp", routed_activation), *shared_experts(config, at / "mlp")]

    def layer(i: int, at: WeightPath) -> list[Stage]:
        layer_type(config, i, (INDEXED,), default=INDEXED)  # refuses any other
        mixer = attention(at, reuses_indices(config, i))
        ffn_blocks = experts(at) if is_moe_layer(config, i) else [dense(config, at / "mlp")]
        return hyper_pre_norm(at, hyper, norm, mixer, *ffn_blocks)

    def merge_streams(at: WeightPath) -> ReadRule:
        return HyperRead(WeightPath("model.hc_head"), hyper, norm(at), last=True)

    def draft_layer(at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, attention(at), *experts(at))

    return Decoder(
        config,
        layer,
        merge_streams,
        embedding=AddOutput(into=range(num_streams)),
        name_map=NAME_MAP,
        next_n=next_n(config, norm, draft_layer, at=MTP),
    )
