"""Conversations, chat templates that behave as published ones do, and a view of what `task=chat` learns."""

import itertools
import re

import datasets
import pyarrow
import pyarrow.parquet
import tokenizers

import plugformer
from plugformer.plugins.huggingface.tokenizer import HubTokenizer
from support.runs import json_lines

ASK = "{% if add_generation_prompt %}<|bot|>{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<|call|>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TOOLS = "{% if tools %}<|tools|>{{ tools | tojson }}<|end|>{% endif %}"


def template(reply, *, before=TOOLS, other="<|turn|>{{ m.role }}:{{ m.content }}<|end|>", ask=ASK, end="<|end|>"):
    """`reply` and `other` write the message `m`."""
    turns = f"{{% if m.role == 'assistant' %}}<|bot|>{reply}{end}{{% else %}}{other}{{% endif %}}"
    return f"{before}{{% for m in messages %}}{turns}{{% endfor %}}{ask}"


WITH_TOOLS = template("{{ m.content }}" + CALLS)
WITH_THOUGHTS = template(
    "{% if m.thinking and (loop.last or m.tool_calls and messages[-1].role == 'tool') %}<|thought|>{{ m.thinking }}"
    "{% endif %}<|say|>{{ m.content }}" + CALLS
)
"""As gpt-oss's does, it keeps an earlier thought only while its call is unanswered."""
OPENS_A_THOUGHT = template(
    "{{ m.content.split('</think>')[-1] }}", ask=ASK.replace("<|bot|>", "<|bot|><think>{{ '\\n' }}")
)
"""As DeepSeek-R1's does, it cuts the reasoning from every reply."""
MOVES_THE_SYSTEM_TEXT = template(
    "{{ m.content }}" + CALLS,
    other="{% if m.role != 'system' %}<|turn|>{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}<|end|>{% endif %}",
)
"""As Mistral's does, it joins that to the last message, unless a reply is last."""
WITHOUT_TOOLS = template(
    "{{ m.content }}", before="", other="{% if m.role == 'user' %}<|turn|>{{ m.content }}<|end|>{% endif %}"
)


def user(text, **more):
    return {"role": "user", "content": text, **more}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def result(text, **more):
    return {"role": "tool", "content": text, **more}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tokenizer_with(chat_template, merges=(), eos="<|end|>"):
    """A token for each byte, for each of `merges`, and for each <|tag|> in the template."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted({eos, *re.findall(r"<\|\w+\|>", chat_template or "")}))
    backend.add_tokens(["<think>", "</think>"])
    return restored(backend, chat_template, eos)


def restored(backend, chat_template, eos):
    tokenizer = HubTokenizer(source="")
    tokenizer.restore({"pipeline": backend.to_str(), "settings": {"eos_token": eos, "chat_template": chat_template}})
    tokenizer.restored = True
    return tokenizer


def saved(rows, form):
    """A reader and its path. Arrow holds the rows as structs, or where their keys differ, as its JSON type."""
    if form == "jsonl":
        return "jsonl", json_lines("rows.jsonl", rows)
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
        return "parquet", "rows.parquet"
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk("rows")
    return "parquet", "rows"


def chat_task(tokenizer, rows, form="jsonl", **options):
    reader, path = saved(rows, form)
    data = plugformer.component("data", reader, path=path, validation_path=path, **options)
    return plugformer.component("task", "chat", data=data, tokenizer=tokenizer, length=4000)


def labelled_rows(task):
    """The ids of each training row, and whether each is a target."""
    for index in range(task.training_size):
        inputs, targets = (
            task.collate(task.lengths.new_tensor([index]))[key][0].tolist() for key in ("inputs", "targets")
        )
        yield [*inputs, targets[-1]], [False, *(target >= 0 for target in targets)]


def shown(task):
    """Each training row as text, with «» around the targets."""
    texts = []
    for ids, marks in labelled_rows(task):
        runs = itertools.groupby(zip(ids, marks, strict=True), lambda pair: pair[1])
        pieces = ((task.tokenizer.decode([token for token, _ in run]), is_target) for is_target, run in runs)
        texts.append("".join(f"«{text}»" if is_target else text for text, is_target in pieces))
    return texts


def learnt(chat_template, rows, form="jsonl", **options):
    return shown(chat_task(tokenizer_with(chat_template), rows, form, **options))
