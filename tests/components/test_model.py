import copy
import pickle

import pytest
import torch

import plugformer
from support import SMALL, assert_close, small, tokens

X = tokens(1, 4)


@pytest.mark.parametrize(
    ("overrides", "call", "message"),
    [
        (["dim=30"], None, r"dim=30 is not divisible by heads=4\. Use a divisor such as heads=3"),
        (["attention=gqa", "attention.kv_heads=3"], None, r"kv_heads=3 does not divide heads=4\. Set .* 1, 2, 4"),
        (["dim=28"], None, r"rotary width of 7, which must be even.*Set positional.width=6"),
        (["positional.width=3"], None, r"positional.width=3 .* must be even.*Set positional.width=2"),
        (["positional.bse=5"], None, r"positional.bse=5: .* Did you mean 'base'"),
        (["positional=learned"], lambda m: m(tokens(1, 65)), r"65 tokens .* max_length=64.* max_length=65"),
        (["positional=learned"], lambda m: m(X, positions=X + 60), r"max_length=64"),
        (["positional=learned"], lambda m: m.generate([[1] * 60], 10), r"max_new_tokens=10 .* max_new_tokens=5"),
        ([], lambda m: m(X * 0 + 50), r"token id 50 is out of range for vocab_size=50\. Use ids from 0 to 49"),
        ([], lambda m: m(X * 0 - 1), r"token id -1 is out of range"),
        ([], lambda m: m.generate([[1], []], 3), r"Prompt 1 is empty.* start_token=null.* set start_token"),
        ([], lambda m: m([[1, 2]]), r"must be a tensor, not a list"),
        ([], lambda m: m.generate([[1]], 3.0), r"max_new_tokens=3.0 must be an integer"),
        ([], lambda m: m.generate([[1]], 3, processors=["min_length"]), r"must be a list made with"),
        ([], lambda m: m(X[0]), r"\[batch, length\]"),
        ([], lambda m: m(X, mask=torch.tensor([[0, 0, 0, -1e9]])), r"additive mask"),
        ([], lambda m: m(X, global_mask=X > 9), r"global_mask would do nothing"),
        ([], lambda m: m(X, source=X), r"no encoder"),
        (["architecture=encoder_decoder"], lambda m: m(X), r"needs source"),
    ],
)
def test_mistakes_name_the_key_the_value_and_the_fix(overrides, call, message):
    with pytest.raises(plugformer.PlugformerError, match=message):
        (call or id)(plugformer.build(*SMALL, *overrides))


@pytest.mark.parametrize("backend", ["reference", "flash", "sparse"])
def test_a_pattern_that_answers_in_numbers_is_refused(registry, backend):
    class Numbers(plugformer.Pattern):
        def allows(self, query, key):
            return 1 - key % 2

    plugformer.register("pattern", "numbers", Numbers)
    with pytest.raises(plugformer.PluginError, match=r"Numbers\.allows must return a tensor of booleans"):
        small("pattern=numbers", f"backend={backend}")(tokens(1, 300))


def test_a_model_that_was_changed_by_hand_is_not_saved_as_another(tmp_path):
    model = small("activation=gelu")
    model.decoder.layers[0].feedforward.activation = torch.nn.ReLU()
    with pytest.raises(plugformer.CheckpointError, match=r"layers\.0\.feedforward\.activation was changed"):
        plugformer.save(model, tmp_path)
    assert not any(tmp_path.iterdir())


def test_padding_and_packing_do_not_use_up_learned_positions():
    model, x = small("positional=learned"), tokens(1, 100)
    assert_close(model(x, torch.arange(100) >= 36).logits[:, 36:], model(x[:, 36:]).logits)
    assert_close(model(x, documents=torch.arange(100) // 50).logits[:, 50:], model(x[:, 50:]).logits)


def test_a_document_id_that_comes_back_is_a_new_document():
    model, x = small(), tokens(1, 9)
    assert_close(model(x, documents=torch.arange(9) // 3 % 2).logits[:, 6:], model(x[:, 6:]).logits)


def test_a_padded_token_takes_no_part_whatever_its_document_id():
    model, x, real = small(), tokens(1, 6), torch.arange(6) != 2
    out = model(x, real, documents=torch.tensor([1, 1, -1, 1, 1, 1]))
    assert_close(out.logits[:, real], model(x[:, real]).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_tied_to_its_own_weights(duplicate):
    model = small("model=t5")
    expected, twin = model(X, source=X).logits, duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(twin(X, source=X).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("attention", ["gqa", "mla", "lstm"])
def test_autocast_trains_and_decodes(attention, dtype, device):
    biased = [] if attention == "lstm" else ["positional=t5"]
    model, x = plugformer.build(*SMALL, f"attention={attention}", *biased).to(device), tokens(2, 20).to(device)
    expected = model(x).logits
    with torch.autocast(device.type, dtype):
        logits, cache = model(x).logits, model.new_cache(2, 20)
        chunks = [model(chunk, cache=cache).logits for chunk in x.split([18, 1, 1], 1)]
    logits.float().square().mean().backward()
    assert logits.dtype == cache.dtype == dtype
    assert_close(logits.float(), expected, 3e-2)
    assert_close(torch.cat(chunks, 1).float(), expected, 3e-2)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
