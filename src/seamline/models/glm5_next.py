"""GLM5-Next: KDA, and sparse attention over pooled keys, on four residual streams that flow into one another (mHC)."""

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import Decoder, Stage
from seamline.blocks.rules import AddOutput, ReadRule
from seamline.blocks.streams import Hyper, MeanRead
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.kernels.operands import Selection
from seamline.models.delta_nets import KDA_CONVOLUTIONS, KDA_RENAMES, kda
from seamline.models.drafts import next_n
from seamline.models.experts import SIGMOID_ROUTING, clamped_swiglu, ffn, moe_ffn
from seamline.models.indexers import reuses_indices, token_indexer
from seamline.models.layers import FULL, INDEXED, LINEAR, hyper_pre_norm, layer_type, mla, pre_norm, rms_norm
from seamline.models.registry import family

ALIASES = {"use_mla_nope": "mla_use_nope", "mla_nope": "mla_use_nope"}

NAME_MAP = WeightNameMap([*KDA_RENAMES, (r"\.hc_(attn|ffn)_", r".\1_hc.")], [KDA_CONVOLUTIONS])


@family("Glm5NextForConditionalGeneration", aliases=ALIASES)
def glm5_next(config: Config) -> Decoder:
    config = config.with_defaults(
        rms_norm_eps=1e-5,
        q_lora_rank=1536,
        qk_rope_head_dim=0,
        linear_lower_bound=-5.0,
        swiglu_limit=10.0,
        first_k_dense_replace=3,
        n_routed_experts=288,
        moe_intermediate_size=2048,
        n_shared_experts=1,
        routed_scaling_factor=2.5,
        **SIGMOID_ROUTING,
    )
    config.require("mhc", True)
    config.require("qk_rope_head_dim", 0)
    config.require("index_kpool_always_select_tail", True)
    norm = rms_norm(config)
    activation = clamped_swiglu(config, "swiglu_limit")
    hyper = Hyper(
        config.size("hc_mult", default=4),
        config.number("hc_eps", default=1e-6),
        iterations=config.size("hc_sinkhorn_iters", default=20),
    )
    kda_config = config.section("linear_attn_config")
    kda_config.require("safe_gate", True)
    lower_bound = None  # a null linear_lower_bound means none, except beside the authors' linear_attn_config
    if config.has("gate_lower_bound", "linear_lower_bound", "linear_attn_config"):
        flat_lower_bound = config.number("gate_lower_bound", "linear_lower_bound", default=-5.0)
        lower_bound = kda_config.number("gate_lower_bound", default=flat_lower_bound)

    def attention(at: WeightPath, reuses: bool = False) -> Block:
        pool_size = config.size("index_kpool", default=16)
        num_pools = max(1, config.size("index_topk") // pool_size)
        indexer = token_indexer(config, at, selection=Selection(num_pools, pool_size), pooled=True)
        return mla(config, at, norm=lambda at, width: norm(at), indexer=indexer, reuses_indices=reuses)

    def mixer(i: int, at: WeightPath) -> Block:
        is_kda = i in kda_config.sizes("kda_layers") if kda_config.has("kda_layers") else i % 4 != 3
        if layer_type(config, i, (LINEAR, FULL, INDEXED), default=LINEAR if is_kda else INDEXED) == LINEAR:
            return kda(config, at, norm, lower_bound)
        return attention(at, reuses_indices(config, i))

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return hyper_pre_norm(at, hyper, norm, mixer(i, at), *ffn(config, i, at / "mlp", activation))

    def merge_streams(at: WeightPath) -> ReadRule:
        return MeanRead(hyper.streams, norm(at))

    def draft_layer(at: WeightPath) -> list[Stage]:
        return pre_norm(at, norm, attention(at), *moe_ffn(config, at / "mlp", activation))

    return Decoder(
        config,
        layer,
        merge_streams,
        embedding=AddOutput(into=range(hyper.streams)),
        name_map=NAME_MAP,
        next_n=next_n(config, norm, draft_layer),
    )
