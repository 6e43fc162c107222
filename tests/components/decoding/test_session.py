"""A session that takes several tokens and steps back, against full passes."""

import random

import pytest
import torch

import plugformer
from support import assert_close, small, tokens

CACHES = {
    "line": (),
    "ring": ("pattern=local", "pattern.window=3"),
    "state": ("attention=lstm",),
    "mixed": ("depth=3", "layers.0.attention=lstm", "layers.1.pattern=longformer", "layers.1.pattern.window=3"),
    "source": ("architecture=encoder_decoder", "pattern=local", "pattern.window=3"),
}


def full_pass(model, given, generated):
    if model.reads_source:
        return model(
            torch.tensor([[0, *generated]], device=model.device), source=torch.tensor([given], device=model.device)
        ).logits[0, -1]
    return model(torch.tensor([given + generated], device=model.device)).logits[0, -1]


@pytest.mark.covering
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("cache", CACHES)
def test_any_sequence_of_calls_equals_full_passes(cache, seed, device):
    model, chance = small(*CACHES[cache]).to(device), random.Random(seed)
    given, generated = [[5, 6, 7, 8], [9]], [[], []]
    with model.open_session(given, 200) as session:
        for step in range(30):
            call, rows = chance.choice(["extend", "extend", "many", "many", "rewind", "rewind", "reorder"]), len(given)
            if call == "reorder":
                parents = chance.choices(range(rows), k=chance.choice([rows, rows, 3]))
                session.reorder(torch.tensor(parents, device=device))
                given, generated = [given[i] for i in parents], [generated[i] for i in parents]
            elif call == "rewind":
                steps = chance.randint(0, min(6, len(generated[0])))
                session.rewind(steps)
                generated = [row[: len(row) - steps] for row in generated]
            else:
                new = tokens(rows, 1 if call == "extend" else chance.randint(1, 6), seed=step).to(device)
                first = session.extend(new[:, 0]) if call == "extend" else session.extend_many(new)[:, 0]
                assert_close(first[0], full_pass(model, given[0], generated[0] + new[0, :1].tolist()), 1e-4)
                generated = [row + more for row, more in zip(generated, new.tolist(), strict=True)]
            assert (session.inputs, session.generated.tolist()) == (given, generated)
            expected = [full_pass(model, *row) for row in zip(given, generated, strict=True)]
            assert_close(session.logits, torch.stack(expected), 1e-4)


@pytest.mark.parametrize(("cache", "read_again"), [("line", []), ("ring", [2]), ("state", [2])])
def test_stepping_back_reads_no_more_than_it_must(cache, read_again):
    model, lengths = small(*CACHES[cache]), []
    with model.open_session([[5] * 20], 9) as session:
        session.extend_many(tokens(1, 5))
        model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
        session.rewind(3)
    assert lengths == read_again


def test_going_too_far_either_way_is_refused():
    with small().open_session([[5]], 4) as session:
        with pytest.raises(plugformer.InputError, match="n from 1 to 3"):
            session.extend_many(tokens(1, 4))
        with pytest.raises(plugformer.InputError, match="0 tokens have been generated"):
            session.rewind(1)
