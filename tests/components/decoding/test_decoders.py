import itertools
import math
from collections import Counter

import pytest
import torch

import plugformer
from plugformer import component
from plugformer.components.decoding.beam import blockwise_topk
from support import small
from support.peers import tiny

TOPOLOGIES = ["architecture=decoder_only", "architecture=encoder_decoder"]
PROMPTS = [[5, 6, 7, 8, 9, 5, 6], [10], [11, 12, 13]]


class Scripted(plugformer.Session):
    """Log-probabilities from a function of the tokens so far, with no model."""

    def __init__(self, table, max_new_tokens, eos=(), prompt=1):
        self.table, self.max_new_tokens, self.eos = table, max_new_tokens, eos
        self.prompts = torch.zeros(1, prompt, dtype=torch.long)
        self.generated = self.prompts[:, :0]
        self.logits = torch.tensor([table(())])

    def extend(self, tokens):
        self.generated = torch.cat([self.generated, tokens[:, None]], 1)
        self.logits = torch.tensor([self.table(tuple(row)) for row in self.generated.tolist()])
        return self.logits

    def reorder(self, parents):
        self.prompts, self.generated = self.prompts[parents], self.generated[parents]

    def sample(self, logits):
        raise AssertionError("a search does not sample")

    def emit(self, tokens):
        pass


@pytest.mark.parametrize("decoding", [component("decoding", "greedy"), component("decoding", "beam", beams=1)])
def test_one_beam_is_greedy(decoding):
    def table(tokens):  # a, EOS, b
        return [math.log(p) for p in ((0.2, 0.6, 0.2) if tokens else (0.5, 0.4, 0.1))]

    (result,) = decoding.decode(Scripted(table, 5, eos=(1,)))
    assert result.tokens == [0, 1]
    assert result.score == pytest.approx(math.log(0.5 * 0.6) / 2)


@pytest.mark.parametrize(("penalty", "tokens", "score"), [(1.0, [0, 0, 1], -0.5), (0.0, [1], -1.0)])
def test_length_penalty_does_not_count_the_prompt(penalty, tokens, score):
    steps = {(): [-0.5, -1.0], (0,): [-0.5, -9.0], (0, 0): [-9.0, -0.5]}
    beam = component("decoding", "beam", beams=3, length_penalty=penalty)
    (result,) = beam.decode(Scripted(lambda tokens: steps.get(tokens, [-9.0, -9.0]), 3, eos=(1,), prompt=100))
    assert (result.tokens, result.score) == (tokens, pytest.approx(score))


@pytest.mark.parametrize("eos", [None, 2])
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_a_wide_beam_finds_the_exhaustive_best(topology, eos):
    model, prompt = small(topology, "vocab_size=4"), [1, 3]
    sequences = torch.tensor(list(itertools.product(range(4), repeat=3)))
    before = torch.tensor([0] if model.reads_source else prompt).expand(64, -1)
    source = {"source": torch.tensor(prompt).expand(64, -1)} if model.reads_source else {}
    logits = model(torch.cat([before, sequences[:, :2]], 1), **source).logits[:, -3:]
    steps = logits.log_softmax(-1).gather(2, sequences[..., None])[..., 0].tolist()
    scores = {}
    for sequence, values in zip(sequences.tolist(), steps, strict=True):
        length = sequence.index(eos) + 1 if eos in sequence else 3
        scores[tuple(sequence[:length])] = sum(values[:length]) / length
    (result,) = model.generate([prompt], 3, decoding=component("decoding", "beam", beams=64), eos=eos)
    assert tuple(result.tokens) == max(scores, key=scores.get)
    assert result.score == pytest.approx(max(scores.values()), abs=1e-5)


@pytest.mark.parametrize("decoding", ["greedy", "beam", "sample"])
@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_a_batch_equals_its_rows_alone(topology, decoding, device):
    processors = ["processors.repetition_penalty=true", "processors.no_repeat_ngram.size=2"]
    processors += ["processors.min_length.tokens=4", "processors.min_length.with_prompt=true"]
    model = small(topology, f"decoding={decoding}", "eos=[0,1,2,3,4,14,15,16]", *processors).to(device)
    together = model.generate(PROMPTS, 12, seed=3)
    alone = [model.generate([prompt], 12, seed=3)[0] for prompt in PROMPTS]
    assert [result.tokens for result in together] == [result.tokens for result in alone]
    assert [result.score for result in together] == pytest.approx([result.score for result in alone], abs=1e-4)
    assert any(len(result.tokens) < 12 for result in together)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.7}, [0.5, 0.3, 0, 0]),
        ({"top_p": 0.01}, [1, 0, 0, 0]),
        ({"temperature": 0.5, "min_p": 0.2}, [0.25, 0.09, 0, 0]),
    ],
)
def test_sampling_follows_the_cut_distribution(options, weights):
    model = small("vocab_size=4", "depth=1", "head.bias=true")
    model.head.output.weight.data.zero_()
    model.head.bias.data = torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    results = model.generate([[0]] * 500, 4, decoding=component("decoding", "sample", **options), seed=0)
    counts = Counter(token for result in results for token in result.tokens)
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.035)


def test_the_seed_decides_the_samples():
    model = small("decoding=sample")
    first, again, other = (model.generate([[5]], 10, seed=seed)[0].tokens for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.covering
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 4},
        {"min_length": 9, "forced_eos_token_id": 2},
        *(
            {"num_beams": 3, "length_penalty": penalty, "early_stopping": early}
            for penalty in (0.0, 1.0, 2.0)
            for early in (True, False, "never")
        ),
        {
            "num_beams": 4,
            "repetition_penalty": 1.3,
            "no_repeat_ngram_size": 2,
            "min_length": 5,
            "forced_eos_token_id": 2,
        },
    ],
    ids=str,
)
@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "BartForConditionalGeneration"])
def test_stored_settings_give_the_tokens_of_transformers(architecture, settings, tmp_path):
    theirs = tiny(architecture, tmp_path)
    seq2seq = theirs.config.is_encoder_decoder
    # Many stop tokens, so that beams end at different steps and the stopping rule matters.
    stored = {"eos_token_id": [2, *range(20, 28)], "max_new_tokens": 12, "forced_eos_token_id": None, **settings}
    theirs.generation_config.update(
        **stored, **({"forced_bos_token_id": 0} if seq2seq and "min_length" in stored else {})
    )
    theirs.save_pretrained(tmp_path)
    expected = [theirs.generate(torch.tensor([row]))[0, 1 if seq2seq else len(row) :].tolist() for row in PROMPTS]
    model = plugformer.load(tmp_path)
    assert [result.tokens for result in model.generate(PROMPTS)] == expected

    plugformer.export(model, tmp_path / "exported")
    assert plugformer.load(tmp_path / "exported").spec == model.spec


@pytest.mark.parametrize(
    ("overrides", "prompts", "most", "message"),
    [
        ([], [[]], 3, "start_token"),
        ([], [[50]], 3, "vocab_size=50"),
        ([], [5, 6], 3, "Prompts look like"),
        (["positional=learned"], [[1] * 60], 6, "max_new_tokens=5 or fewer"),
        (["architecture=encoder_only"], [[1]], 3, "causal"),
        (["architecture=encoder_decoder"], [[1], []], 3, "Source 1 is empty"),
    ],
)
def test_refusals_name_the_cause(overrides, prompts, most, message):
    with pytest.raises(plugformer.PlugformerError, match=message):
        small(*overrides).generate(prompts, most)


@pytest.mark.parametrize("decoding", ["greedy", "beam", "sample"])
def test_processors_that_forbid_everything_are_refused(decoding):
    model = small("vocab_size=2", f"decoding={decoding}", "processors.no_repeat_ngram.size=1")
    with pytest.raises(plugformer.ConfigError, match="forbid"):
        model.generate([[0, 1]], 2)


@pytest.mark.parametrize("vocabulary", [5, 2048, 2100])
def test_the_best_tokens_by_blocks_are_those_of_a_sort(vocabulary, device):
    logits = torch.randn(4, vocabulary, device=device)
    logits[1, -3:] += 10
    logits[2, :3] += 10
    logits[3, 4:] = -torch.inf
    scores, chosen = blockwise_topk(logits, 4)
    expected = logits.sort(descending=True)
    assert torch.equal(scores, expected.values[:, :4])
    assert torch.equal(chosen, expected.indices[:, :4])
