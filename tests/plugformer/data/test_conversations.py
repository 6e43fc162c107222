"""Every usual form of a conversation, in every file format, is learnt as the same tokens."""

import datetime
import json

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

import plugformer
from support.chats import (
    WITH_THOUGHTS,
    WITH_TOOLS,
    bot,
    call,
    chat_task,
    learnt,
    result,
    shown,
    tokenizer_with,
    user,
)

pytestmark = pytest.mark.usefixtures("workplace")
FORMS = ["jsonl", "parquet", "save_to_disk"]
TOWN = {"town": 'Zürich "Nord"'}
ASKED = "<|turn|>user:Rain?<|end|><|bot|>"
CALLED = '<|call|>sky{"town": "Zürich \\"Nord\\""}<|end|>'
ANSWERED = f"{ASKED}«{CALLED}»<|turn|>tool:dry<|end|><|bot|>«No.<|end|>»"
FLAT = {"name": "sky", "arguments": TOWN}
SKY = {"name": "sky", "description": "Today's weather."}


def sharegpt(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


def with_call(reply, answer=None):
    return {"messages": [user("Rain?"), reply, answer or result("dry"), bot("No.")]}


@pytest.mark.parametrize(
    "row",
    [
        with_call(bot(None, tool_calls=[call("sky", TOWN)])),
        with_call(bot("", tool_calls=[call("sky", json.dumps(TOWN))])),
        with_call(bot("", tool_calls=[call("sky", json.dumps(json.dumps(TOWN)))])),
        with_call(bot("", tool_calls=json.dumps([call("sky", TOWN)]))),
        with_call(bot("", tool_calls=[{"name": "sky", "args": TOWN}])),
        with_call(bot(None, function_call=FLAT), {"role": "function", "name": "sky", "content": "dry"}),
        with_call(bot([{"type": "tool_call", "value": json.dumps(FLAT)}]), result([{"type": "text", "value": "dry"}])),
        with_call(
            bot([{"type": "tool_use", "id": "1", "name": "sky", "input": TOWN}]),
            user([{"type": "tool_result", "tool_use_id": "1", "content": "dry"}]),
        ),
        with_call(
            bot(json.dumps(TOWN), channel="commentary", recipient="functions.sky"),
            {"role": "functions.sky", "content": "dry"},
        ),
        sharegpt(("human", "Rain?"), ("function_call", json.dumps(FLAT)), ("observation", "dry"), ("gpt", "No.")),
        sharegpt(
            ("user", "Rain?"),
            ("Tool-Call", f"<tool_call>{json.dumps(FLAT)}</tool_call>"),
            ("tool_response", "dry"),
            ("assistant", "No."),
        ),
    ],
)
def test_each_form_of_a_call_and_its_result(row):
    assert learnt(WITH_TOOLS, [row]) == [ANSWERED]


def test_calls_in_turns_of_their_own_are_one_reply():
    turns = [("human", "Rain?"), ("gpt", "Wait."), *[("function_call", json.dumps(FLAT))] * 2]
    assert learnt(WITH_TOOLS, [sharegpt(*turns)]) == [f"{ASKED}«Wait.{CALLED.removesuffix('<|end|>')}{CALLED}»"]


@pytest.mark.parametrize(("returned", "text"), [({"wet": False}, '{"wet": false}'), ([1, 2], "[1, 2]"), ("", "")])
def test_a_result_may_be_data_or_empty(returned, text):
    row = with_call(bot("", tool_calls=[FLAT]), result(returned))
    assert learnt(WITH_TOOLS, [row]) == [ANSWERED.replace("dry", text)]


@pytest.mark.parametrize("calls", [[], None, "", "[]"])
def test_no_calls_are_not_an_empty_call(calls):
    marks_calls = WITH_TOOLS.replace("{% for c", "{% if m.tool_calls is defined %}<|calls|>{% endif %}{% for c")
    assert learnt(marks_calls, [{"messages": [user("Rain?"), bot("No.", tool_calls=calls)]}]) == [
        f"{ASKED}«No.<|end|>»"
    ]


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": [user("Rain?"), bot("No.", **{key: "Dry."})]} for key in ("reasoning_content", "reasoning")),
        {"messages": [user("Rain?"), bot("No.", thinking="Dry.", reasoning_content="Dry.")]},
        {"messages": [user("Rain?"), bot("<think>\nDry.\n</think>\n\nNo.")]},
        {
            "messages": [
                user(["Rain?"]),
                bot([{"type": "reasoning", "value": "Dry."}, {"type": "text", "value": "No."}]),
            ]
        },
        {
            "messages": [
                user("Rain?"),
                bot([{"type": "thinking", "thinking": [{"type": "text", "text": "Dry."}]}, "No."]),
            ]
        },
        {"messages": [user("Rain?"), bot("Dry.\n</think>\n\nNo.")]},
        {"messages": [user("Rain?"), bot("Dry.", channel="analysis"), bot("No.", channel="final")]},
        {"messages": [user("Rain?"), {"role": "model", "parts": [{"text": "Dry.", "thought": True}, {"text": "No."}]}]},
        {"messages": [user("Rain?"), bot("No.", reasoning_details=[{"type": "reasoning.text", "text": "Dry."}])]},
        {"prompt": [user("Rain?")], "reasoning_content": "Dry.", "completion": [bot("No.")]},
        {"question": "Rain?", "reasoning": "Dry.", "answer": "No."},
        {"input": [user("Rain?")], "reasoning": "on", "output": "<think>Dry.</think>No."},
    ],
)
def test_each_form_of_reasoning(row):
    assert learnt(WITH_THOUGHTS, [row]) == [f"{ASKED}«<|thought|>Dry.<|say|>No.<|end|>»"]


@pytest.mark.parametrize(
    ("mark", "is_learnt"),
    [
        *(({key: False}, False) for key in ("train", "loss", "loss_mask", "training")),
        ({"loss_weight": 0.0}, False),
        ({"loss_scale": 0}, False),
        ({"weight": "0"}, False),
        ({"masked": True}, False),
        ({"weight": 1, "train": False}, False),
        ({"content": [{"type": "text", "text": "Yes.", "loss_weight": 0}]}, False),
        ({"train": True, "masked": False, "loss_weight": 1.0, "weight": None}, True),
    ],
)
def test_each_mark_that_leaves_a_reply_out(mark, is_learnt):
    first = "«Yes.<|end|>»" if is_learnt else "Yes.<|end|>"
    rows = [{"messages": [user("Rain?"), bot("Yes.") | mark, user("Rain?"), bot("No.")]}]
    assert learnt(WITH_TOOLS, rows) == [f"{ASKED}{first}{ASKED}«No.<|end|>»"]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Rain?", "answer": "No.", "reasoning": "high", "history": "It was wet.", "tools": "an umbrella"},
        {"messages": "", "prompt": "Rain?", "completion": "No."},
        {"conversations": {"from": ["human", "gpt"], "value": ["Rain?", "No."]}},
    ],
)
def test_columns_that_only_look_like_a_part_of_a_conversation_and_turns_in_columns(row):
    assert learnt(WITH_TOOLS, [row]) == [f"{ASKED}«No.<|end|>»"]


def test_alpacas_history_comes_first():
    row = {"instruction": "Rain?", "input": "", "output": "No.", "history": [["Rain?", "Yes."]]}
    assert learnt(WITH_TOOLS, [row]) == [f"{ASKED}«Yes.<|end|>»{ASKED}«No.<|end|>»"]


WRAPPED = [{"type": "function", "function": SKY}]
WITH_SKY = f"<|tools|>{json.dumps(WRAPPED)}<|end|>{ASKED}«No.<|end|>»"


@pytest.mark.parametrize(
    "column", [{"tools": WRAPPED}, {"Tools": json.dumps(WRAPPED)}, {"tools": [json.dumps(SKY)]}, {"functions": [SKY]}]
)
def test_each_form_of_the_tools_column(column):
    assert learnt(WITH_TOOLS, [{"messages": [user("Rain?"), bot("No.")], **column}]) == [WITH_SKY]


def test_tools_that_the_system_text_describes_are_not_written_again():
    row = {"system": [{"type": "text", "text": str(SKY)}], "messages": [user("Rain?"), bot("No.")], "tools": WRAPPED}
    assert learnt(WITH_TOOLS, [row]) == [f"<|turn|>system:{SKY}<|end|>{ASKED}«No.<|end|>»"]


def test_an_answer_that_lists_calls_to_the_rows_tools_is_those_calls():
    rows = [{"query": "Rain?", "answers": json.dumps([FLAT]), "tools": json.dumps([SKY])}]
    assert learnt(WITH_TOOLS, rows) == [WITH_SKY.replace("No.<|end|>", CALLED)]


@pytest.mark.parametrize("reader", ["jsonl", "parquet", "csv"])
def test_tools_are_read_beside_named_columns(reader):
    table = pandas.DataFrame({"asked": ["Rain?"] * 2, "said": ["No."] * 2, "tools": [json.dumps(WRAPPED), None]})
    writers = {"csv": table.to_csv, "parquet": table.to_parquet}
    writers.get(reader, lambda path: table.to_json(path, orient="records", lines=True))(f"a.{reader}")
    paths = {"path": f"a.{reader}", "validation_path": f"a.{reader}"}
    data = plugformer.component("data", reader, columns=["asked", "said"], **paths)
    task = plugformer.component("task", "chat", data=data, tokenizer=tokenizer_with(WITH_TOOLS), length=500)
    assert shown(task) == [WITH_SKY, f"{ASKED}«No.<|end|>»"]


def two_tools():
    calls = [call("sky", {"town": "Ulm", "at": {"day": 2}}), call("pay", {"at": {"hour": 9}, "sums": [2.5]})]
    calls += [call("pay", {"sums": [4]}), call("nap", {})]
    schemas = [
        {"type": "object", "properties": {key: {"type": "string"} for key in its["function"]["arguments"]}}
        for its in calls
    ]
    rows, expected = [], []
    for its, schema in zip(calls, schemas, strict=True):
        tools = [{"type": "function", "function": {"name": its["function"]["name"], "parameters": schema}}]
        rows.append({"messages": [user("Rain?"), bot("", tool_calls=[its])], "tools": tools})
        written = its["function"]["name"] + json.dumps(its["function"]["arguments"])
        expected.append(f"<|tools|>{json.dumps(tools)}<|end|>{ASKED}«<|call|>{written}<|end|>»")
    return rows, expected


@pytest.mark.parametrize("form", FORMS)
def test_a_call_has_none_of_the_keys_of_other_calls(form):
    rows, expected = two_tools()
    assert learnt(WITH_TOOLS, rows, form) == expected


@pytest.mark.parametrize("users_calls", [None, []])
def test_nor_in_json_that_was_exported_from_structs(users_calls):
    rows, expected = two_tools()
    for row in rows:
        row["messages"][0]["tool_calls"] = users_calls
    assert learnt(WITH_TOOLS, pyarrow.Table.from_pylist(rows).to_pylist()) == expected


@pytest.mark.parametrize(("form", "spelt"), [("jsonl", dict), ("save_to_disk", dict), ("parquet", json.dumps)])
def test_a_null_that_the_file_can_tell_from_padding_stays(form, spelt):
    rows = [{"messages": [user("Rain?"), bot("", tool_calls=[call("sky", spelt({"town": None, "mm": 2.0}))])]}]
    assert learnt(WITH_TOOLS, rows, form) == [f'{ASKED}«<|call|>sky{{"town": null, "mm": 2.0}}<|end|>»']


def test_arrows_json_type_is_read_as_its_values_under_any_task():
    rows = [{"prompt": "Rain?", "completion": "Nö.\n"}, {"prompt": "Rain?", "completion": 0}]
    assert learnt(WITH_TOOLS, rows, "save_to_disk") == [f"{ASKED}«Nö.\n<|end|>»", f"{ASKED}«0<|end|>»"]
    datasets.load_from_disk("rows").to_parquet("a.parquet")
    assert pyarrow.parquet.read_schema("a.parquet").field("completion").type == pyarrow.json_()
    data = plugformer.component("data", "parquet", path="a.parquet", validation=1.0)
    assert [row.values for row in data.examples(("text", "label"))[1]] == [("Rain?", "Nö.\n"), ("Rain?", 0)]


def test_arrows_maps_are_objects():
    arguments = pyarrow.map_(pyarrow.string(), pyarrow.string())
    calls = pyarrow.list_(pyarrow.struct({"name": pyarrow.string(), "arguments": arguments}))
    turn = pyarrow.struct({"role": pyarrow.string(), "content": pyarrow.string(), "tool_calls": calls})
    rows = pyarrow.array([[user("Rain?"), bot("", tool_calls=[FLAT])]], pyarrow.list_(turn))
    pyarrow.parquet.write_table(pyarrow.table({"messages": rows}), "a.parquet")
    (row,) = plugformer.component("data", "parquet", path="a.parquet", validation=1.0).examples(("messages",))[1]
    assert row.values[0][1]["tool_calls"] == [call("sky", TOWN)]


def test_a_plugins_source_may_give_any_form():
    class Source(plugformer.ExampleData):
        def examples(self, fields):
            turns = [user("Rain?"), bot("Yes.", train=False), {"role": "judge", "content": "?"}, bot("No.")]
            return [plugformer.Example((turns,), "here")], [plugformer.Example((turns,), "there")]

    task = plugformer.component("task", "chat", data=Source(), tokenizer=tokenizer_with(WITH_TOOLS), length=99)
    assert shown(task) == [f"{ASKED}Yes.<|end|><|turn|>judge:?<|end|><|bot|>«No.<|end|>»"]


@pytest.mark.parametrize(
    ("reply", "columns", "message"),
    [
        (
            bot("", tool_calls=[call("sky", "{'town': 1}")]),
            {},
            "in message 2, the input to sky is text that is not JSON",
        ),
        (bot("", tool_calls=[call("sky", [1])]), {}, "must be an object"),
        (bot("", tool_calls=[{"name": "sky", "params": TOWN}]), {}, "Put its arguments under"),
        (bot("", tool_calls=[{}]), {}, "has no name"),
        (bot("No.", weight=0.5), {}, "its weight is 0.5"),
        (bot([{"text": "N", "train": False}, {"text": "o."}]), {}, "only part of it is marked"),
        (bot([{"type": "image", "url": "a.png"}, "No."]), {}, "the type 'image'"),
        (bot([{"type": "reasoning", "summary": "Dry."}, "No."]), {}, "has summary"),
        (bot("No."), {"tools": ["an umbrella"]}, "a tool is text that is not JSON.* rename it"),
        (bot("No.", chat_template_kwargs="x"), {}, "must be an object"),
        (bot("See <image>."), {"images": ["a.png"]}, "only text can be learnt"),
        (bot("No."), {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable of a template"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(reply, columns, message):
    rows = [{"messages": [user("Snow?"), bot("No.")]}, {"messages": [user("Rain?"), reply], **columns}]
    with pytest.raises(plugformer.InputError, match=f"rows.jsonl, line 2: .*{message}"):
        learnt(WITH_TOOLS, rows)


def test_an_argument_that_arrow_took_for_a_date_is_refused():
    reply = bot("", tool_calls=[call("sky", {"day": datetime.datetime(2020, 1, 2)})])
    with pytest.raises(plugformer.InputError, match=r"row 1: .*Store it as JSON text"):
        chat_task(tokenizer_with(WITH_TOOLS), [{"messages": [user("Rain?"), reply]}], "parquet")
