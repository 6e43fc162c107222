"""Files of token ids."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import plugformer
from support.runs import job, trained

pytestmark = pytest.mark.usefixtures("workplace")
IDS = np.random.default_rng(0).integers(1, 300, 1000)
TOKENS = ("data=tokens", "vocab_size=300")


def llmc(path, ids, magic=20240520, dtype="u2"):
    header = np.zeros(256, "i4")
    header[:3] = magic, 1, len(ids)
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(header.tobytes() + ids.astype(dtype).tobytes())


def in_shards():
    llmc("a/0.bin", IDS[:333])
    llmc("a/1.bin", IDS[:0])
    np.save("a/2.npy", IDS[333:340])
    IDS[340:].astype("u2").tofile("a/3.bin")
    Path("a/meta.pkl").write_text("x")


FORMS = {
    "data.path=a.bin": lambda: llmc("a.bin", IDS),
    "data.path=b.bin": lambda: llmc("b.bin", IDS, 20240801, "u4"),
    "data.path=a.npy": lambda: np.save("a.npy", IDS.reshape(10, 100).astype(">i4")),
    "data.path=raw.npy": lambda: IDS.astype("u2").tofile("raw.npy"),
    "data.path=c.bin data.dtype=uint32": lambda: IDS.astype("u4").tofile("c.bin"),
    "data.path=a": in_shards,
    "data.path=a/*.[bn]*": in_shards,
    "data.path=d": lambda: (llmc("d/web_train_01.bin", IDS[:900]), llmc("d/web_val_00.bin", IDS[900:])),
    "data.path=e/t.bin data.validation_path=e/v.bin": lambda: (llmc("e/t.bin", IDS[:900]), llmc("e/v.bin", IDS[900:])),
}


@pytest.mark.parametrize("keys", FORMS)
def test_each_form_gives_the_ids(keys):
    FORMS[keys]()
    quoted = [f"data.path='{key[10:]}'" if "*" in key else key for key in keys.split()]
    task = job(*TOKENS, *quoted, "train.length=899").task
    assert torch.cat([task.batch(0, 0, 1)["inputs"][0], task.batch(0, 0, 1)["targets"][0, -1:]]).tolist() == [
        *IDS[:900]
    ]
    assert next(task.validation(1))["targets"][0].tolist() == [*IDS[901:]]


def test_the_loss_is_that_of_the_ids_and_the_model_can_be_used(cli):
    IDS.astype("u2").tofile("train.bin")
    run = trained(*TOKENS, "data.path=train.bin", "train.length=100")
    held_out = torch.tensor(IDS[900:])
    expected = F.cross_entropy(run.model(held_out[None, :-1]).logits[0], held_out[1:]).item()
    assert run.metrics == pytest.approx({"val_loss": expected, "perplexity": np.exp(expected)})
    assert plugformer.evaluate(f"pretrained={run.folder}")["val_loss"] == pytest.approx(expected)
    (continued,) = run.model.generate([[5, 7]], 3)
    printed = cli("generate", f"pretrained={run.folder}", "max_new_tokens=3", "--prompt", "5 7").out
    assert printed.split()[-3:] == list(map(str, continued.tokens))
    run.model.tokenizer = None
    plugformer.save(run.model, "bare")
    IDS[900:].astype("u2").tofile("val.bin")
    assert plugformer.evaluate("pretrained=bare", input="val.bin")["val_loss"] == pytest.approx(expected)
    assert trained(*TOKENS, "data.path=train.bin", "task=mlm").status == "completed"


def test_a_boundary_makes_documents_that_are_scored_alone():
    documents = [[0, *part] for part in np.split(IDS[:60], [7, 20, 31, 45])]
    np.save("a.npy", np.concatenate([*documents, [0]]))
    np.save("train.npy", IDS[60:])
    run = trained(*TOKENS, "data.path=train.npy", "data.validation_path=a.npy", "data.boundary=0", "train.length=30")
    rows = [torch.tensor([*document, 0]) for document in documents]
    total = sum(F.cross_entropy(run.model(row[None, :-1]).logits[0], row[1:], reduction="sum") for row in rows)
    assert run.metrics["val_loss"] == pytest.approx(total.item() / 65)
    Path("other").mkdir()
    np.save("other/b.npy", np.load("a.npy"))
    further = trained(f"pretrained={run.folder}", "data.path=other", "train.steps=0")
    assert further.result["run"]["data"]["boundary"] == 0
    assert plugformer.evaluate(f"pretrained={run.folder}", input="other")["val_loss"] == pytest.approx(
        total.item() / 65
    )


def test_a_tokenizer_that_learns_nothing_may_name_them():
    np.frombuffer(Path("text.txt").read_bytes(), "u1").astype("u2").tofile("a.bin")
    ours, text = trained("data=tokens", "data.path=a.bin", "tokenizer=byte"), trained("tokenizer=byte")
    assert ours.metrics["val_loss"] == text.metrics["val_loss"]


@pytest.mark.parametrize(
    ("save", "keys", "message"),
    [
        (lambda f: llmc(f, IDS), [], "Add vocab_size=N"),
        (lambda f: llmc(f, IDS), ["tokenizer=bpe"], "tokenised already"),
        (lambda f: llmc(f, IDS), ["vocab_size=299"], "holds the id 299"),
        (lambda f: llmc(f, IDS), [*TOKENS, "data.dtype=uint32"], "says it holds uint16"),
        (lambda f: llmc(f, IDS), [*TOKENS, "data.boundary=0"], "no such token"),
        (lambda f: llmc(f, IDS, dtype="u1"), TOKENS, "header promises"),
        (lambda f: IDS.astype("u4").tofile(f), TOKENS, "wider numbers"),
        (lambda f: IDS.astype("i8").tofile(f), TOKENS, "wider numbers"),
        (lambda f: IDS[:999].astype("u1").tofile(f), TOKENS, "no whole number"),
        (lambda f: np.save(f, -IDS), TOKENS, "holds the id -299"),
        (lambda f: np.save(f, IDS / 2), TOKENS, "whole numbers"),
        (lambda f: np.save(f, np.array([[1], None], object)), TOKENS, "cannot be read as an array"),
        (lambda f: np.save(f, IDS.reshape(10, 100).T), TOKENS, "column by column"),
        (lambda f: Path(f).touch(), TOKENS, "0 validation tokens"),
        (lambda f: llmc(f, IDS), [*TOKENS, "task=classify"], "reads examples"),
    ],
)
def test_mistakes_are_named(save, keys, message):
    save("a.npy")
    with pytest.raises(plugformer.PlugformerError, match=message):
        job("data=tokens", "data.path=a.npy", *keys)
