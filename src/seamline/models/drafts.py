"""Drafts that the target's hidden states feed: a checkpoint's own next-token layer (NextN, MTP), and EAGLE-3."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from seamline.blocks.block import Weights
from seamline.blocks.decoder import EMBEDDING, FINAL, Decoder, Draft, Stage
from seamline.blocks.input_embeds import EagleEntry, EagleRead, NextNEntry
from seamline.blocks.mlp import Widening
from seamline.blocks.rules import Read, ReadAside
from seamline.blocks.vocabulary import Embedding, Head, Table
from seamline.checkpoint.config import Config
from seamline.checkpoint.weight_names import WeightNameMap
from seamline.errors import CheckpointError
from seamline.models.experts import dense
from seamline.models.layers import gqa, rms_norm, window_of

MTP = Weights("mtp.layers.0")  # where a draft layer lies that is not counted among the others
EAGLE3_SPELLING = WeightNameMap(
    [(r"^(model\.)?midlayer\.", "layers.0."), (r"^(?=(layers|fc|norm|embed_tokens)\.)", "model.")]
)


def next_n(
    c: Config,
    norm: Callable[[Weights], Read],
    layer: Callable[[Weights], list[Stage]],
    *,
    at: Weights | None = None,
    renames: Sequence[tuple[str, str]] = (),
    own_embedding: Weights | None = None,
    own_head: bool = False,
    normed: bool = True,
) -> Callable[[Decoder], Draft]:
    """A one-layer model, whose entry joins a hidden state and the next token's embedding (DeepSeek-V3, section 2.2).

    Its weights lie under `at`, by default as one layer more. They are spelled as the target's, and then `renames` bring
    them to DeepSeek's names. The target's embedding stands in where a checkpoint lacks the layer's `own_embedding`.
    The hidden state is taken after the final norm if `normed`, or else before it.
    """

    def describe(target: Decoder) -> Draft:
        root, hidden = at or Weights(f"model.layers.{c.stored_layers}"), target.hidden
        family = target.name_map or WeightNameMap()
        name_map = replace(
            family,
            renames=[*family.renames, (r"\.final_layernorm\.", ".shared_head.norm."), *renames],
            stand_ins={f"{own_embedding}.weight": f"{EMBEDDING}.weight"} if own_embedding else {},
        )
        join = Stage(ReadAside(2 * hidden, None), Widening(root / "eh_proj", hidden, 2 * hidden))
        decoder = Decoder(
            c,
            lambda *_: [join, *layer(root)],
            lambda _: norm(root / "shared_head.norm"),
            layers=1,
            embedding=NextNEntry(hidden, norm(root / "enorm"), norm(root / "hnorm")),
            name_map=name_map,
            embedding_at=own_embedding,
            head=Table(root / "shared_head.head", target.vocabulary, hidden) if own_head else None,
            borrowed=tuple(kind for kind, own in ((Embedding, own_embedding), (Head, own_head)) if not own),
        )
        tap, own_tap = (FINAL, FINAL) if normed else (target.layers, 1)
        return Draft(decoder, (tap,), own_tap, hidden)

    return describe


def eagle3(c: Config, target: Decoder, own_embedding: bool) -> Draft:
    """One Llama layer on three of the target's layers, with a head for the commonest tokens (Li et al. 2025)."""
    if not (c.has("draft_vocab_size") or "eagle3" in c.architecture.lower()):
        raise CheckpointError(f"{c.architecture} is not an EAGLE-3 draft. Use --speculative-algorithm STANDALONE.")
    options = c.section("eagle_config")
    c.require("num_hidden_layers", 1)
    for key in ("bias", "norm_before_fc", "norm_before_residual", "fc_norm", "use_aux_norm", "tie_word_embeddings"):
        c.require(key, False)
        options.require(key, False)
    options.require("use_aux_hidden_state", True)
    hidden, norm, layers = c.size("hidden_size"), rms_norm(c), target.layers
    usual = tuple(min(max(tap, 0), layers) - 1 for tap in (2, layers // 2, layers - 3))
    taps = tuple(after + 1 for after in options.sizes("eagle_aux_hidden_state_layer_ids", default=usual))
    shape = c.size("target_hidden_size", "hidden_size"), c.size("vocab_size")
    if shape != (target.tapped, target.vocabulary) or max(taps, default=layers + 1) > layers:
        raise CheckpointError(
            f"The draft is for a model {shape[0]} wide, with {shape[1]} tokens and taps after {list(taps)} layers. "
            f"This one is {target.tapped} wide, with {target.vocabulary} and {layers}. Use a draft made for it."
        )
    width, window = len(taps) * target.tapped, window_of(c) if c.flag("use_sliding_window", default=False) else None

    def layer(i: int, at: Weights) -> list[Stage]:
        return [
            Stage(ReadAside(width, None), Widening(Weights("model") / "fc", hidden, width)),
            Stage(EagleRead(norm(at / "hidden_norm")), gqa(c, at, inputs=2 * hidden, window=window)),
            Stage(norm(at / "post_attention_layernorm"), dense(c, at / "mlp")),
        ]

    entry = EagleEntry(hidden, width, norm(Weights("model.layers.0.input_layernorm")))
    head = Table(Weights("lm_head"), c.size("draft_vocab_size", "vocab_size"), hidden)
    borrowed = (Embedding,) if hidden == target.hidden and not own_embedding else ()
    decoder = Decoder(c, layer, norm, layers=1, embedding=entry, name_map=EAGLE3_SPELLING, head=head, borrowed=borrowed)
    c.refuse_ignored_keys()
    own_tap = FINAL if c.flag("norm_output", default=False) else 1
    return Draft(decoder, taps, own_tap, width + hidden)
