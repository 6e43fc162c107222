"""No setting of the run that trained a `pretrained=` model is silently swapped for a default."""

import random
import shutil
from pathlib import Path

import pandas
import pytest

import plugformer
from plugformer.composition.config import configure
from plugformer.registry.contracts.data import Example, ExampleData
from plugformer.tasks.classification import Classification
from plugformer.tasks.language import LanguageModelling
from plugformer.training.eval_job import scoring_job
from plugformer.training.job import Job, forget_inputs
from support.runs import TINY, table, trained, write

pytestmark = pytest.mark.usefixtures("workplace")
CLASSIFY = ("task=classify", "data=csv", "data.path=a.csv", "tokenizer=byte", "data.columns=[clean,label]")
TEXT = ("data=text", "data.path=a.txt", "tokenizer=byte")


def words(seed, count):
    draw = random.Random(seed)
    return ["".join(draw.choices("cdefghijklmnop", k=8)) for _ in range(count)]


def sheet(path, rows=40):
    """`clean` gives the label away, and `text` is the same for both labels."""
    columns = {
        "text": [word for word in words(path, rows // 2) for _ in range(2)],
        "clean": ["ab"[n % 2] * 6 + word[:4] for n, word in enumerate(words(f"{path} clean", rows))],
        "label": [n % 2 for n in range(rows)],
    }
    frame = pandas.DataFrame(columns)
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path),
    }
    writers[Path(path).suffix]()
    return path


def lines(path):
    return write(path, "\n".join(words(path, 80)))


def training(*overrides):
    forget_inputs()
    return Job.prepare(configure(["pretrained=run", *overrides])).run


def scoring(*overrides, file=None):
    forget_inputs()
    return scoring_job(configure(["pretrained=run", *overrides]), file)[0].run


class MyText(LanguageModelling):
    pass


class MyLabels(Classification):
    pass


def test_another_task_gets_the_runs_data_and_the_options_that_it_shares(registry):
    plugformer.register("task", "mine", MyText)
    lines("a.txt")
    first = trained(*TEXT, "data.documents=line", "task.isolate=false", "out=run").result
    second = trained("pretrained=run", "task=mine").result
    assert (second["data_hash"], second["run"]["data"]) == (first["data_hash"], first["run"]["data"])
    assert second["run"]["task"] == first["run"]["task"] | {"name": "mine"}
    scored = plugformer.evaluate("pretrained=run", "task=mine", quiet=True)
    assert scored["val_loss"] == pytest.approx(first["metrics"]["val_loss"])
    sweep = plugformer.ablate("pretrained=run", "task=mine", "train.steps=0", "positional=rope,none", quiet=True)
    assert sweep.runs[0]["val_loss"] == pytest.approx(first["metrics"]["val_loss"])
    assert training("task=copy").data is None


def test_other_files_are_scored_on_the_runs_columns(registry):
    plugformer.register("task", "mine", MyLabels)
    sheet("a.csv")
    plugformer.train(*TINY, *CLASSIFY, "train.steps=40", "train.lr=0.01", "out=run", quiet=True)
    for path in map(sheet, ("other.csv", "other.jsonl", "other.parquet")):
        assert plugformer.evaluate("pretrained=run", f"data.path={path}", quiet=True)["accuracy"] == 1.0
    assert plugformer.evaluate("pretrained=run", "task=mine", input="other.csv", quiet=True)["accuracy"] == 1.0
    assert plugformer.evaluate("pretrained=run", "data.columns=null", input="other.csv", quiet=True)["accuracy"] == 0.5
    assert training("data.path=other.csv").data.options["columns"] == ("clean", "label")

    table("bare.csv", [("text", "label"), ("a", 0), ("b", 1)], ",")
    for command in (plugformer.evaluate, plugformer.train):
        with pytest.raises(plugformer.InputError, match=r"(?s)holds 'clean'.*Taken over from run.*data.columns"):
            command("pretrained=run", "data.path=bare.csv")


def test_a_texts_column_is_not_handed_to_a_classifier():
    trained("data=csv", f"data.path={sheet('a.csv')}", "data.columns=[text]", "tokenizer=byte", "out=run")
    assert training("task=classify", f"data.path={sheet('b.csv')}").data.options["columns"] is None
    assert training("task=mlm", "architecture=encoder_only", "data.path=b.csv").data.options["columns"] == ("text",)


def test_other_files_keep_the_share_but_not_the_validation_files():
    lines("a.txt"), lines("b.txt"), lines("held.txt")
    trained(*TEXT, "data.documents=line", "data.validation=0.3", "out=run")
    options = training("data.path=b.txt").data.options
    assert (options["documents"], options["validation"]) == ("line", 0.3)
    options = scoring(file="b.txt").data.options
    assert (options["documents"], options["validation"]) == ("line", 1.0)
    assert training("data.path=b.txt", "data.validation_path=held.txt").data.options["validation"] is None
    trained(*TEXT, "data.validation_path=held.txt", "data.as_is=true", "out=run", "overwrite=true")
    other, same = (training(f"data.path={path}").data.options for path in ("b.txt", "./a.txt"))
    assert (other["validation_path"], other["as_is"]) == (None, False)
    assert (same["validation_path"], same["as_is"]) == ("held.txt", True)


def test_a_mixtures_sources_hand_on_their_options_and_a_doubt_is_refused():
    sources = [f"data.sources.{name}.path={sheet(f'{name}.jsonl')}" for name in "ab"]
    options = ("data.sources.a.columns=[clean]", "data.sources.b.weight=3")
    trained("data=mixture", *sources, *options, "tokenizer=byte", "out=run")
    sheet("c.jsonl"), sheet("d.jsonl")
    renamed = scoring("data.sources.a.path=c.jsonl", "data.sources.b.path=d.jsonl").data.options["sources"]
    assert (renamed["a"]["columns"], renamed["b"].get("columns"), renamed["b"]["weight"]) == (["clean"], None, 3)
    assert training("data=jsonl", "data.path=a.jsonl").data.options["columns"] == ("clean",)
    with pytest.raises(plugformer.ConfigError, match=r'data.sources.a.columns=\["clean"\].*Set data.columns'):
        scoring(file="c.jsonl")
    assert scoring("data.columns=[text]", file="c.jsonl").data.options["columns"] == ("text",)


class Sheet(ExampleData):
    def __init__(self, *, path: str, column: str = "text", held_out: str | None = None):
        self.frames, self.column = [pandas.read_csv(file) for file in (path, held_out or path)], column

    def examples(self, fields):
        training, held_out = (
            [Example(tuple(row), "") for row in f[[self.column, "label"]].values] for f in self.frames
        )
        return training[10:], held_out[:10]


def test_a_plugins_reader_and_its_options_carry_over_but_for_those_that_name_files(registry):
    plugformer.register("data", "sheet", Sheet)
    keys = ("task=classify", "data=sheet", f"data.path={sheet('a.csv')}", "data.column=clean", "tokenizer=byte")
    trained(*keys, "out=run")
    data = scoring(file=sheet("b.csv")).data
    assert (data.name, data.options["column"]) == ("sheet", "clean")
    trained(*keys, f"data.held_out={sheet('held.csv')}", "out=run", "overwrite=true")
    with pytest.raises(plugformer.ConfigError, match=r"Set data\.held_out; its default is null"):
        scoring(file="b.csv")


def test_the_recipe_is_not_taken_over_and_the_run_says_so(cli):
    trained("optimizer=muon", "train.freeze=[embedding]", "out=run")
    printed = cli("train", "pretrained=run", "train.steps=1", "train.freeze=[head]").err
    assert "Taken over from run: task=lm data=text data.path=text.txt." in printed
    assert "Not taken over: optimizer=muon." in printed


def test_the_run_is_found_under_any_name():
    lines("a.txt")
    trained(*TEXT, "out=best")
    Path("latest").symlink_to("best/checkpoint")
    for source in ("best", "best/checkpoint/", "latest"):
        assert training(f"pretrained={source}").data.options["path"] == "a.txt"


def test_eval_refuses_to_pass_changed_data_off_as_the_runs_own():
    lines("a.txt")
    trained(*TEXT, "out=run")
    shutil.copy(lines("b.txt"), "a.txt")
    with pytest.raises(plugformer.ConfigError, match=r"The data has changed.*add data=text"):
        scoring()
    assert scoring("data=text").data.options["path"] == "a.txt"
