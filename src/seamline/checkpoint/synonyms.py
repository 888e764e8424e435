"""What config keys mean across families: which are one setting, and which must never be passed over."""

_SETTINGS = """
    max_position_embeddings model_max_length max_position_embedding max_seq_len
    dtype torch_dtype
    num_key_value_heads num_attention_groups
    rms_norm_eps layer_norm_epsilon
    hidden_act mlp_hidden_act
    layer_types layers_block_type
    intermediate_size ffn_hidden_size
    moe_intermediate_size expert_ffn_hidden_size
    sliding_window sliding_window_size
    attention_bias use_qkv_bias
    n_routed_experts num_experts num_local_experts moe_num_experts
    num_experts_per_tok num_experts_per_token moe_top_k moe_topk
    n_shared_experts num_shared_experts
    shared_expert_intermediate_size moe_shared_expert_intermediate_size shared_experts_intermediate_size \
        shared_intermediate_size share_expert_dim share_expert_dims
    n_group num_expert_group
    norm_topk_prob moe_renormalize norm_expert_weight
    routed_scaling_factor moe_routed_scaling_factor moe_router_scaling_factor router_scaling_factor
    scoring_func score_function moe_router_activation_func moe_router_activation router_score_func moe_router_score_func
    use_routing_bias use_moe_router_bias moe_router_enable_expert_bias moe_gate_bias
    swiglu_limits expert_swiglu_limit_list
    swiglu_limits_shared share_expert_swiglu_limit_list
    n_groups mamba_n_groups
    conv_kernel mamba_d_conv
    use_conv_bias mamba_conv_bias
    time_step_limit mamba_dt_limit
    mla_use_nope use_mla_nope mla_nope
"""

SPELLINGS = {key: keys for keys in map(str.split, _SETTINGS.splitlines()) for key in keys}

VALUE_SPELLINGS = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    "deepseek_sparse_attention": "indexed_attention",
    "minimax_m3_sparse": "indexed_attention",
    "deepseek_yarn": "yarn",
    "mrope": "default",  # for text, all of its axes have the same position
}

# Null turns these off, or derives them from other keys, whatever a family's default is.
NULL_IS_A_VALUE = (
    *("sliding_window", "q_lora_rank", "head_dim", "num_key_value_heads", "mamba_d_ssm", "rope_interleave"),
    *("n_routed_experts", "n_shared_experts", "n_group", "first_k_dense_replace", "norm_topk_prob"),
    *("linear_lower_bound", "swiglu_limit", "mamba_conv_bias", "mamba_norm_before_gate"),
)

# transformers runs some model types on another family's class, and `save_pretrained` then writes that class's name.
BORROWED_CLASSES = {
    ("Glm4MoeForCausalLM", "sarvam_moe"): "SarvamMoEForCausalLM",
    ("DeepseekV3ForCausalLM", "sarvam_mla"): "SarvamMLAForCausalLM",
}

# A list under one of these keys has an entry for each layer.
PER_LAYER = (
    *("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern", "num_attention_heads_per_layer"),
    *("rope_theta", "partial_rotary_factors", "swiglu_limits", "swiglu_limits_shared", "layer_group_size"),
    *("moe_layer_freq", "sparse_attention_freq", "sparse_disable_index_value"),
)

_OFF = """
    attention_bias use_bias mlp_bias router_bias attention_output_gate attn_output_gate query_key_norm mla_use_nope
    use_sliding_window sliding_window dual_chunk_attention_config llama_4_scaling dsa_config block_configs
    final_logit_softcapping attn_logit_softcapping swiglu_limit norm_head multi_gate num_hash_layers
    moe_apply_router_weight_on_input use_shared_expert_sigmoid ngram_vocab_size_ratio oe_vocab_size_ratio
    linear_allow_neg_eigval linear_use_legacy_qkvz_layout using_split_qkv_in_self_attention
"""

# Keys that change the maths wherever they stand, with the value that changes nothing. Any other value is an error,
# unless the family has read the key.
NEUTRAL: dict[str, object] = dict.fromkeys(_OFF.split(), False) | {
    "hidden_act": "silu",
    "is_causal": True,
    "logit_scale": 1,
    "rope_is_neox_style": True,
    "router_type": "topN",
    "full_attention_type": "mla",
    "linear_use_short_conv": True,
}
