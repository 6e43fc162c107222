"""A reply is learnt as its template writes it, after the prompt that inference would give, or its row is refused."""

import json
import random
import re

import pytest
import tokenizers
import transformers

import plugformer
from support.chats import (
    ASK,
    CALLS,
    MOVES_THE_SYSTEM_TEXT,
    OPENS_A_THOUGHT,
    WITH_THOUGHTS,
    WITH_TOOLS,
    WITHOUT_TOOLS,
    bot,
    call,
    chat_task,
    labelled_rows,
    learnt,
    restored,
    result,
    shown,
    template,
    tokenizer_with,
    user,
)

pytestmark = pytest.mark.usefixtures("workplace")
ASKED = "<|turn|>user:Rain?<|end|><|bot|>"
SKY = [call("sky", {"town": "Ulm"})]
CALLED = '<|call|>sky{"town": "Ulm"}<|end|>'
SYSTEM = {"role": "system", "content": "Be dry. "}
TOOLS = [{"type": "function", "function": {"name": "sky"}}]
FIRST_CALL_ONLY = WITH_TOOLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
CALL_OR_TEXT = template("{{ m.content if not m.tool_calls }}" + CALLS)
WRITES_THOUGHTS_IF_ASKED = template("{{ m.thinking if enable_thinking }}{{ m.content }}")
THINKS_IF_ASKED = template(
    "<think>{{ m.reasoning_content }}</think>{{ m.content }}" + CALLS,
    ask=ASK.replace("<|bot|>", "<|bot|><think>{{ '' if enable_thinking else '</think>' }}"),
)


def one(chat_template, *messages, **columns):
    return learnt(chat_template, [{"messages": list(messages), **columns}])


@pytest.mark.parametrize(
    "reply",
    [
        bot("<think>\nDry.</think>No."),
        bot("<think>Dry.</think>No."),
        bot("Dry.</think>No."),
        bot("No.", thinking="Dry."),
    ],
)
def test_reasoning_that_a_template_cuts_from_history_is_learnt(reply):
    assert one(OPENS_A_THOUGHT, user("Rain?"), reply, user("Rain?"), reply) == [
        f"{ASKED}<think>\n«Dry.</think>No.<|end|>»",
        f"{ASKED}No.<|end|>{ASKED}<think>\n«Dry.</think>No.<|end|>»",
    ]


def test_a_reply_keeps_its_markup_where_history_is_rewritten():
    thinks = bot("", thinking="Look.", tool_calls=SKY)
    assert one(WITH_THOUGHTS, user("Rain?"), thinks, result("dry"), bot("No.", thinking="Tell.")) == [
        f"{ASKED}«<|thought|>Look.<|say|>{CALLED}»<|turn|>tool:dry<|end|><|bot|>«<|thought|>Tell.<|say|>No.<|end|>»"
    ]
    assert one(MOVES_THE_SYSTEM_TEXT, SYSTEM, user("Rain?"), bot("Wait.", tool_calls=SKY)) == [
        f"<|turn|>Be dry. Rain?<|end|><|bot|>«Wait.{CALLED}»"
    ]


def test_a_row_may_turn_thinking_on():
    talk = user("Rain?"), bot("No.", thinking="Dry.")
    assert one(THINKS_IF_ASKED, *talk, chat_template_kwargs={"enable_thinking": True}) == [
        f"{ASKED}<think>«Dry.</think>No.<|end|>»"
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        "c.function.arguments | tojson",
        "c.function.arguments + ''",
        "c.function.arguments",
        "'{\"' ~ (c.function.arguments | items | first | join('\": \"')) ~ '\"}'",
    ],
    ids=["dumps", "wants text", "prints", "loops"],
)
@pytest.mark.parametrize("spelt", [dict, json.dumps])
def test_arguments_are_given_as_the_template_reads_them(arguments, spelt):
    reply = bot("", tool_calls=[call("sky", spelt({"town": "Ulm"}))])
    assert one(WITH_TOOLS.replace("c.function.arguments | tojson", arguments), user("Rain?"), reply) == [
        f"{ASKED}«{CALLED}»"
    ]


def test_arguments_that_a_caller_gives_as_text_are_not_escaped_again():
    tokenizer = tokenizer_with(WITH_TOOLS.replace("arguments | tojson", "arguments + ''"))
    reply = bot("", tool_calls=[call("sky", '{"town": "Ulm"}')])
    assert tokenizer.decode(tokenizer.transcript([user("Rain?"), reply])) == ASKED + CALLED


def test_roles_are_given_as_the_template_knows_them():
    other = "{% if m.role in ['system', 'user', 'ipython'] %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endif %}"
    talk = SYSTEM | {"role": "developer"}, user("Rain?"), bot("", tool_calls=SKY), result("dry"), bot("No.")
    assert one(template("{{ m.content }}" + CALLS, other=other), *talk) == [
        f"<|turn|>system:Be dry. <|end|>{ASKED}«{CALLED}»<|turn|>ipython:dry<|end|><|bot|>«No.<|end|>»"
    ]


@pytest.mark.parametrize(
    ("writes", "given", "expected"),
    [
        ("{{ m.content | tojson }}", {"mm": 0}, '{"mm": 0}'),
        ("{{ m.content | tojson }}", ["dry"], '["dry"]'),
        ("{{ m.content }}", {"mm": 0}, '{"mm": 0}'),
        ("{{ m.content }}", "<tool_response>dry</tool_response>", "<tool_response>dry</tool_response>"),
        ("<tool_response>{{ m.content }}</tool_response>", "<tool_response>\ndry\n</tool_response>", None),
    ],
)
def test_a_result_is_neither_escaped_nor_tagged_twice(writes, given, expected):
    other = f"<|turn|>{{% if m.role == 'tool' %}}{writes}{{% else %}}user:{{{{ m.content }}}}{{% endif %}}<|end|>"
    talk = user("Rain?"), bot("", tool_calls=SKY), result(given), bot("No.")
    assert one(template("{{ m.content }}" + CALLS, other=other), *talk) == [
        f"{ASKED}«{CALLED}»<|turn|>{expected or '<tool_response>dry</tool_response>'}<|end|><|bot|>«No.<|end|>»"
    ]


@pytest.mark.parametrize("ids", [(None, None), ("call_the_first", "call_the_second"), ("abcdefgh1", "abcdefgh2")])
def test_calls_get_ids_of_nine_characters_where_a_template_insists(ids):
    insists = template(
        "{{ m.content }}{% for c in m.tool_calls or [] %}{{ raise_exception('id') if c.id | length != 9 }}#{{ c.id }}"
        "{% endfor %}" + CALLS,
        other="<|turn|>{{ m.content }}{{ '#' ~ m.tool_call_id if m.role == 'tool' }}<|end|>",
    )
    results = [result("dry", tool_call_id=its) for its in ids]
    (row,) = one(
        insists, user("Rain?"), bot("", tool_calls=[SKY[0] | {"id": its} for its in ids]), *results, bot("No.")
    )
    first, second, *answered = re.findall(r"#(\w{9})\b", row)
    assert answered == [first, second]
    assert first != second
    assert (first == ids[0]) == (ids[0] == "abcdefgh1")


def test_a_template_that_reads_parts_gets_them_also_in_inference():
    in_parts = WITH_TOOLS.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text or p.thinking }}|{% endfor %}")
    tokenizer = tokenizer_with(in_parts)
    assert tokenizer.decode(tokenizer.chat([user("Rain?")])) == ASKED.replace("?", "?|")
    assert one(in_parts, user("Rain?"), bot("No.", thinking="Dry.")) == [
        ASKED.replace("?", "?|") + "«Dry.|No.|<|end|>»"
    ]


def test_a_template_that_dumps_parts_gets_none():
    dumps = template("{{ m.content if m.content is string else m.content | tojson }}")
    task = chat_task(tokenizer_with(dumps), [{"messages": [user("Rain?"), bot("No.", thinking="Dry.")]}])
    assert shown(task) == [f"{ASKED}«<think>Dry.</think>No.<|end|>»"]
    assert any("no field for reasoning" in note for note in task.notes)


def test_tools_are_given_in_the_system_message_to_a_template_that_looks_there():
    looks = template("{{ m.content }}", before="{{ messages[0].tools }}")
    assert one(looks, SYSTEM, user("Rain?"), bot("No."), tools=TOOLS) == [
        f"{json.dumps(TOOLS)}<|turn|>system:Be dry. <|end|>{ASKED}«No.<|end|>»"
    ]


@pytest.mark.parametrize(
    ("end", "calls", "expected"),
    [
        ("<|stop|><|end|>\n", None, "No.<|stop|><|end|>"),
        ("{{ '<|wait|>' if m.tool_calls else '<|end|>\\n' }}", SKY, 'No.<|call|>sky{"town": "Ulm"}<|wait|>'),
        ("{{ '' if m.tool_calls else '<|end|>' }}", SKY, f"No.{CALLED}"),
    ],
    ids=["two tokens", "a token for calls", "none for calls"],
)
def test_a_reply_is_learnt_up_to_the_token_that_stops_the_model(end, calls, expected):
    assert one(template("{{ m.content }}" + CALLS, end=end), user("Rain?"), bot("No.", tool_calls=calls)) == [
        f"{ASKED}«{expected}»"
    ]


def sentencepiece(chat_template):
    pieces = [*"▁\nABNRainorsetu:.?0123456789xc", "▁N"]
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(dict.fromkeys(pieces))}, [("▁", "N")])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<|end|>", "<|bot|>", "<|turn|>"])
    return restored(backend, chat_template, "<|end|>")


@pytest.mark.parametrize(
    "make", [lambda text: tokenizer_with(text, [("Ġ", "N")]), sentencepiece], ids=["bytes", "pieces"]
)
def test_the_prompts_last_token_does_not_merge_with_the_reply(make):
    tokenizer = make(template("{{ m.content }}").replace("<|bot|>", "<|bot|>B: "))
    assert len(tokenizer.encode(": N")) == len(tokenizer.encode(": "))
    ((ids, marks),) = labelled_rows(chat_task(tokenizer, [{"messages": [user("Rain?"), bot("No.")]}]))
    assert ids[: marks.index(True)] == tokenizer.chat([user("Rain?")])
    assert tokenizer.decode(ids).endswith("<|bot|>B: No.<|end|>")


def test_a_vocabulary_of_whole_words_will_do():
    words = {word: n for n, word in enumerate(["<unk>", "user", ":", "Rain", "?", "No", "."])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.add_special_tokens(["<|end|>", "<|bot|>", "<|turn|>"])
    task = chat_task(restored(backend, WITHOUT_TOOLS, "<|end|>"), [{"messages": [user("Rain?"), bot("No.")]}])
    assert shown(task) == ["<|turn|> Rain ? <|end|> <|bot|>«No . <|end|>»"]


def test_the_log_says_what_is_odd():
    row = {"messages": [bot("Hello."), user("Rain?"), bot("No.")], "tools": [*TOOLS, {"type": "code_interpreter"}]}
    task = chat_task(tokenizer_with(OPENS_A_THOUGHT.replace("if tools", "if false")), [row])
    assert shown(task) == [f"<|bot|>Hello.<|end|>{ASKED}<think>\n«No.<|end|>»"]
    assert all(
        any(words in note for note in task.notes)
        for words in ("never close it", "has no prompt", "does not write tools")
    )


@pytest.mark.parametrize(
    ("chat_template", "turns", "columns", "cause"),
    [
        (WITHOUT_TOOLS, [bot("Wait.", tool_calls=SKY), result("dry"), bot("No.")], {}, "2 .* its tool call 1"),
        (WITHOUT_TOOLS, [bot("sky town Ulm", tool_calls=SKY)], {}, "2 .* its tool call 1"),
        (WITHOUT_TOOLS, [bot("", tool_calls=SKY, weight=0), result("Rain"), bot("No.")], {}, "4 .* message 3, of the"),
        (WITHOUT_TOOLS, [bot("No.")], {"system": "Be dry."}, "3 .* message 1, of the role system"),
        (WITH_TOOLS.replace("if tools", "if false"), [bot("", tool_calls=SKY)], {"tools": TOOLS}, "2 .* the tool sky"),
        (FIRST_CALL_ONLY, [bot("", tool_calls=SKY * 2)], {}, "2 .* its tool call 2"),
        (CALL_OR_TEXT, [bot("sky", tool_calls=SKY)], {}, "2 .* its text"),
        (WITH_TOOLS.replace("arguments | tojson", "arguments | list"), [bot("", tool_calls=SKY)], {}, "2 .* call 1"),
        (WRITES_THOUGHTS_IF_ASKED, [bot("No.", thinking="Dry.")], {}, "2 .* its reasoning.*enable_thinking"),
        (template("{{ m.content.split('|')[-1] }}"), [bot("Dry|No.")], {}, "2 .* its text"),
        (
            template(CALLS + "{{ m.content }}"),
            [bot("", thinking="Dry.", tool_calls=SKY)],
            {},
            "2 .* after its tool call",
        ),
        (THINKS_IF_ASKED, [bot("No.", thinking="Dry.")], {}, "2 .*enable_thinking"),
        (template("{{ m.content }}", ask=ASK.replace("bot", "you")), [bot("No.")], {}, "2 .* unclear what the model"),
        (template("{{ m.content }}{{ 1 / 0 if m.tool_calls }}"), [bot("", tool_calls=SKY)], {}, "2 .* refuses"),
        (None, [bot("Wait.", tool_calls=SKY)], {}, "2 .* this model has none"),
    ],
)
def test_a_row_that_would_lose_something_is_refused(chat_template, turns, columns, cause):
    with pytest.raises(plugformer.InputError, match=f"rows.jsonl, line 1: message {cause}"):
        one(chat_template, user("Rain?"), *turns, **columns)


def test_a_template_may_trim_and_a_system_message_may_name_the_tools():
    trims = template("{{ m.content | trim }}", before="")
    assert one(trims, user("Rain?"), bot(" No.\n"), system="Use sky.", tools=TOOLS) == [
        f"<|turn|>system:Use sky.<|end|>{ASKED}«No.<|end|>»"
    ]


def drawn_template(draw):
    """A template, and whether it can write everything."""
    always_or_last = draw.choice(["true", "loop.last"])
    thought = draw.choice(["", "reasoning_content", "thinking"])
    thought = thought and f"{{% if m.{thought} and {always_or_last} %}}<|thought|>{{{{ m.{thought} }}}}{{% endif %}}"
    text = draw.choice(["m.content", "m.content | trim", "m.content.split('</think>')[-1]"])
    calls = draw.choice([CALLS, CALLS.replace(" | tojson", " + ''")])
    other = "<|turn|>{{ m.role }}:{{ m.content }}{{ '!' if loop.last }}<|end|>"
    other = draw.choice([other, other.replace("{{ '!' if loop.last }}", "")])
    flaw = draw.choice(
        [None] * 5 + ["no calls", "one call", "no text with calls", "no results", "no thought with calls"]
    )
    if flaw == "no calls":
        calls = ""
    elif flaw == "one call":
        calls = calls.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
    elif flaw == "no text with calls":
        text = f"({text}) if not m.tool_calls"
    elif flaw == "no results":
        other = f"{{% if m.role != 'tool' %}}{other}{{% endif %}}"
    elif flaw:
        thought = f"{{% if not m.tool_calls %}}{thought}{{% endif %}}"
    ask = ASK if thought else draw.choice([ASK, ASK.replace("<|bot|>", "<|bot|><think>{{ '\\n' }}")])
    return template(f"{thought}{{{{ {text} }}}}{calls}", other=other, ask=ask), flaw is None


class Drawn:
    """A row in some published form. Every piece has a word of its own, which is in `learnt` or in `unlearnt`."""

    def __init__(self, draw, words, in_parts, as_text):
        self.draw, self.words, self.in_parts, self.as_text = draw, words, in_parts, as_text
        self.learnt, self.unlearnt, self.messages = [], [], []
        exchanges = draw.randint(1, 2)
        for exchange in range(exchanges):
            self.add("user", self.text(self.unlearnt))
            if count := draw.choice([0, 1, 2]):
                self.reply(count, may_be_marked=True)
                for _ in range(count):
                    self.add("tool", self.text(self.unlearnt))
            self.reply(0, may_be_marked=exchange < exchanges - 1)

    def word(self, among):
        among.append(f"w{next(self.words)}z")
        return among[-1]

    def text(self, among):
        return self.word(among) + self.draw.choice(["", ".", ' "é"\\', "\n\nand"])

    def add(self, role, text, parts=(), **more):
        content = [*parts, {"type": "text", "text": text}] if self.in_parts else text
        self.messages.append({"role": role, "content": content, **more})

    def reply(self, calls, may_be_marked):
        draw, parts, more = self.draw, [], {}
        if may_be_marked and draw.random() < 0.3:
            more = draw.choice([{"weight": 0}, {"train": False}, {"loss_weight": 0.0}])
        among = self.unlearnt if more else self.learnt
        text = self.text(among) if not calls or draw.random() < 0.4 else ""
        place = draw.choice([None, "inline", "reasoning_content", "thinking", "part" if self.in_parts else None])
        if place == "inline":
            text = f"<think>\n{self.text(among)}\n</think>\n\n{text}"
        elif place == "part":
            parts = [{"type": "reasoning", "text": self.text(among)}]
        elif place:
            more[place] = self.text(among)
        if calls:
            spelt = json.dumps if self.as_text else dict
            arguments = [{self.word(among): self.text(among) for _ in range(draw.randint(1, 2))} for _ in range(calls)]
            more["tool_calls"] = [call(self.word(among), spelt(its)) for its in arguments]
        self.add("assistant", text, parts, **more)


def outcome(tokenizer, rows, form):
    """The rows that are learnt, or the number of the one that is refused and why."""
    try:
        return shown(chat_task(tokenizer, rows, form))
    except plugformer.InputError as error:
        return re.fullmatch(
            r".*?, (?:line|row) (\d): (message \d+ cannot be learnt: the template .*)", str(error)
        ).groups()


@pytest.mark.parametrize("seed", range(4))
def test_every_piece_of_a_reply_is_a_target_or_its_row_is_refused(seed):
    draw, words, kinds = random.Random(seed), iter(range(10**6)), set()
    for _ in range(10):
        chat_template, is_complete = drawn_template(draw)
        tokenizer, form = tokenizer_with(chat_template), (draw.random() < 0.3, draw.random() < 0.5)
        drawn = [Drawn(draw, words, *form) for _ in range(2)]
        rows = [{"messages": each.messages} for each in drawn]
        got, *others = (outcome(tokenizer, rows, form) for form in ("jsonl", "parquet", "save_to_disk"))
        assert others == [got, got]
        kinds.add(type(got))
        if isinstance(got, tuple):
            assert not is_complete, got
            continue
        targets = "".join(re.findall("«(.*?)»", "".join(got), re.DOTALL))
        assert sorted(re.findall(r"w\d+z", targets)) == sorted(word for each in drawn for word in each.learnt)
        assert not re.search(r'null|None|\\\\\\"|<\|turn\|>|<\|bot\|>', targets)
        given = [message for each in drawn for message in each.messages if message["role"] != "assistant"]
        assert set(re.findall(r"w\d+z", json.dumps(given))) <= set(re.findall(r"w\d+z", "".join(got)))
    assert kinds == {list, tuple}


@pytest.mark.parametrize("chat_template", [WITH_TOOLS, WITH_THOUGHTS, MOVES_THE_SYSTEM_TEXT])
def test_each_prompt_is_the_one_that_transformers_gives(chat_template):
    tokenizer = tokenizer_with(chat_template)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend, chat_template=chat_template)
    talk = [SYSTEM, user("Rain?"), bot("", tool_calls=SKY), result("dry"), bot("No."), user("Snow?"), bot("Yes.")]
    prompts = [
        ids[:start]
        for ids, marks in labelled_rows(chat_task(tokenizer, [{"messages": talk, "tools": TOOLS}]))
        for start in range(1, len(ids))
        if marks[start] and not marks[start - 1]
    ]
    asking = {"tools": TOOLS, "add_generation_prompt": True, "return_dict": False}
    assert prompts == [theirs.apply_chat_template(talk[:count], **asking) for count in (2, 4, 6)]
