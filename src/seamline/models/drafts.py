"""Drafts that the target's hidden states feed: a checkpoint's own next-token layer (NextN, MTP), and EAGLE-3.

A tap is a place where the residual is read out, counted by the layers before it. `FINAL` is after the last norm.
"""

from collections.abc import Callable
from dataclasses import replace

from seamline.blocks.block import Block, WeightPath
from seamline.blocks.decoder import EMBEDDING, FINAL, Decoder, Draft, Stage
from seamline.blocks.input_embeds import EagleEntry, EagleRead, NextNEntry
from seamline.blocks.mlp import Widening
from seamline.blocks.rules import ReadAside, ReadRule
from seamline.blocks.vocabulary import Embedding, Head, Table
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import Renames, WeightNameMap
from seamline.errors import CheckpointError
from seamline.models.experts import dense
from seamline.models.layers import gqa, rms_norm, window_of

MTP = WeightPath("mtp.layers.0")  # where a draft layer lies that is not counted among the others

EAGLE3_NAME_MAP = WeightNameMap(
    [
        (r"^(model\.)?midlayer\.", "layers.0."),
        (r"^(?=(layers|fc|norm|embed_tokens)\.)", "model."),
    ]
)


def next_n(
    config: Config,
    norm: Callable[[WeightPath], ReadRule],
    layer: Callable[[WeightPath], list[Stage]],
    *,
    at: WeightPath | None = None,
    renames: Renames = (),
    own_embedding: WeightPath | None = None,
    own_head: bool = False,
    after_final_norm: bool = True,
) -> Callable[[Decoder], Draft]:
    """A one-layer model, whose entry joins a hidden state and the next token's embedding (DeepSeek-V3, section 2.2).

    Its weights lie under `at`, by default as one layer more. They go through the target's name map, and then `renames`
    bring them to DeepSeek's names. The target's embedding stands in where a checkpoint lacks `own_embedding`.
    `after_final_norm` says where the hidden state is taken.
    """

    def describe(target: Decoder) -> Draft:
        root = at or WeightPath(f"model.layers.{config.stored_layers}")
        hidden = target.hidden
        target_names = target.name_map or WeightNameMap()
        name_map = replace(
            target_names,
            renames=[*target_names.renames, (r"\.final_layernorm\.", ".shared_head.norm."), *renames],
            fallbacks={f"{own_embedding}.weight": f"{EMBEDDING}.weight"} if own_embedding else {},
        )
        borrowed: list[type[Block]] = []
        if not own_embedding:
            borrowed.append(Embedding)
        if not own_head:
            borrowed.append(Head)

        def stages(i: int, _: WeightPath) -> list[Stage]:
            join = Stage(ReadAside(2 * hidden, None), Widening(root / "eh_proj", hidden, 2 * hidden))
            return [join, *layer(root)]

        decoder = Decoder(
            config,
            stages,
            lambda _: norm(root / "shared_head.norm"),
            layers=1,
            embedding=NextNEntry(hidden, norm(root / "enorm"), norm(root / "hnorm")),
            name_map=name_map,
            embedding_at=own_embedding,
            head=Table(root / "shared_head.head", target.vocabulary, hidden) if own_head else None,
            borrowed=tuple(borrowed),
        )
        target_tap = FINAL if after_final_norm else target.layers
        own_tap = FINAL if after_final_norm else 1
        return Draft(decoder, (target_tap,), own_tap, hidden)

    return describe


def eagle3(config: Config, target: Decoder, own_embedding: bool) -> Draft:
    """One Llama layer on three of the target's layers, with a head for the commonest tokens (Li et al. 2025)."""
    _require_plain_eagle3(config)
    taps = _eagle3_taps(config, target)
    hidden = config.size("hidden_size")
    tapped_width = len(taps) * target.hidden_state_width
    norm = rms_norm(config)
    window = window_of(config) if config.flag("use_sliding_window", default=False) else None

    def layer(i: int, at: WeightPath) -> list[Stage]:
        return [
            Stage(ReadAside(tapped_width, None), Widening(WeightPath("model") / "fc", hidden, tapped_width)),
            Stage(EagleRead(norm(at / "hidden_norm")), gqa(config, at, inputs=2 * hidden, window=window)),
            Stage(norm(at / "post_attention_layernorm"), dense(config, at / "mlp")),
        ]

    borrows_embedding = hidden == target.hidden and not own_embedding
    decoder = Decoder(
        config,
        layer,
        norm,
        layers=1,
        embedding=EagleEntry(hidden, tapped_width, norm(WeightPath("model.layers.0.input_layernorm"))),
        name_map=EAGLE3_NAME_MAP,
        head=Table(WeightPath("lm_head"), config.size("draft_vocab_size", "vocab_size"), hidden),
        borrowed=(Embedding,) if borrows_embedding else (),
    )
    config.refuse_ignored_keys()
    own_tap = FINAL if config.flag("norm_output", default=False) else 1
    return Draft(decoder, taps, own_tap, tapped_width + hidden)


def _require_plain_eagle3(config: Config) -> None:
    if not config.has("draft_vocab_size") and "eagle3" not in config.architecture.lower():
        raise CheckpointError(f"{config.architecture} is not an EAGLE-3 draft. Use --speculative-algorithm STANDALONE.")
    eagle_config = config.section("eagle_config")
    config.require("num_hidden_layers", 1)
    for key in ("bias", "norm_before_fc", "norm_before_residual", "fc_norm", "use_aux_norm", "tie_word_embeddings"):
        config.require(key, False)
        eagle_config.require(key, False)
    eagle_config.require("use_aux_hidden_state", True)


def _eagle3_taps(config: Config, target: Decoder) -> tuple[int, ...]:
    """The taps that the draft was trained on. A draft that was made for another target is refused."""
    eagle_config = config.section("eagle_config")
    if config.has("target_layers"):  # as a GGUF has them
        taps = list(config.sizes("target_layers"))
    elif eagle_config.has("eagle_aux_hidden_state_layer_ids"):
        taps = [layer + 1 for layer in eagle_config.sizes("eagle_aux_hidden_state_layer_ids")]
    else:
        low_middle_high = (2, target.layers // 2, target.layers - 3)
        taps = [min(max(tap, 0), target.layers) for tap in low_middle_high]

    width = config.size("target_hidden_size", "hidden_size")
    vocab_size = config.size("vocab_size")
    taps_fit = bool(taps) and max(taps) <= target.layers
    if width != target.hidden_state_width or vocab_size != target.vocabulary or not taps_fit:
        raise CheckpointError(
            f"The draft is for a model {width} wide, with {vocab_size} tokens and taps after {taps} layers. This one "
            f"is {target.hidden_state_width} wide, with {target.vocabulary} and {target.layers}. "
            "Use a draft made for it."
        )
    return tuple(taps)
