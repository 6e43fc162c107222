import json
import os
import signal
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import plugformer
from plugformer.training.folder.state_files import TENSORS
from plugformer.training.loop import train
from support.runs import TINY, assert_same_weights, job, result, reviews, table, weights, write

RUN = ("task=classify", "data=tsv", "data.path=reviews.tsv", "dropout=0.1", "train.steps=12", "train.batch_size=8")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table("reviews.tsv", reviews())


def run(folder, *overrides, watch=None):
    return train(job(*RUN, *overrides), Path(folder), watch)


def at_step(step, action):
    return lambda done, loss: action() if done == step else None


def crash():
    raise RuntimeError("the power went")


def records(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "seconds"} for line in lines]


def test_a_run_records_what_it_was(cli):
    printed = cli("train", *TINY, *RUN, "seed=3", "eval.every=4", "out=run")
    found = result("run")
    assert "43 training and 5 validation examples" in printed.err
    assert (found["status"], found["seed"], found["device"], found["steps"]) == ("completed", 3, "cpu", 12)
    assert found["model"]["head"]["labels"] == ["neg", "pos"]
    assert found["data_hash"] == job(*RUN).data_hash
    assert found["tokens"] == sum(int(job(*RUN).task.batch(3, step, 8)["mask"].sum()) for step in range(12))
    assert found["tokens_per_second"] == pytest.approx(found["tokens"] / found["seconds"])
    assert found["peak_memory_bytes"] > 16 * found["parameters"]
    assert found["kernels"] and found["versions"]["torch"] == torch.__version__
    assert [record for record in records("run") if "val_loss" in record] == found["validations"]
    assert [record["step"] for record in found["validations"]] == [4, 8, 12]
    assert not Path("run/state").exists()


def test_the_best_checkpoint_has_the_best_headline_metric(cli):
    keys = ("task=lm", "data=text", "data.path=reviews.tsv", "data.as_is=true", "train.length=8", "train.steps=8")
    keys += ("train.lr=0.03",)
    keys += (f"data.validation_path={write('unlike.txt', 'wxyz' * 20)}",)  # training makes this ever less likely
    cli("train", *TINY, *keys, "schedule=constant", "eval.every=1", "out=run")
    found = result("run")
    best = min(found["validations"], key=lambda record: record["val_loss"])
    assert found["best"] == best != found["validations"][-1]
    for folder, record in (("run/best", best), ("run", found["metrics"])):
        scored = json.loads(cli("eval", f"pretrained={folder}", "device=cpu", "--json").out)
        assert scored["val_loss"] == pytest.approx(record["val_loss"], rel=1e-5)


def test_evaluating_and_saving_change_no_weight():
    run("plain")
    run("busy", "eval.every=1", "train.save_every=5")
    assert_same_weights("plain", "busy")


@pytest.mark.parametrize("keys", ["optimizer=adamw", "optimizer=muon train.accumulate=2", "precision=fp16"])
def test_a_crashed_run_resumes_exactly(keys):
    keys = (*keys.split(), "train.save_every=5", "eval.every=3")
    unbroken = run("unbroken", *keys)
    with pytest.raises(RuntimeError, match="power"):
        run("broken", *keys, watch=at_step(8, crash))
    steps = []
    resumed = run("broken", *keys, "resume=true", watch=lambda done, loss: steps.append(done))
    assert steps == list(range(6, 13))
    assert_same_weights("unbroken", "broken")
    assert records("broken") == records("unbroken")
    assert all(resumed[key] == unbroken[key] for key in ("metrics", "curve", "best", "tokens", "kernels"))


@pytest.mark.parametrize(
    ("number", "ending"),
    [
        (signal.SIGINT, KeyboardInterrupt),
        (signal.SIGTERM, SystemExit),
        (signal.SIGUSR2, SystemExit),
        (signal.SIGHUP, SystemExit),
    ],
)
def test_a_signal_saves_before_exit(number, ending):
    run("unbroken")
    handler = signal.getsignal(number)
    with pytest.raises(ending):
        run("run", watch=at_step(7, lambda: os.kill(os.getpid(), number)))
    assert signal.getsignal(number) == handler
    assert (result("run")["status"], result("run")["steps"]) == ("interrupted", 7)
    assert plugformer.load("run").head.labels == ("neg", "pos")
    run("run", "resume=true")
    assert_same_weights("unbroken", "run")


@pytest.mark.parametrize("warning", ["USR2", "USR1"])
def test_under_slurm_sigterm_only_saves_and_submitit_hears_its_warning_after_the_save(warning, monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", warning)
    sent, saved = {3: signal.SIGTERM, 7: getattr(signal, f"SIG{warning}")}, []

    def note_saves(*arguments):
        saved.append([path.name for path in Path("run/state").glob("step-*")])

    def watch(done, loss):
        if done == 7:
            note_saves()
        if done in sent:
            os.kill(os.getpid(), sent[done])

    before = {number: signal.signal(number, note_saves) for number in sent.values()}
    try:
        with pytest.raises(SystemExit):
            run("run", watch=watch)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    assert saved == [["step-3"], ["step-7"]]


def test_a_run_needs_no_sigusr2_as_on_windows(monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR2")
    assert run("run")["status"] == "completed"


def test_an_interrupted_validation_is_made_up(monkeypatch):
    unbroken, prepared = run("unbroken", "eval.every=5"), job(*RUN, "eval.every=5")
    monkeypatch.setattr(prepared.task, "metrics", lambda model, loss: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(prepared, Path("run"))
    assert run("run", "eval.every=5", "resume=true")["validations"] == unbroken["validations"]


def test_a_signal_or_failure_in_the_last_validation_loses_no_step(monkeypatch):
    run("unbroken")
    for folder, action, ending in [
        ("signalled", lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        ("failed", crash, RuntimeError),
    ]:
        prepared = job(*RUN)
        monkeypatch.setattr(prepared.task, "metrics", lambda model, loss, action=action: action())
        with pytest.raises(ending):
            train(prepared, Path(folder))
        run(folder, "resume=true", watch=lambda done, loss: pytest.fail("a step was repeated"))
        assert_same_weights("unbroken", folder)


@pytest.mark.parametrize(
    "writer", ["plugformer.training.folder.state_files.write_tensors", "plugformer.checkpoints.format.write_tensors"]
)
def test_a_failed_write_leaves_the_last_checkpoint_whole(writer, monkeypatch):
    def full_disk(path, *rest):
        path.write_bytes(b"half of a file")
        raise OSError(28, "No space left on device")

    run("unbroken")
    with pytest.raises(RuntimeError):
        run("run", "train.save_every=4", watch=at_step(6, crash))
    kept = weights("run")
    with monkeypatch.context() as patch, pytest.raises(plugformer.CheckpointError, match="No space left"):
        patch.setattr(writer, full_disk)
        run("run", "train.save_every=4", "resume=true")
    assert all(torch.equal(tensor, kept[name]) for name, tensor in weights("run").items())
    run("run", "resume=true")
    assert_same_weights("unbroken", "run")


def test_a_folder_that_holds_a_run_is_not_overwritten_unasked(cli):
    with pytest.raises(RuntimeError):
        run("run", watch=at_step(1, crash))
    assert "overwrite=true" in cli("train", *TINY, *RUN, "out=run", status=2).err
    Path("run/notes.txt").write_text("mine")
    first = run("run", "resume=true", "eval.every=6")
    with pytest.raises(plugformer.ConfigError, match="already holds"):
        run("run")
    assert run("run", "resume=true", watch=lambda done, loss: pytest.fail("it had finished")) == first
    assert "would be lost" in cli("train", *RUN, "pretrained=run", "out=run", "overwrite=true", status=2).err
    assert run("run", "overwrite=true", "seed=1")["seed"] == 1
    assert not Path("run/best").exists()
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.lr=0.1", "train.lr was None and is now 0.1"),
        ("train.steps=20", "train.steps was 12"),
        ("seed=1", "seed was 0"),
        ("norm=layer", "norm was rms and is now layer"),
        ("layers.0.activation=relu", "the model has changed"),
        ("data.validation=0.2", "the data has changed"),
    ],
)
def test_resume_refuses_another_run(change, message):
    run("run")
    with pytest.raises(plugformer.ConfigError, match=message):
        run("run", "resume=true", change)


def test_resume_follows_the_datas_content_and_not_its_name():
    first = run("run")
    assert run("run", "resume=true", f"data.path={table('moved.tsv', reviews())}", "threads=1") == first
    table("reviews.tsv", reviews(49))
    with pytest.raises(plugformer.ConfigError, match="data has changed"):
        run("run", "resume=true")
    assert run("run", "resume=true", "overwrite=true")["data_hash"] != first["data_hash"]


def test_resuming_under_other_versions_warns(monkeypatch):
    with pytest.raises(RuntimeError):
        run("run", "train.save_every=2", watch=at_step(3, crash))
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    with pytest.warns(plugformer.PluginWarning, match="other versions"):
        run("run", "resume=true")


def test_damaged_state_is_named():
    with pytest.raises(RuntimeError):
        run("run", "train.save_every=2", watch=at_step(3, crash))
    Path("run/state/step-2", TENSORS).write_bytes(b"")
    with pytest.raises(plugformer.CheckpointError, match="step-2 is damaged"):
        run("run", "resume=true")


def test_two_processes_cannot_share_a_folder():
    with FileLock("run/.lock"), pytest.raises(plugformer.ConfigError, match="Another process"):
        run("run", "resume=true")


def test_a_loss_that_is_not_finite_ends_the_run(cli):
    cli("train", *TINY, *RUN, "train.lr=1e30", "train.save_every=1", "out=run", status=1)
    found = json.loads(Path("run/result.json").read_text(), parse_constant=pytest.fail)
    assert (found["status"], found["metrics"]) == ("diverged", {"val_loss": None})
    assert found["steps"] < 12
    assert not Path("run/checkpoint").exists() or all(tensor.isfinite().all() for tensor in weights("run").values())


def test_no_steps_evaluates_alone_at_each_length():
    def metrics(folder, *overrides):
        keys = ("data=text", "data.path=reviews.tsv", "data.as_is=true", "train.steps=0")
        return train(job(*keys, *overrides), Path(folder))["metrics"]

    both = metrics("both", "train.length=8", "eval.lengths=[8,32]")
    assert both["val_loss@8"] == both["val_loss"] != both["val_loss@32"]
    assert both["val_loss@32"] == pytest.approx(metrics("long", "train.length=32")["val_loss"], rel=1e-6)


def test_tensorboard_gets_the_same_figures():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    curve = run("run", "train.tensorboard=true")["curve"]
    events = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [[event.step, pytest.approx(event.value)] for event in events] == curve
