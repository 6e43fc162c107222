from types import SimpleNamespace

import torch

from plugformer import component
from support import assert_close, small

INF = torch.inf


def processed(name, prompts, generated, logits, **options):
    session = SimpleNamespace(prompts=torch.tensor(prompts), generated=torch.tensor(generated).long())
    session.eos, session.max_new_tokens = (0,), 3
    return component("processor", name, **options)(torch.tensor(logits), session).tolist()


def test_repetition_penalty_lowers_seen_tokens_of_either_sign():
    logits = processed("repetition_penalty", [[-1, 1]], [[2]], [[4.0, 4.0, -1.0, -1.0]], penalty=2.0)
    assert logits == [[4.0, 2.0, -2.0, -1.0]]


def test_repetition_penalty_ignores_padding_even_when_it_is_eos():
    model, seen = small("eos=0"), []

    def record(logits, session):
        seen.append(logits[-1].clone())
        return logits

    processors = [component("processor", "repetition_penalty", penalty=3.0), record]
    model.generate([[5, 6, 7, 8], [9]], 1, processors=processors)
    model.generate([[9]], 1, processors=processors)
    assert_close(*seen)


def test_ngram_blocking_forbids_only_the_completions():
    logits = processed("no_repeat_ngram", [[1, 2, 3, 1], [-1, -1, 0, 3]], [[2], [2]], [[0.0] * 4] * 2, size=3)
    assert logits == [[0, 0, 0, -INF], [0, 0, 0, 0]]


def test_min_length_counts_real_prompt_tokens_only_when_asked():
    arguments = ("min_length", [[1, 1], [-1, 1]], [[1], [1]], [[0.0, 0.0]] * 2)
    assert processed(*arguments, tokens=1) == [[0, 0], [0, 0]]
    assert processed(*arguments, tokens=3) == [[-INF, 0], [-INF, 0]]
    assert processed(*arguments, tokens=3, with_prompt=True) == [[0, 0], [-INF, 0]]


def test_forced_tokens_open_and_close():
    steps = [processed("forced_tokens", [[1]], [[1] * n], [[5.0, 6.0]], first=[1], last=0)[0] for n in range(3)]
    assert steps == [[-INF, 0], [5, 6], [0, -INF]]
