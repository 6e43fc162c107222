import pytest

import plugformer
from plugformer.inference import prediction
from plugformer.inference.prediction import Item, Predictor
from support.peers import byte_tokenizer, tiny


def test_batches_are_sorted_by_length_and_results_keep_their_order(tmp_path, device, monkeypatch):
    monkeypatch.setattr(prediction, "SORTED_BATCHES", 2)
    tiny("BertModel", tmp_path, vocab_size=260)
    byte_tokenizer(tmp_path)
    model, widths = plugformer.load(tmp_path, "head=pooled").to(device), []
    items = [Item("abcdefghij"[:length]) for length in (9, 1, 8, 2, 7, 3, 6)]
    alone = [next(Predictor(model)([item])) for item in items]
    model.register_forward_hook(lambda _, __, out: widths.append(out.hidden.shape[1]))
    together = list(Predictor(model, batch_size=2)(items))
    assert [width - widths[0] for width in widths] == [0, 7, 4, 5]
    for result, expected in zip(together, alone, strict=True):
        assert result["input"] == expected["input"]
        assert result["vector"] == pytest.approx(expected["vector"], abs=1e-5)
