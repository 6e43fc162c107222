from collections import Counter
from functools import partial

import pytest
import torch
from scipy.stats import chisquare

import plugformer
from plugformer.inference.speculative import PromptLookup
from support import assert_close, small, tokens

speculative = partial(plugformer.component, "decoding", "speculative")
PROMPTS = [[5, 6, 7, 5, 6, 7, 5], [8], [3, 4, 3]]
MODELS = [(), ("pattern=local", "pattern.window=3"), ("attention=lstm",), ("model=t5",), ("model=gpt2",)]


def near(overrides):
    """A draft that is often right, and often wrong."""
    draft = small(*overrides)
    with torch.no_grad():
        for parameter in draft.parameters():
            parameter.add_(0.02 * torch.randn_like(parameter))
    return draft


@pytest.mark.covering
@pytest.mark.parametrize("drafted", [False, True], ids=["lookup", "model"])
@pytest.mark.parametrize("overrides", MODELS)
def test_it_gives_the_tokens_of_greedy_and_of_sample(overrides, drafted, device):
    model, draft = small(*overrides).to(device), {"draft": near(overrides)} if drafted else {}
    sampling = {"temperature": 0.4, "top_p": 0.9}
    pairs = [
        (speculative(**draft), None),
        (speculative(**draft, **sampling), plugformer.component("decoding", "sample", **sampling)),
    ]
    penalty = [plugformer.component("processor", "no_repeat_ngram", size=6)]
    for decoders in pairs:
        for prompts, options in (
            (PROMPTS[:1], {}),
            (PROMPTS, {"eos": [1, 2, 9]}),
            (PROMPTS[2:], {"processors": penalty}),
        ):
            ours, plain = (model.generate(prompts, 40, decoding=each, seed=1, **options) for each in decoders)
            assert [result.tokens for result in ours] == [result.tokens for result in plain]
            assert_close(torch.tensor([result.score for result in ours]), [result.score for result in plain], 1e-4)


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_short_generations_and_streaming(length):
    model, heard = small(), []
    (result,) = model.generate(PROMPTS[:1], length, decoding=speculative(draft=small()), on_tokens=heard.extend)
    assert heard == result.tokens == model.generate(PROMPTS[:1], length)[0].tokens


@pytest.mark.parametrize("drafted", [False, True], ids=["lookup", "model"])
def test_sampling_follows_the_models_distribution(drafted):
    """Over three tokens of a vocabulary of three, against the product of full passes' probabilities."""
    model, prompt, draws = small("vocab_size=3", "depth=1"), [0, 1, 2, 0, 1], 600
    decoding = speculative(
        temperature=3.0, **({"draft": small("vocab_size=3", "depth=1", "seed=1")} if drafted else {})
    )
    found = Counter(tuple(model.generate([prompt], 3, decoding=decoding, seed=seed)[0].tokens) for seed in range(draws))
    endings = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = model(torch.cat([torch.tensor(prompt).expand(27, -1), endings], 1)).logits[:, 4:-1].detach().double()
    expected = draws * (logits / 3).softmax(-1).gather(2, endings[..., None]).prod(1)[:, 0]
    assert chisquare([found[tuple(ending)] for ending in endings.tolist()], expected).pvalue > 0.01


def test_a_draft_that_is_always_right_saves_most_passes(tmp_path):
    model, passes = small(), []
    plugformer.save(model, tmp_path)
    model.register_forward_hook(lambda *_: passes.append(1))
    model.generate(PROMPTS[:1], 50, decoding=speculative(draft=str(tmp_path)))
    assert len(passes) == 7  # the prompt, and then the 49 tokens that are fed back, as 3 + 5 + 9 + 11 + 11 + 10


def test_a_draft_that_is_always_wrong_is_seldom_asked():
    model, draft, lengths = small(), small(), []
    with torch.no_grad():
        draft.head.output.weight.neg_()
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    model.generate([[5]], 100, decoding=speculative(draft=draft))
    assert len(lengths) == 100
    assert [step for step, length in enumerate(lengths) if length > 1] == [1, 3, 6, 11, 20, 37, 54, 71, 88]


def test_lookup_takes_the_longest_and_then_the_latest_match():
    def guess(text, count=3):
        return PromptLookup([text[:-1]], 2).guess(torch.tensor([text[-1:]]), count, [False]).tolist()

    assert guess([1, 2, 3, 4, 5, 2, 9, 1, 2]) == [[3, 4, 5]]
    assert guess([2, 3, 2, 4, 5, 6, 2]) == [[4, 5, 6]]
    assert guess([7, 1, 2, 1], 5) == [[2, 1, 2, 1, 2]]
    assert guess([1, 2, 3]) == [[]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"top_k": 5}, "would do nothing at temperature 0"),
        (lambda: {"draft": small(), "ngram": 2}, "would do nothing beside"),
        (lambda: {"draft": small("vocab_size=60")}, "same tokenizer"),
        (lambda: {"draft": "./no/such/run"}, "decoding.draft: ./no/such/run"),
        (lambda: {"draft": small("model=bert")}, "decoding.draft: Generation needs a causal model"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(plugformer.PlugformerError, match=message):
        small().generate(tokens(1, 3), 5, decoding=speculative(**options()))
