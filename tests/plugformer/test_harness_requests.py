"""Which tokens a request of the harness scores, and where its generation stops."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from lm_eval.api.model import CachingLM
from lm_eval.models.huggingface import HFLM

import plugformer
from plugformer.harness import HarnessModel
from plugformer.zero_shot.adapter import generation_settings
from plugformer.zero_shot.continuations import encode_pair
from support.peers import byte_tokenizer, tiny
from support.runs import trained

pytestmark = pytest.mark.usefixtures("workplace")
MERGES = [("c", "a"), ("ca", "t"), ("\u2581", "cat"), ("t", "s"), ("?", "\n"), ("\u2581", "a")]


def requests(*arguments):
    return [SimpleNamespace(args=each) for each in arguments]


def sentencepiece(folder, bos=True):
    """Like Llama 2's, it puts a space before any text. It also joins a line break to a mark, as Llama 3's does."""
    pieces = ["<s>", "</s>", *"\u2581acst?\n", *map("".join, MERGES)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def log_probability(model, context, continuation):
    with torch.no_grad():
        logits = model(torch.tensor([context + continuation])).logits[0, len(context) - 1 : -1]
    return logits.log_softmax(-1)[range(len(continuation)), continuation].sum().item()


def test_an_answer_that_merges_with_its_context_is_scored_on_its_own_tokens():
    model, tokenizer = tiny("LlamaForCausalLM", "m", vocab_size=15), sentencepiece("m")
    expected = {
        ("a ca", "t"): ("<s> _a _ ca", "t"),  # the joined text has fewer tokens than the context
        ("tc", "a"): ("<s> _ t c", "a"),  # as many
        ("tc", "a cat"): ("<s> _ t c", "a _cat"),  # more, and only the start of the answer is swallowed
        ("at", "sa"): ("<s> _a t", "s a"),
        ("cat?\n", "a"): ("<s> _cat ?\n", "a"),  # the line break stays in the context
        ("cat?", "\na"): ("<s> _cat ?", "\n a"),
    }
    ours = HarnessModel("m", device="cpu")
    for pair, pieces in expected.items():
        ids = (tokenizer.convert_tokens_to_ids(each.replace("_", "\u2581").split(" ")) for each in pieces)
        assert ours.loglikelihood(requests(pair))[0][0] == pytest.approx(log_probability(model, *ids), rel=1e-4)
    assert ours.get_model_info()["notes"][-1].startswith("6 answer(s) merge")
    short = HarnessModel("m", device="cpu", max_length=2).loglikelihood(requests(("a ca", "t")))[0][0]
    context, answer = (tokenizer.convert_tokens_to_ids(each) for each in (["\u2581", "ca"], ["t"]))
    assert short == pytest.approx(log_probability(model, context, answer), rel=1e-4)


@pytest.mark.parametrize("bos", [False, True])
def test_any_pair_keeps_its_text_and_is_divided_as_by_the_hf_model_wherever_that_keeps_it_too(bos):
    model, tokenizer = tiny("LlamaForCausalLM", "m", vocab_size=15), sentencepiece("m", bos)
    theirs, ours, draw = HFLM(model, tokenizer=tokenizer), plugformer.load("m").tokenizer, random.Random(0)
    merged = 0
    for _ in range(500):
        context, answer = ("".join(draw.choices([*"acst? \n", "ca"], k=draw.randint(1, 4))) for _ in range(2))
        pair, (start, rest) = encode_pair(ours, context := "s" + context, answer), theirs._encode_pair(context, answer)
        assert tokenizer.decode(pair.context + pair.continuation, skip_special_tokens=True) == context + answer
        assert tokenizer.decode(pair.context, skip_special_tokens=True) in (context, context.rstrip())
        assert pair.merged == (start + rest != tokenizer.encode(context + answer))
        assert pair.merged or pair[:2] == (start, rest)
        merged += pair.merged
    assert merged > 10


def test_a_tasks_settings_may_ask_for_one_beam_but_not_for_two():
    assert generation_settings({"until": ["."], "num_beams": 1}).stops == ["."]
    with pytest.raises(plugformer.ConfigError, match=r"num_beams, .* Remove it"):
        generation_settings({"until": ["."], "num_beams": 2})


def test_a_continuation_of_no_tokens_is_refused():
    tiny("LlamaForCausalLM", "m", vocab_size=15), sentencepiece("m")
    ours = HarnessModel("m", device="cpu")
    for pair in (("cat", ""), ("cat ", ""), ("", ""), ("", "<s>"), ("cat", "z")):  # it drops a letter that it lacks
        with pytest.raises(plugformer.InputError, match=r"no token at all|has no tokens for it"):
            ours.loglikelihood(requests(("cat", " a"), pair))


@pytest.mark.parametrize("name", ["char", "byte", "bpe", "word"])
def test_our_own_tokenizers_score_all_of_an_answer_or_refuse_it(name):
    tokenizer = plugformer.component("tokenizer", name)
    tokenizer.fit(["the cat sat on a catnap nap\n"] * 9, [])
    assert encode_pair(tokenizer, "the ", "cat")[:2] == (tokenizer.encode("the"), tokenizer.encode(" cat"))
    for context, answer in (("the cat", "nap"), ("the cat", "nap sat"), ("the hoh", "nap sat")):
        if name == "word":
            with pytest.raises(plugformer.InputError, match="has no tokens for it there"):
                encode_pair(tokenizer, context, answer)
        else:
            assert encode_pair(tokenizer, context, answer)[:2] == (tokenizer.encode(context), tokenizer.encode(answer))
    with pytest.raises(plugformer.InputError, match="no token at all"):
        encode_pair(tokenizer, "the", " " if name == "word" else "")


def reciting(model, chain):
    """Rewire a Llama so that each token of `chain` is followed by the next, and the last by itself."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for axis, (token, following) in enumerate(pairwise([*chain, chain[-1]])):
            model.model.embed_tokens.weight[token, axis] = model.lm_head.weight[following, axis] = 1


@pytest.mark.parametrize(
    ("generation", "options", "answers"),
    [
        ({"eos_token_id": 1}, {}, {
            (): "a bcd", "<mask>": "a", ("zz", "<mask>"): "a", "a<mask>": "a", "bc": "a ", "?a": "a bcd",
            ("c", "bc"): "a b", "mask": "a",
        }),
        ({"eos_token_id": [1, 3]}, {}, {(): "a"}),
        ({"eos_token_id": None}, {}, {(): "a bcd", "<mask>": "a"}),
        ({"eos_token_id": 1, "no_repeat_ngram_size": 1}, {}, {"<s>": "a bcd"}),
        ({}, {"think_end_token": "b"}, {(): "cd", "d": "c"}),
        ({}, {"think_end_token": "3"}, {(): "bcd", "c": "b"}),
    ],
)  # fmt: skip
def test_generation_stops_where_the_hf_model_stops(generation, options, answers):
    model, tokenizer = tiny("LlamaForCausalLM", "m", vocab_size=260, tie_word_embeddings=False), byte_tokenizer("m")
    reciting(model, tokenizer.encode("?a<mask> bcd</s>x"))
    model.generation_config.update(**generation)
    model.config.eos_token_id = model.generation_config.eos_token_id
    model.save_pretrained("m")
    ours, theirs = HarnessModel("m", device="cpu", **options), HFLM(model, tokenizer=tokenizer, **options)
    for until, answer in answers.items():
        settings = {"until": until if isinstance(until, str) else [*until], "max_gen_toks": 12}
        asked = requests(("Q?", settings), ("b", settings), ("<s>d", settings))  # one batch, whose rows end apart
        found = ours.generate_until(asked)
        assert found == theirs.generate_until(asked, disable_tqdm=True)
        assert found[0] == answer


def test_the_checkpoints_processors_apply_as_in_the_hf_model():
    model, tokenizer = tiny("LlamaForCausalLM", "m", vocab_size=260, tie_word_embeddings=False), byte_tokenizer("m")
    reciting(model, tokenizer.encode("?ab"))
    model.generation_config.update(forced_eos_token_id=2)
    model.save_pretrained("m")
    asked = requests(("?", {"until": [], "max_gen_toks": 4}))
    theirs = HFLM(model, tokenizer=tokenizer).generate_until(asked, disable_tqdm=True)
    assert HarnessModel("m", device="cpu").generate_until(asked) == theirs == ["abb"]


def test_a_reserved_eos_stops_a_model_that_does_not_name_it():
    model = trained("tokenizer=byte", "data.documents=line").model
    eos, model.eos = model.tokenizer.special("eos"), None

    def recite(logits, session):
        logits[:, [ord("a"), eos, ord("x")][session.generated.shape[1]]] = 1e9
        return logits

    model.processors = [recite]
    assert HarnessModel(model).generate_until(requests(("t", {"until": [], "max_gen_toks": 3}))) == ["a"]


def test_a_cache_from_earlier_rules_is_not_served():
    tiny("LlamaForCausalLM", "m", vocab_size=15), sentencepiece("m")
    ours, asked = HarnessModel("m", device="cpu"), requests(("ca", "t"))
    first = CachingLM(ours, "cache.db")
    answers = first.loglikelihood(asked)
    second = CachingLM(ours, "cache.db")
    assert second.loglikelihood(asked) == answers and ours.merged_answers == 1
    del second.dbdict["plugformer"]
    with pytest.raises(plugformer.ConfigError, match="Give --use_cache a new path"):
        CachingLM(ours, "cache.db")
