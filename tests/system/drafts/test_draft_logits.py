"""A broken draft only lowers the acceptance, so each kind's own logits are held against a plain reference."""

import copy
import functools
import math
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import seamline
from seamline.checkpoint.config import Config
from seamline.models.drafts import eagle3
from seamline.models.registry import build_decoder
from tests.support import drafts
from tests.support.oracle import GREEDY, TOLERANCE, _model, reference_logprobs, texts_without_near_ties
from tests.support.plain.parts import attend, rope_turns, rotate, split
from tests.support.tiny_checkpoints import SELECTION_MARGIN, ClosestSelection

pytestmark = pytest.mark.slow

SAMPLING = GREEDY | {"max_new_tokens": 12}
COMMON = {"transport": "local", "threads": 1, "max_total_tokens": 256}
LAYOUTS = {
    "one rank": {},
    "TP 2 with fusion": {"tp_size": 2},
    "DP 2": {"tp_size": 4, "attn_dp_size": 2, "ep_size": 2, "moe_a2a_backend": "alltoall"},
    "PP 2": {"pp_size": 2, "tp_size": 3, "enable_layernorm_sp": True, "chunked_prefill_size": 9},
    "CP 2": {"tp_size": 2, "attn_cp_size": 2, "enable_prefill_cp": True, "enable_two_batch_overlap": True},
}


@functools.cache
def completions_without_a_draft(folder):
    """Three prompts, and the target's own greedy output for each."""
    prompts = [text[:length] for text, length in zip(texts_without_near_ties(folder), (1, 18, 31), strict=True)]
    with seamline.Engine(folder, **COMMON) as engine:
        results = engine.generate(input_ids=prompts, sampling_params=SAMPLING)
    return prompts, [result["output_ids"] for result in results]


def draft_samples(folder, flags):
    """Each sample that the draft model took, in a run in which about three of four guesses were accepted."""
    prompts, outputs = completions_without_a_draft(folder)
    texts = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
    with (
        drafts.steered(texts, random.Random(0)) as samples,
        seamline.Engine(flags.pop("model", folder), audit=True, **COMMON, **flags) as engine,
    ):
        results = engine.generate(input_ids=prompts, sampling_params=SAMPLING)
        assert [result["output_ids"] for result in results] == outputs
        assert 0 < engine.stats().accepted_tokens < engine.stats().drafted_tokens
    assert {len(guesses) for _, guesses, _, _ in samples} == {0, 1, 2}
    return samples


def assert_near(samples, reference, target_ids=None, max_checked=9):
    """Checks up to `max_checked` samples, spread evenly. One with a near-tie in the reference's routing is skipped."""
    stride = math.ceil(len(samples) / max_checked)
    num_checked = 0
    for accepted, guesses, chosen, top in samples[::stride]:
        with torch.no_grad(), ClosestSelection() as closest:
            expected = reference(accepted, guesses).double().log_softmax(-1)
        if closest.margin < SELECTION_MARGIN:
            continue
        num_checked += 1
        assert max(abs(logprob - expected[token]) for logprob, token in top) <= TOLERANCE
        best_logprob, best_token = top[0]
        assert best_logprob >= expected.max() - TOLERANCE
        assert chosen == [best_token if target_ids is None else target_ids[best_token]]
    assert num_checked > max_checked // 2


def norm(x, weight, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def residuals(model, tokens, replaced=None):
    """The residual after each number of layers, and the final hidden state. `replaced` gives some layers' inputs."""
    layers, found, hooks = model.get_decoder().layers, {}, []
    for index, layer in enumerate(layers):

        def before(_, args, index=index):
            found.setdefault(index, args[0][0])
            return (replaced[index][None], *args[1:]) if index in (replaced or {}) else None

        def after(_, args, output, index=index):
            found[index + 1] = (output[0] if isinstance(output, tuple) else output)[0]

        hooks += [layer.register_forward_pre_hook(before), layer.register_forward_hook(after)]
    final = model(input_ids=torch.tensor([tokens]), use_cache=False, output_hidden_states=True).hidden_states[-1][0]
    for hook in hooks:
        hook.remove()
    return [found[index] for index in range(len(layers) + 1)], final


def next_n_reference(folder, run_layer=None, embedding=None):
    """`run_layer(tokens, x)` and `embedding` are for a draft whose layer or embedding is not like the model's."""
    spec = drafts.NEXT_N[folder.name]
    model = _model(folder)
    tensors = load_file(drafts.with_next_n(folder) / "model.safetensors")
    embedding_norm, hidden_norm, projection, final_norm = (
        tensors[f"{name.format(at=spec.at)}.weight"] for name in spec.ends
    )
    head = tensors[spec.head.format(at=spec.at) + ".weight"] if spec.head else model.lm_head.weight
    embedding = model.get_input_embeddings().weight if embedding is None else embedding
    config = model.config.get_text_config()
    eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon

    def logits(accepted, guesses):
        between, final = residuals(model, accepted[:-1])
        features, tokens = final if spec.normed else between[-1], accepted[1:]
        for guess in [*guesses, None]:
            embedded = norm(embedding[tokens], embedding_norm + spec.offset, eps)
            x = torch.cat([embedded, norm(features, hidden_norm + spec.offset, eps)], -1) @ projection.T
            x = run_layer(tokens, x) if run_layer else x
            for layer in spec.like:
                x = residuals(model, tokens, {layer: x})[0][layer + 1]
            normed = norm(x, final_norm + spec.offset, eps)
            features, tokens = torch.cat([features, (normed if spec.normed else x)[-1:]]), [*tokens, guess]
        return normed[-1] @ head.T

    return logits


def eagle3_reference(folder, draft, taps):
    """From the equations of Li et al. 2025, with no cache."""
    model = _model(folder)
    tensors = load_file(draft / "model.safetensors")
    w = {name.removesuffix(".weight").removeprefix("midlayer."): tensor for name, tensor in tensors.items()}
    embedding = w.get("embed_tokens", model.get_input_embeddings().weight)

    def logits(accepted, guesses):
        between, _ = residuals(model, accepted[:-1])
        features, tokens = torch.cat([between[tap] for tap in taps], -1) @ w["fc"].T, accepted[1:]
        for guess in [*guesses, None]:
            both = torch.cat(
                [norm(embedding[tokens], w["input_layernorm"], 1e-5), norm(features, w["hidden_norm"], 1e-5)], -1
            )
            q, k, v = (
                split(both @ w[f"self_attn.{name}_proj"].T, heads) for name, heads in zip("qkv", (4, 2, 2), strict=True)
            )
            turns = rope_turns(len(tokens), q.shape[-1], 300.0)
            q, k = (rotate(each, turns, q.shape[-1] // 2) for each in (q, k))
            x = features + attend(q, k, v) @ w["self_attn.o_proj"].T
            inner = norm(x, w["post_attention_layernorm"], 1e-5)
            gate = torch.nn.functional.silu(inner @ w["mlp.gate_proj"].T)
            up = inner @ w["mlp.up_proj"].T
            x = x + (gate * up) @ w["mlp.down_proj"].T
            features, tokens = torch.cat([features, x[-1:]]), [*tokens, guess]
        return norm(x[-1], w["norm"], 1e-5) @ w["lm_head"].T

    return logits, (w["d2t"] + torch.arange(len(w["d2t"]))).tolist()


WITH_REFERENCE = [family for family, spec in drafts.NEXT_N.items() if spec.like]
NEXT_N_CASES = [("deepseek_v3", layout) for layout in LAYOUTS] + [
    (family, list(LAYOUTS)[1 + index % 4]) for index, family in enumerate(WITH_REFERENCE[1:])
]


@pytest.mark.parametrize(("family", "layout"), NEXT_N_CASES)
def test_a_next_n_layer_gives_the_logits_of_transformers_layers(family, layout, tiny):
    folder = tiny(family)
    flags = {"model": drafts.with_next_n(folder), "speculative_algorithm": "NEXTN", **LAYOUTS[layout]}
    assert_near(draft_samples(folder, flags), next_n_reference(folder))


@pytest.mark.parametrize("own", [True, False])
def test_the_draft_layer_of_dots3_has_its_own_embedding_if_the_checkpoint_holds_one(own, tiny, tmp_path):
    folder = tiny("dots3")
    model, spliced = shutil.copytree(drafts.with_next_n(folder), tmp_path / "dots3"), copy.deepcopy(_model(folder))
    layers, tensors = spliced.get_decoder().layers, load_file(drafts.with_next_n(folder) / "model.safetensors")
    layers[1].mlp = layers[0].mlp  # the draft's is sliding attention with a dense FFN
    embedding = tensors["model.embed_tokens.weight"].flip(0) if own else None
    if own:
        save_file(tensors | {"model.mtp.embed_tokens.weight": embedding}, model / "model.safetensors")
    reference = next_n_reference(folder, lambda tokens, x: residuals(spliced, tokens, {1: x})[0][2], embedding)
    assert_near(draft_samples(folder, {"model": model, "speculative_algorithm": "NEXTN", **LAYOUTS["PP 2"]}), reference)


def test_a_recurrent_next_n_layer_gives_those_logits_too_and_no_prefix_is_reused(tiny, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(tiny("nemotron_h"), tmp_path / "nemotron_h")
    mamba = replace(drafts.NEXT_N["nemotron_h"], like=(0, 4), parts={"0.": "", "4.": "/mtp.layers.1."})
    monkeypatch.setitem(drafts.NEXT_N, "nemotron_h", mamba)
    model = drafts.with_next_n(folder)
    flags = {"speculative_algorithm": "NEXTN", "json_model_override_args": '{"mtp_hybrid_override_pattern": "ME"}'}
    assert_near(draft_samples(folder, {"model": model, **flags, **LAYOUTS["PP 2"]}), next_n_reference(folder))
    with seamline.Engine(model, threads=1, max_total_tokens=256, **flags) as engine:
        asked = {"input_ids": list(range(20, 60)), "sampling_params": GREEDY | {"max_new_tokens": 4}}
        first, again = engine.generate(**asked), engine.generate(**asked)
    assert (again["output_ids"], again["meta_info"]["cached_tokens"]) == (first["output_ids"], 0)
    assert "No cached prefix is reused" in caplog.text


@pytest.mark.parametrize("family", sorted(drafts.NEXT_N.keys() - WITH_REFERENCE))
def test_a_next_n_layer_that_transformers_has_no_like_of_gives_the_same_bits_on_two_layouts(family, tiny):
    folder = tiny(family)
    flags = {"model": drafts.with_next_n(folder), "speculative_algorithm": "NEXTN", "exact": True}
    assert draft_samples(folder, flags | LAYOUTS["CP 2"] | {"tp_size": 4}) == draft_samples(folder, flags | {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_eagle3_gives_the_logits_of_its_equations_with_a_tap_after_the_last_layer(layout, tiny):
    folder = tiny("qwen3_moe")
    draft = drafts.eagle3_for(folder, after=(0, 1, 2), own_embedding=layout == "DP 2")
    flags = {"speculative_algorithm": "EAGLE3", "speculative_draft_model_path": str(draft), **LAYOUTS[layout]}
    assert_near(draft_samples(folder, flags), *eagle3_reference(folder, draft, taps=(1, 2, 3)))


def test_eagle3_taps_a_low_a_middle_and_a_high_layer_by_default(tiny):
    deep = build_decoder(Config.read(tiny("llama"), '{"num_hidden_layers": 32}'))
    assert eagle3(Config.read(drafts.eagle3_for(tiny("llama"))), deep, own_embedding=False).taps == (2, 16, 29)


@pytest.mark.parametrize(("family", "draft"), [("llama", "falcon_h1"), ("qwen3_5", "mistral")])
def test_a_standalone_draft_of_another_family_gives_its_own_logits(family, draft, tiny):
    flags = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(tiny(draft))}
    samples = draft_samples(tiny(family), flags | LAYOUTS["PP 2"])
    assert_near(
        samples,
        lambda accepted, guesses: reference_logprobs(tiny(draft), (*accepted, *guesses))[-1],
        max_checked=len(samples),
    )
