"""Token files with an index or a header. Each is written here as its own program lays it out."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import tarfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F

import plugformer
from support.runs import job, trained

pytestmark = pytest.mark.usefixtures("workplace")
LENGTHS = [31, 9, 17, 40, 5, 23, 12, 28, 7, 14]
IDS = np.random.default_rng(0).integers(1, 120, sum(LENGTHS))
DOCUMENTS = np.split(IDS, np.cumsum(LENGTHS)[:-1])
TOKENS = ("data=tokens", "vocab_size=120", "data.validation=0.3")
CODES = {
    "uint8": 1,
    "int8": 2,
    "int16": 3,
    "int32": 4,
    "int64": 5,
    "float64": 6,
    "uint16": 8,
    "uint32": 9,
    "uint64": 10,
}


def longs(values):
    return np.array(values, "<i8").tobytes()


def megatron(prefix="web", documents=DOCUMENTS, dtype="uint16", form="mmap", sentences=1, bounds=None, mode=None):
    sequences = [part for document in documents for part in np.array_split(document, sentences)]
    bounds = range(0, len(sequences) + 1, sentences) if bounds is None else bounds
    lengths, width, count = [len(part) for part in sequences], np.dtype(dtype).itemsize, len(sequences)
    offsets = np.cumsum([0, *lengths])
    counted, listed = (b"", b"") if "fairseq" in form else (longs([len(bounds)]), longs(bounds))
    if "mmap" in form:
        index = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, CODES[dtype], count) + counted
        index += np.array(lengths, "<i4").tobytes() + longs(offsets[:-1] * width) + listed
    else:
        index = b"TNTIDX\0\0" + longs([1, CODES[dtype], width, count, count]) + counted
        index += longs(range(count + 1)) + longs(offsets) + longs(lengths) + listed
    Path(prefix).parent.mkdir(exist_ok=True)
    Path(f"{prefix}.idx").write_bytes(index + (b"" if mode is None else bytes([mode] * count)))
    np.concatenate(documents).astype(dtype).tofile(f"{prefix}.bin")


def datatrove(dtype="uint16", metadata=True, loss=1):
    Path("d").mkdir()
    IDS.astype(dtype).tofile("d/0.ds")
    Path("d/0.ds.index").write_bytes(longs(np.cumsum(LENGTHS)))
    Path("d/0.ds.loss").write_bytes(bytes([1] * (len(IDS) - 1) + [loss]))
    if metadata:
        Path("d/0.ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{len(IDS)}\n186 T")


def after_megatron_ran():
    """Two shards, beside the sample orders that old and new versions cache."""
    megatron("d/a", DOCUMENTS[:4])
    megatron("d/b", DOCUMENTS[4:], "int32")
    np.save("d/a_train_indexmap_9ns_8sl_1234s_shuffle_idx.npy", np.arange(9))
    Path("d/a/cache").mkdir(parents=True)
    np.save("d/a/cache/0f-GPTDataset-train-document_index.npy", np.arange(9))
    Path("d/a/cache/0f-GPTDataset-train-description.txt").write_text("{}")


def splits(path, **options):
    return plugformer.component("data", "tokens", path=path, **{"validation": 0.3} | options).tokens()


def documents_of(ids):
    return [ids[start:stop].tolist() for start, stop in pairwise([*ids.document_starts, len(ids)])]


@pytest.mark.parametrize(
    ("save", "path"),
    [
        *((megatron, path) for path in ("web", "web.bin", "web.idx", "web*", "*.idx")),
        *((lambda dtype=dtype: megatron(dtype=dtype), "web") for dtype in CODES if dtype != "float64"),
        (lambda: megatron("web.v1.2"), "web.v1.2"),
        (lambda: megatron(sentences=3), "web"),
        (lambda: megatron(documents=[IDS[:0], *DOCUMENTS[:5], IDS[:0], *DOCUMENTS[5:], IDS[:0]]), "web"),
        (lambda: megatron(bounds=[0]), "web"),
        (lambda: megatron(mode=0), "web"),
        (lambda: megatron(form="legacy", dtype="int32", sentences=2), "web"),
        (lambda: megatron(form="fairseq mmap"), "web"),
        (lambda: (megatron(), Path("web/cache").mkdir(parents=True)), "web"),
        *((after_megatron_ran, path) for path in ("d", "d/*")),
        *((datatrove, path) for path in ("d", "d/*", "d/0.ds", "d/0.ds.index")),
        (lambda: datatrove("uint32"), "d"),
        (lambda: datatrove("uint32", metadata=False), "d"),
    ],
)
def test_the_type_the_documents_and_the_split_come_from_the_index(save, path):
    save()
    expected = [document.tolist() for document in DOCUMENTS]
    assert [documents_of(ids) for ids in splits(path)] == [expected[:7], expected[7:]]


@pytest.mark.parametrize("path", ["d", "d/a", "d/*"])
def test_what_megatron_caches_later_is_no_change_to_the_data(path):
    megatron("d/a", DOCUMENTS[:4])
    megatron("d/b", DOCUMENTS[4:], "int32")
    before = plugformer.component("data", "tokens", path=path).fingerprint()
    after_megatron_ran()
    assert plugformer.component("data", "tokens", path=path).fingerprint() == before


def test_a_prefix_with_half_of_its_pair_says_so():
    megatron()
    Path("web.idx").unlink()
    with pytest.raises(plugformer.InputError, match=r"there is only web\.bin"):
        splits("web")


def test_a_folder_of_text_is_not_taken_for_the_prefix_beside_it():
    megatron()
    Path("web").mkdir()
    Path("text.txt").rename("web/a.txt")
    assert job("data=text", "data.path=web").task.corpus.lossless


def test_each_document_is_masked_and_scored_as_if_alone():
    megatron(sentences=2, dtype="int32")
    run = trained(*TOKENS, "data.path=web", "train.length=30")
    rows = [torch.tensor(document) for document in DOCUMENTS[7:]]
    total = sum(F.cross_entropy(run.model(row[None, :-1]).logits[0], row[1:], reduction="sum") for row in rows)
    assert run.metrics["val_loss"] == pytest.approx(total.item() / (sum(LENGTHS[7:]) - 3))
    assert plugformer.evaluate(f"pretrained={run.folder}")["val_loss"] == pytest.approx(run.metrics["val_loss"])
    megatron("other", DOCUMENTS[7:])
    for path in ("other", "other.idx"):
        scores = plugformer.evaluate(f"pretrained={run.folder}", f"data.path={path}", "data.validation=1")
        assert scores["val_loss"] == pytest.approx(run.metrics["val_loss"])

    batch = job(*TOKENS, "data.path=web", f"train.length={sum(LENGTHS[:7]) - 1}").task.batch(0, 0, 1)
    assert batch["documents"][0].tolist() == np.repeat(range(1, 8), LENGTHS[:7])[:-1].tolist()
    assert ((batch["targets"][0] < 0).nonzero()[:, 0] + 1).tolist() == np.cumsum(LENGTHS[:6]).tolist()


def test_a_boundary_overrides_the_index_and_one_document_is_split_by_tokens():
    megatron(documents=[IDS])
    assert [len(ids) for ids in splits("web")] == [130, 56]
    batch = job(*TOKENS, "data.path=web", f"data.boundary={IDS[20]}", "train.length=129").task.batch(0, 0, 1)
    assert batch["documents"][0].tolist() == np.cumsum(IDS[:129] == IDS[20]).tolist()


def test_copies_of_held_out_documents_are_left_out_and_the_others_keep_their_bounds():
    long = np.random.default_rng(1).integers(1, 120, 90)
    megatron("a", [DOCUMENTS[7], *DOCUMENTS[:3], long, *DOCUMENTS[3:7], long])
    megatron("b", [long, *DOCUMENTS[7:]])
    stream = job(*TOKENS[:2], "data.path=a", "data.validation_path=b").task.corpus.training
    assert documents_of(stream.ids) == [document.tolist() for document in DOCUMENTS[:7]]


@pytest.mark.parametrize("path", ["web", "web.bin", "web.idx", "web*"])
def test_the_index_and_the_ids_both_count_in_the_datas_identity(path):
    found = []
    for documents in (DOCUMENTS, DOCUMENTS, np.split(IDS, 2), [document + 1 for document in DOCUMENTS]):
        megatron(documents=documents)
        found.append(plugformer.component("data", "tokens", path=path).fingerprint())
    assert found[0] == found[1] and len(set(found)) == 3


def test_losses_over_other_documents_are_not_compared():
    identities = set()
    for parts in (2, 3):
        megatron(documents=np.split(IDS, parts))
        keys = "data.path=web", "data.validation_path=web", "allow_overlap=true"
        identities.add(job(*TOKENS[:2], *keys).task.metric_identity("val_loss"))
    assert len(identities) == 2


def edited(name, edit, save=megatron):
    return lambda: (save(), Path(name).write_bytes(edit(Path(name).read_bytes())))


def packed(ids, code=8, dtype="u2"):
    return b"LITPKDS" + struct.pack("<QBQ", 1, code, len(ids)) + ids.astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("save", "path", "message"),
    [
        (edited("web.bin", lambda old: old[:-2]), "web", "370 bytes, and web.idx promises 186 ids of uint16"),
        (edited("web.bin", lambda old: old * 2), "web", "promises"),
        *((edited("web.idx", lambda old, n=n: old[:n]), "web", "is damaged") for n in (20, 146, -8)),
        (edited("web.idx", lambda old: old[:9] + b"\2" + old[10:]), "web", "version 2"),
        (edited("web.idx", lambda old: old[:18] + longs([2**62]) + old[26:]), "web", "damaged: it has"),
        (edited("web.idx", lambda old: old[:82] + longs([4]) + old[90:]), "web", "end to end"),
        (edited("web.idx", lambda old: b""), "web.bin", "no index of Megatron's"),
        *((lambda b=b: megatron(bounds=b), "web", "do not cover") for b in ([0, 9], [1, 10], [0, 7, 3, 10], [0, 11])),
        (lambda: megatron(dtype="float64"), "web", "type code 6"),
        (lambda: megatron(mode=1), "web", "images or sound"),
        (lambda: megatron(form="fairseq legacy"), "web", "add 1 to every id"),
        (lambda: (megatron("d/a"), Path("d/a.bin").rename("d/a-00000-of-00001.bin")), "d", "a.bin, which is missing"),
        (lambda: (after_megatron_ran(), Path("d/b.idx").unlink()), "d", "b.bin has none"),
        (lambda: (megatron(), Path("web.idx").rename("a.bin")), "a.bin", "It is an index"),
        (lambda: datatrove(loss=0), "d", "out of the loss"),
        (edited("d/0.ds", lambda old: old[:372], lambda: datatrove("uint32")), "d", "ids of uint32"),
        (lambda: Path("a.bin").write_bytes(packed(IDS)[:-2]), "a.bin", "header promises"),
        (lambda: Path("a.bin").write_bytes(packed(IDS)[:16]), "a.bin", "type code|header promises"),
    ],
)
def test_an_index_or_a_header_that_cannot_be_followed_is_refused(save, path, message):
    save()
    with pytest.raises(plugformer.InputError, match=message):
        splits(path)


def test_a_dtype_must_agree_with_the_index():
    megatron(dtype="int32")
    assert len(splits("web", dtype="int32")[1]) == sum(LENGTHS[7:])
    with pytest.raises(plugformer.InputError, match=r"web\.idx says it holds int32"):
        splits("web.bin", dtype="uint16", as_is=True)


@pytest.mark.parametrize(("code", "dtype"), [(8, "u2"), (4, "i4")])
def test_packed_files_lose_their_header_and_their_padding(code, dtype):
    Path("d").mkdir()
    for number, chunk in enumerate(np.split(np.append(IDS, [0] * (360 - len(IDS))), 3)):
        Path(f"d/c4_{number}.bin").write_bytes(packed(chunk, code, dtype))
    assert splits("d", validation=1)[1][:].tolist() == [*IDS, 0]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.bin"))


RAW = IDS.astype("u2").tobytes()
FOREIGN = [
    ("gzip", lambda: gzip.compress(RAW)),
    ("bzip2", lambda: bz2.compress(RAW)),
    ("xz", lambda: lzma.compress(RAW)),
    ("zstd", lambda: pyarrow.compress(RAW, "zstd", asbytes=True)),
    ("LZ4", lambda: pyarrow.compress(RAW, "lz4", asbytes=True)),
    ("tar", lambda: written(tar)),
    ("zip", lambda: written(lambda file: np.savez(file, IDS))),
    ("torch.save", lambda: written(lambda file: torch.save(torch.tensor(IDS), file))),
    ("torch.save", lambda: written(lambda file: torch.save(IDS, file, _use_new_zipfile_serialization=False))),
    *(
        ("pickle", lambda thing=thing, protocol=protocol: pickle.dumps(thing, protocol))
        for thing in (IDS, IDS.tolist(), [IDS.tolist()], {"ids": IDS})
        for protocol in (2, 3, 4, 5)
    ),
    ("safetensors", lambda: safetensors.numpy.save({"ids": IDS})),
    ("Parquet", lambda: written(lambda file: pyarrow.parquet.write_table(pyarrow.table({"ids": IDS}), file))),
    ("Arrow", lambda: pyarrow.table({"ids": IDS}).schema.serialize().to_pybytes()),
    ("HDF5", lambda: b"\x89HDF\r\n\x1a\n" + RAW),
    ("llm.c's weights", lambda: struct.pack("<2i1016x", 20240326, 3) + RAW),
    ("litdata", lambda: struct.pack("<4I", 2, 16, 116, 16 + len(RAW)) + RAW),
    ("LFS", lambda: b"version https://git-lfs.github.com/spec/v1\nsize 12\n"),
]


def test_the_header_of_another_format_is_refused_whatever_the_options():
    for name, content in FOREIGN:
        Path("a.bin").write_bytes(content())
        with pytest.raises(plugformer.InputError, match=f"not a file of tokens.*{name}"):
            splits("a.bin", dtype="uint8", as_is=True)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int64"])
def test_ids_that_only_start_like_a_header_are_read(dtype):
    for start in ([0x0280, 0x63], [0x0480, 0x95, 0, 0], [9, 0x227B], [9, 0, 0x227B], [2, 16, 116], [0, 0, 0]):
        np.append(start, IDS).astype(dtype).tofile("a.bin")
        assert splits("a.bin", dtype=dtype, as_is=True, validation=1)[1][:].tolist() == [*start, *IDS]
