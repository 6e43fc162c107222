import pytest
import torch

import plugformer
from support import assert_close, small, tokens

HIDDEN = torch.tensor([[9.0, 1.0, 5.0, 3.0, 9.0], [9.0] * 5])[..., None]
MASK = torch.tensor([[0, 1, 1, 1, 0], [0] * 5]).bool()


@pytest.mark.parametrize(("pooling", "expected"), [("mean", 3), ("first", 1), ("last", 3), ("max", 5)])
def test_pooling_reads_real_tokens_alone(pooling, expected):
    head = plugformer.component("head", "pooled", causal=False, pooling=pooling)
    assert head(HIDDEN, MASK).tolist() == [[expected], [0]]
    assert head(HIDDEN[:1, 1:4], None).tolist() == [[expected]]


@pytest.mark.parametrize(("head", "shape"), [("classifier", (2, 3)), ("tagger", (2, 7, 3))])
def test_labels_are_stored_with_the_model(head, shape, tmp_path):
    model = small("architecture=encoder_only", f"head={head}", "head.labels=[neg,7,'a b']")
    plugformer.save(model, tmp_path)
    loaded = plugformer.load(tmp_path)
    assert loaded.head.labels == ("neg", "7", "a b")
    assert loaded(tokens(2, 7)).logits.shape == shape


@pytest.mark.parametrize(
    ("options", "logits", "expected"),
    [
        ({}, [0.0, 0.0], [0.5, 0.5]),
        ({"scores": "sigmoid"}, [0.0, 99.0], [0.5, 1.0]),
        ({"labels": ["score"]}, [3.0], [3.0]),
    ],
)
def test_scores_follow_the_kind_of_problem(options, logits, expected):
    head = plugformer.component("head", "classifier", dim=4, causal=False, **options)
    assert_close(head.scores(torch.tensor(logits)), expected)


@pytest.mark.parametrize(
    ("override", "message"), [("head.pooling=first", "pooling=last"), ("head.labels=[]", "Name them")]
)
def test_useless_classifiers_are_refused(override, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        small("head=classifier", override)


def test_pooling_in_float16_does_not_overflow():
    hidden = torch.full((2, 1000, 4), 69.4, dtype=torch.float16)
    mask = torch.tensor([[True], [False]]).expand(2, 1000)
    for normalize, expected in ((False, 69.4), (True, 0.5)):
        pooled = plugformer.component("head", "pooled", causal=False, normalize=normalize)(hidden, mask)
        assert pooled.dtype == torch.float16
        assert pooled[:, 0].tolist() == pytest.approx([expected, 0], rel=1e-3)
