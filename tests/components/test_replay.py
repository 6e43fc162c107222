"""Generation from a tape, and reordering by ancestry, against the plain ways."""

import random

import pytest
import torch

import plugformer
from plugformer.components.generation import steps
from plugformer.components.kernels import matmul
from plugformer.components.replay.tape import Tape
from support import assert_close, small, tokens
from support.grid import compositions, introductions, pairwise, sampled
from support.sampling import in_sample

PROMPTS = [[5, 6, 7, 8, 9], [8], [3, 4]]


def pytest_generate_tests(metafunc):
    """Without --thorough, each part's first row and a third of the others that test_laws.py takes."""
    if metafunc.function is test_every_pair_of_parts_replays_exactly:
        generating = ("decoder_only", "encoder_decoder")
        if metafunc.config.getoption("--thorough"):
            rows = compositions(pairwise, generating)
        else:
            first = compositions(introductions, generating)
            rows = [row for row in compositions(sampled, generating) if row in first or in_sample(row, 3, "replay")]
        # Experts are never replayed, so their rows would show nothing of the other parts.
        rows = [[text for text in row if "feedforward=moe" not in row or "feedforward" not in text] for row in rows]
        metafunc.parametrize("overrides", rows, ids=" ".join)


@pytest.fixture
def replays(monkeypatch):
    """Counts replayed steps. Tapes are short here, so that they are renewed."""
    made, program = [], Tape.program

    def counted(tape):
        replay = program(tape)
        return replay and (lambda given: made.append(1) or replay(given))

    monkeypatch.setattr(Tape, "program", counted)
    for name, value in {"REPLAY_FROM": 2, "TAPE_STEPS": 5, "STABLE_STEPS": 1}.items():
        monkeypatch.setattr(steps, name, value)
    return made


def assert_as_direct(model, monkeypatch, **options):
    replayed = model.generate(PROMPTS, 11, **options)
    monkeypatch.setattr(steps, "REPLAY_FROM", 100)
    direct = model.generate(PROMPTS, 11, **options)
    assert [result.tokens for result in replayed] == [result.tokens for result in direct]
    assert_close(torch.tensor([result.score for result in replayed]), [result.score for result in direct])


def test_every_pair_of_parts_replays_exactly(overrides, replays, monkeypatch):
    assert_as_direct(small(*overrides), monkeypatch, decoding=plugformer.component("decoding", "beam", beams=2))
    assert len(replays) == 8


def test_a_model_with_experts_is_not_replayed_since_each_token_may_take_others(replays, monkeypatch):
    assert_as_direct(small("feedforward=moe"), monkeypatch)
    assert not replays


@pytest.mark.parametrize("rule", list(dict.fromkeys([matmul.RULE, matmul.RULE and matmul.for_amd])))
@pytest.mark.parametrize("overrides", [(), ("model=t5",), ("model=gpt2",)])
def test_the_fast_kernels_replay_while_a_search_drops_rows(overrides, rule, replays, monkeypatch):
    for module, name, value in ((matmul, "RULE", rule), (matmul, "LARGE_WEIGHT", 1)):
        monkeypatch.setattr(module, name, value)
    search = plugformer.component("decoding", "beam", beams=3, early_stopping=True)
    assert_as_direct(small(*overrides), monkeypatch, decoding=search, eos=list(range(10, 16)))
    assert replays


def test_a_hook_is_called_at_every_step(replays):
    model, calls = small(), []
    model.decoder.layers[1].register_forward_hook(lambda *_: calls.append(1))
    model.generate(PROMPTS, 11)
    assert (len(calls), len(replays)) == (11, 0)


UNREPEATABLE = {
    "item": lambda x: x * x.max().item(),
    "branch": lambda x: x if x.sum() > 0 else -x,
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "where": lambda x: torch.where(x > 0)[0],
    "repeats": lambda x: x.repeat_interleave(x.long()),
    "slice": lambda x: x[: x.long().sum()],
    "arange": lambda x: torch.arange(x.sum()),
    "vmap": torch.vmap(torch.tanh),
    "autocast": torch.autocast("cpu")(lambda x: x[None] @ x[:, None]),
    "TorchScript": torch.jit.CompilationUnit("def f(x):\n    return x.tanh()\n").f,
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_a_tape_that_might_replay_wrongly_gives_no_program(name):
    tape = Tape(UNREPEATABLE[name], torch.ones(3))
    assert tape.program() is None
    assert torch.equal(tape.result, UNREPEATABLE[name](torch.ones(3)))


def test_a_part_that_a_tape_cannot_follow_is_called_at_every_step(registry, replays, monkeypatch):
    class Scripted(torch.nn.Module):
        graph_safe = True

        def forward(self, x):
            return UNREPEATABLE["TorchScript"](x)

    plugformer.register("activation", "scripted", Scripted)
    assert_as_direct(small("activation=scripted"), monkeypatch)
    assert not replays


def test_a_tape_follows_tensors_that_change_between_replays():
    table, index = torch.arange(6.0).view(3, 2), torch.tensor([0])

    def step(x):
        index.add_(1)
        return x + table[index][0] + table.T[0, :2].double().float()

    replay = Tape(step, torch.zeros(2)).program()
    table.mul_(10)
    assert replay(torch.ones(2)).tolist() == [1 + 40 + 0, 1 + 50 + 20]


@torch.no_grad()
@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_reorders_equals_recomputing(seed):
    """Rows grow, shrink and trade places, in full and ring buffers, and `BeamAncestry` misses some reorders."""
    model = small("attention=gqa", "layers.1.pattern=local", "layers.1.pattern.window=3")
    chance, x, cache = random.Random(seed), tokens(3, 2), model.new_cache(3, 40)
    model(x, cache=cache)
    for step in range(25):
        for _ in range(chance.randint(0, 2)):
            parents = chance.choices(range(len(x)), k=chance.choice([len(x), chance.randint(1, 5)]))
            with torch.set_grad_enabled(chance.random() < 0.1):
                cache.reorder(parents)
            x = x[parents]
        x = torch.cat([x, tokens(len(x), 1, seed=step)], 1)
        assert_close(model(x[:, -1:], cache=cache).logits, model(x).logits[:, -1:])
