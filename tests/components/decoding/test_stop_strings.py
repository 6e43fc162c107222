"""Stop strings, against transformers' `stop_strings`."""

import json
import random

import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers

import plugformer
from plugformer import component
from plugformer.components.generation.stop_strings import StopStrings
from plugformer.data.tokenizers import Ids
from plugformer.inference.conversation import Conversation
from plugformer.plugins.huggingface.tokenizer import HubTokenizer
from support import small
from support.peers import byte_tokenizer, tiny

TEXT = "User: é€ the user's\n\n<end> 😀 éé stopper\nUser:\n€ Users 😀😀 the end"
STOPS = ["User:", "\n\n", "\n", "é", "€ t", " the", "top", "<end>", "😀😀", "s\n\n<e"]
PROMPTS = [[40, 50, 60, 70, 40, 50], [80], [90, 100, 110]]


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=272, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([TEXT], trainer)
    return backend


def byte_fallback():
    """As Llama 2's is."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁Userthopn", "er", "▁t", "▁th", "Us"]
    merges = [("e", "r"), ("▁", "t"), ("▁t", "h"), ("U", "s")]
    backend = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_the_same_tokens_complete_a_string_as_in_transformers(make):
    backend, ours, draw = make(), HubTokenizer(source=""), random.Random(0)
    backend.add_special_tokens(["<end>"])
    ours.restore({"pipeline": backend.to_str(), "settings": {}})
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    starts = [draw.randrange(len(TEXT)) for _ in range(30)]
    pieces = ["so", TEXT, *(TEXT[start : start + draw.randint(1, 5)] for start in starts)]
    ids = torch.tensor([[token for piece in pieces for token in ours.encode(piece)]])
    for stop in STOPS:
        finder, criterion = StopStrings(stop, ours), transformers.StopStringCriteria(theirs, stop)
        ends = range(1, ids.shape[1])
        found = [end for end in ends if finder.completed(ids[:, :1], ids[:, 1:end], ids[:, end], torch.tensor([0]))]
        assert found == [end for end in ends if criterion(ids[:, : end + 1], None)] != [], stop


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model that writes only a, b, c and d, with stop strings and no EOS in its generation_config.json."""
    folder = tmp_path_factory.mktemp("published")
    torch.manual_seed(0)
    theirs, tokenizer = tiny("LlamaForCausalLM", folder, vocab_size=260), byte_tokenizer(folder)
    letters = tokenizer.encode("abcd")
    with torch.no_grad():
        theirs.model.embed_tokens.weight[:, 0] = 8
        theirs.model.norm.weight[0] = 1
        theirs.lm_head.weight[:, 0] = -20
        theirs.lm_head.weight[letters, 0] = 0
    theirs.generation_config.update(
        stop_strings=["ab", "dca", "cb", "dda", "ddb"], eos_token_id=None, max_new_tokens=24
    )
    theirs.generation_config.no_repeat_ngram_size = 4  # or it would repeat one letter
    theirs.save_pretrained(folder)
    return folder, theirs, tokenizer


def their_tokens(published, prompt, **settings):
    _, theirs, tokenizer = published
    return theirs.generate(torch.tensor([prompt]), tokenizer=tokenizer, **settings)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("decoding", ["greedy", "beam", "speculative"])
def test_each_row_ends_where_it_does_in_transformers(published, decoding, device):
    folder, _, tokenizer = published
    prompts = [*PROMPTS, *map(tokenizer.encode, ("ab", "a", "dc", "cdcdcd", "ddc"))]
    expected = [their_tokens(published, prompt, num_beams=4 if decoding == "beam" else 1) for prompt in prompts]
    model = plugformer.load(folder, f"decoding={decoding}").to(device)
    assert [result.tokens for result in model.generate(prompts)] == expected
    assert len(set(map(len, expected))) > 2
    assert {len(result.tokens) for result in model.generate(prompts, stop_strings=[])} == {24}


@pytest.mark.parametrize("decoding", ["sample", "speculative"])
def test_a_sample_is_cut_after_its_first_stop_string(published, decoding):
    model, streamed = plugformer.load(published[0], f"decoding={decoding}", "decoding.temperature=2"), []
    whole = [model.tokenizer.text(r.tokens) for r in model.generate(PROMPTS, stop_strings=[], seed=0)]
    results = model.generate(PROMPTS, stop_strings="da", seed=0, on_tokens=streamed.append)
    assert [model.tokenizer.text(r.tokens) for r in results] == ["".join(text.partition("da")[:2]) for text in whole]
    assert len(streamed) == max(len(result.tokens) for result in results) < 24


def test_generate_and_chat_stop_also_after_saving_and_exporting(published, cli):
    folder, _, tokenizer = published
    plugformer.save(plugformer.load(folder), "saved")
    cli("export", "pretrained=saved", "out=exported")
    assert transformers.GenerationConfig.from_pretrained("exported").stop_strings == ["ab", "dca", "cb", "dda", "ddb"]
    text = tokenizer.decode(their_tokens(published, tokenizer.encode("Hi")))
    assert len(text) < 24
    assert cli("generate", "pretrained=exported", "--prompt", "Hi").out == f"Hi{text}\n"
    typed = cli("generate", "pretrained=saved", f"stop_strings=['User:\n',{text[0]}]", "--json", "--prompt", "Hi")
    assert json.loads(typed.out)["text"] == text[0]

    conversation = Conversation(plugformer.load("saved"))
    for turn in ("Hi", "More"):
        reply = conversation.reply(turn)
        assert reply.tokens == their_tokens(published, conversation.tokenizer.chat(conversation.messages[:-1]))
        assert len(reply.tokens) < 24


@pytest.mark.parametrize("with_prompt", [True, False])
def test_a_string_may_begin_in_the_prompt_if_asked(with_prompt):
    model = small()
    (whole,) = model.generate([[7]], 1)
    finder = StopStrings([f"7 {whole.tokens[0]}"], Ids(size=50), with_prompt)
    assert len(model.generate([[7]], 2, stop_strings=finder)[0].tokens) == (1 if with_prompt else 2)


def test_what_cannot_stop_at_text_is_refused(published):
    class Heedless(plugformer.Decoding):
        def decode(self, session):
            return [plugformer.Generation(published[2].encode("abc"), 0.0)]

    model = plugformer.load(published[0])
    with pytest.raises(plugformer.ConfigError, match=r"Heedless went on .* session\.finishes"):
        model.generate([[5]], decoding=Heedless())
    with pytest.raises(plugformer.ConfigError, match="none of them empty"):
        model.generate([[5]], decoding=component("decoding", "beam"), stop_strings=["a", ""])
    with pytest.raises(plugformer.ConfigError, match=r"needs a tokenizer.* stop_strings=\[\]"):
        small("stop_strings=[a]").generate([[5]])
