"""The `fla` scan. Without a GPU, a stand-in follows the library's documented arguments."""

from types import SimpleNamespace

import pytest
import torch

import plugformer
from plugformer.conformance import checks
from plugformer.plugins.fla import scan
from plugformer.training.trainer import Trainer
from support import assert_close, small, tokens
from support.runs import job, reviews, write

WIDE = ("attention.head_dim=32", "depth=1")


def stand_in(q, k, v, g, beta=None, scale=None, initial_state=None, output_final_state=False):
    """Tensors are [batch, tokens, heads, width], and the state [batch, heads, key width, value width]."""
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and q.shape[2] == v.shape[2] and output_final_state
    assert g.isfinite().all() and g.dtype == initial_state.dtype == torch.float32
    state, outputs = initial_state, []
    for t in range(q.shape[1]):
        state, value = state * g[:, t, :, None, None].exp(), v[:, t].float()
        if beta is not None:
            value = beta[:, t, :, None] * (value - torch.einsum("bhk,bhkv->bhv", k[:, t].float(), state))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t].float(), value)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t].float(), state) * (scale or q.shape[3] ** -0.5))
    return torch.stack(outputs, 1).to(v.dtype), state


@pytest.fixture
def pretended(monkeypatch):
    library = SimpleNamespace(chunk_gated_delta_rule=stand_in, chunk_simple_gla=stand_in)
    monkeypatch.setattr(scan, "library", lambda: library)
    monkeypatch.setattr(scan, "suits_device", lambda tensor: True)
    return library


def test_its_arguments_give_the_recurrence(pretended):
    assert [check() for check in checks("scan=fla", dtype=torch.bfloat16)] == [None]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_real_kernels_give_the_recurrence_on_cuda():
    pytest.importorskip("fla.ops")
    assert [check() for check in checks("scan=fla", device="cuda", dtype=torch.bfloat16)] == [None]


@pytest.mark.parametrize("mixer", ["gated_delta", "mamba2"])
def test_it_is_chosen_in_bfloat16_alone(mixer, pretended):
    model, ids, documents = small(f"attention={mixer}", *WIDE), tokens(2, 20), torch.arange(20) // 7
    exact = model(ids, documents=documents)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(ids, documents=documents)
    assert [set(out.kernels.values()) for out in (exact, mixed)] == [{"scan: chunked"}, {"scan: fla"}]
    assert_close(mixed.logits.float(), exact.logits, 0.05)


def test_asking_for_it_where_it_cannot_serve_gives_the_reason(monkeypatch):
    model = small("attention=gated_delta", "attention.kernel=fla", *WIDE).bfloat16()
    with pytest.raises(plugformer.BackendError, match="CUDA"):
        model(tokens(1, 5))
    monkeypatch.setattr(scan, "suits_device", lambda tensor: True)
    monkeypatch.setattr(scan, "library", lambda: None)
    with pytest.raises(plugformer.BackendError, match=r"plugformer\[fla\]"):
        model(tokens(1, 5))


@pytest.mark.parametrize("mixer", ["gated_delta", "mamba2"])
def test_the_first_batchs_check_passes_it_on_packed_documents(mixer, pretended, tmp_path):
    for index, (text, _) in enumerate(reviews()):
        write(tmp_path / f"{index}.txt", text)
    data = ("task=lm", "data=text", f"data.path={tmp_path}", "train.length=40")
    trainer = Trainer(job(f"attention={mixer}", *WIDE, "precision=bfloat16", *data))
    assert "documents" in trainer.job.task.batch(0, 0, 2)
    trainer.preflight()


@pytest.mark.parametrize(
    ("major", "triton", "wrong"),
    [(9, "3.6.0", True), (9, "3.7.1+git", False), (9, "3.3.1", False), (8, "3.6.0", False)],
)
def test_a_triton_that_miscompiles_it_is_known(major, triton, wrong, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(scan, "import_module", lambda name: SimpleNamespace(__version__=triton))
    assert scan.miscompiles(torch.device("cuda")) == wrong


@pytest.mark.parametrize("fault", ["output", "gradient of value"])
def test_a_run_checks_it_on_the_first_batch(fault, pretended):
    def faulty(v, **arguments):
        return stand_in(v=1.2 * v if fault == "output" else v + 0.2 * (v - v.detach()), **arguments)

    trainer = Trainer(job("attention=gated_delta", *WIDE, "precision=bfloat16", "task=copy", "train.length=20"))
    trainer.preflight()
    pretended.chunk_gated_delta_rule = faulty
    with pytest.raises(plugformer.BackendError, match=f"kernel=fla differs .* the {fault} is off"):
        trainer.preflight()
