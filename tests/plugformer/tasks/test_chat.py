"""Fine-tuning on conversations. Expected labels and losses come from transformers."""

import json

import pandas
import pytest
import torch
import transformers

import plugformer
from plugformer.tasks.replies.loss_mask import LossMasker
from support.peers import byte_tokenizer, tiny
from support.runs import job, json_lines, trained

pytestmark = pytest.mark.usefixtures("workplace")
CHAT = ("task=chat", "data=jsonl", "data.path=a.jsonl")
BOTH_SPLITS = ("data.validation_path=a.jsonl", "allow_overlap=true")
MARKED = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}END"
    "{% endgeneration %}{% else %}{{ m.content }}END{% endif %}{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
"""transformers can say which tokens lie within `generation`. plugformer does not read those marks."""
PAIRS = list(zip("abcdefgh", "STUVWXYZ", strict=True))


def talk(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


TALKS = [talk("hi " * n + "?", f"so {n}", *["and?", "no </s> é"] * (n % 3)) for n in range(7)]
TALKS[1].insert(0, {"role": "system", "content": "Be brief."})


def llama(template):
    theirs, tokenizer = (
        tiny("LlamaForCausalLM", "llama", vocab_size=260, max_position_embeddings=512),
        byte_tokenizer("llama"),
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained("llama")
    return theirs, tokenizer


@torch.no_grad()
def their_loss(model, rows):
    pairs = [(torch.tensor([ids]), torch.tensor([labels])) for ids, labels in rows]
    counts = [int((labels[:, 1:] >= 0).sum()) for _, labels in pairs]
    return sum(n * model(ids, labels=labels).loss.item() for n, (ids, labels) in zip(counts, pairs, strict=True)) / sum(
        counts
    )


def marked(tokenizer, messages):
    found = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True, return_dict=True)
    return found["input_ids"], [
        t if own else -100 for t, own in zip(found["input_ids"], found["assistant_masks"], strict=True)
    ]


def test_the_loss_is_transformers_on_the_replies_in_validation_and_in_training():
    theirs, tokenizer = llama(MARKED.replace("END", "</s>"))
    json_lines("a.jsonl", [{"messages": messages} for messages in TALKS])
    expected = their_loss(theirs, [marked(tokenizer, messages) for messages in TALKS])
    scored = plugformer.evaluate("pretrained=llama", "task=chat", "device=cpu", input="a.jsonl")
    assert scored["val_loss"] == pytest.approx(expected, rel=1e-5)
    keys = *BOTH_SPLITS, "train.length=400", "train.batch_size=7", "train.steps=1"
    assert trained("pretrained=llama", *CHAT, *keys).result["curve"] == [[1, pytest.approx(expected, rel=1e-5)]]


@pytest.mark.hub
def test_smollm2s_loss_is_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(name), []
    talks = [talk("Name a colour.", "Red.", "Another?", "Blue, I think."), talk("2 + 2?", "4")]
    for messages in talks:
        ids = tokenizer.apply_chat_template(messages, return_dict=False)
        header, labels, inside = tokenizer.encode("<|im_start|>assistant\n"), [], False
        for index, token in enumerate(ids):
            inside = inside or ids[max(0, index - len(header)) : index] == header
            labels.append(token if inside else -100)
            inside = inside and token != tokenizer.eos_token_id
        rows.append((ids, labels))
    json_lines("a.jsonl", [{"messages": messages} for messages in talks])
    expected = their_loss(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), rows)
    scored = plugformer.evaluate(f"pretrained={name}", "task=chat", "device=cpu", input="a.jsonl")
    assert scored["val_loss"] == pytest.approx(expected, rel=1e-4)


ASKS = "{% if add_generation_prompt %}A:{% endif %}"
EACH = "{% for m in messages %}{{ m.role[0].upper() }}:BODY{% endfor %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (EACH.replace("BODY", "{{ m.content }}<mask>") + ASKS + "{{ '' if add_generation_prompt else '</s>' }}",
         ["U:q<mask>A:[t|x<mask>]U:r<mask>A:[y<mask>]"]),
        (EACH.replace("BODY", "{{ m.content if loop.last else m.content.split('|')[-1] }}</s>") + ASKS,
         ["U:q</s>A:[t|x</s>]", "U:q</s>A:x</s>U:r</s>A:[y</s>]"]),
        (EACH.replace("BODY", "{{ m.content }};") + ASKS, ["U:q;A:[t|x;</s>]", "U:q;A:t|x;U:r;A:[y;</s>]"]),
        (EACH.replace("BODY", "{{ m.content }}</s>") + ASKS.replace("A:", "A:think:"),
         ["U:q</s>A:think:[t|x</s>]", "U:q</s>A:t|x</s>U:r</s>A:think:[y</s>]"]),
    ],
    ids=["a token of its own ends a turn", "earlier turns are rewritten", "nothing ends a turn", "it asks another way"],
)  # fmt: skip
def test_each_reply_follows_the_prompt_that_chat_would_give(template, expected):
    llama(template)
    tokenizer, shown = plugformer.load("llama").tokenizer, []
    for ids, labels in LossMasker(tokenizer, joins=False).rows(talk("q", "t|x", "r", "y")):
        pieces = [
            tokenizer.decode([t]) if t != label else f"[{tokenizer.decode([t])}]"
            for t, label in zip(ids, labels, strict=True)
        ]
        shown.append("".join(pieces).replace("][", ""))
    assert shown == expected


@pytest.mark.parametrize(
    "row",
    [
        {"messages": talk("Add.\n\n1 2", "3"), "id": 1},
        {"conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "gpt", "value": "3"}]},
        {"Messages": [{"Role": "User", "content": [{"type": "text", "text": "Add.\n\n1 2"}]}, *talk("", "3")[1:]]},
        {"prompt": "Add.\n\n1 2", "completion": "3"},
        {"prompt": talk("Add.\n\n1 2"), "completion": talk("", "3")[1:]},
        {"Instruction": "Add.", "Input": "1 2", "Output": 3},
        {"instruction": "Add.\n\n1 2", "input": "", "output": "3", "system": ""},
        {"prompt": "Below is a task.", "instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Add.", "context": "1 2", "response": "3", "category": "sums"},
    ],
)
@pytest.mark.parametrize("data", ["jsonl", "csv", "parquet"])
def test_each_form_of_a_row_gives_the_conversation(row, data):
    json_lines("a.jsonl", [row] * 3)
    pandas.DataFrame([{k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()}] * 3).to_csv("a.csv")
    if data == "parquet" and "Messages" in row:
        pytest.skip("the format cannot hold this row")
    if data == "parquet":
        pandas.DataFrame([row] * 3).to_parquet("a.parquet")
    (messages,) = plugformer.component("data", data, path=f"a.{data}").examples(("messages",))[0][0].values
    assert [(turn["role"], turn["content"]) for turn in messages] == [("user", "Add.\n\n1 2"), ("assistant", "3")]


def answers(cli, command, folder):
    printed = [cli(command, f"pretrained={folder}", "--json", "--prompt", prompt).out for prompt, _ in PAIRS]
    return [json.loads(line)["text"] for line in printed]


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_a_model_with_no_template_answers_as_it_was_taught_also_after_export(cli, command):
    names = ("instruction", "output") if command == "chat" else ("prompt", "completion")
    json_lines("a.jsonl", [dict(zip(names, pair, strict=True)) for pair in PAIRS] * 4)
    keys = "dim=32", "train.steps=120", "train.batch_size=8", "train.lr=1e-2", "train.length=32", "tokenizer=byte"
    run = trained(*CHAT, *keys, *BOTH_SPLITS)
    assert answers(cli, command, run.folder) == [reply for _, reply in PAIRS]
    if command == "chat":
        plugformer.export(run.model, "exported")
        theirs, asked = transformers.AutoTokenizer.from_pretrained("exported"), talk("a", "S", "b")
        rendered = theirs.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
        assert rendered == run.model.tokenizer.chat(asked)


def test_columns_weights_and_a_late_optional_key():
    rows = [{"instruction": "a", "output": "b"}, {"instruction": "a", "input": "c", "output": "b", "system": "s"}]
    json_lines("a.jsonl", rows)
    _, read = plugformer.component("data", "jsonl", path="a.jsonl", validation=1.0).examples(("messages",))
    assert [turn["content"] for turn in read[1].values[0]] == ["s", "a\n\nc", "b"]
    json_lines("a.jsonl", [{"x": {"q": "a"}, "y": "b"}] * 3)
    task = job(*CHAT, "data.columns=[x.q,y]").task
    assert task.tokenizer.text(task.batch(0, 0, 1)["inputs"][0].tolist()) == "ab"
    json_lines(
        "a.jsonl", [{"messages": [*talk("a", "b")[:1], {**talk("a", "b")[1], "weight": 0}, *talk("c", "d")]}] * 3
    )
    task = job(*CHAT).task
    (targets,) = task.batch(0, 0, 1)["targets"]
    assert task.tokenizer.text(targets[targets >= 0].tolist()) == "d"


def test_a_model_of_characters_can_be_talked_to(cli):
    json_lines("a.jsonl", [{"messages": talk("b", "c")}] * 3)
    assert cli(
        "chat", f"pretrained={trained(*CHAT, 'train.length=32').folder}", "max_new_tokens=2", "--prompt", "b"
    ).out


def test_what_is_cut_is_counted():
    json_lines("a.jsonl", [{"prompt": "p" * n, "completion": "c" * 4} for n in (2, 6, 12)])
    notes = " ".join(job(*CHAT, *BOTH_SPLITS, "train.length=8").notes)
    assert "truncated 2 of 3 training conversations to train.length=8, and left out the 1" in notes
    assert "train.length=16 would hold them all" in notes


@pytest.mark.parametrize(
    ("row", "keys", "message"),
    [
        ({"text": "a"}, [], "a conversation is made of"),
        ({"messages": talk("a")}, [], "line . has no reply"),
        ({"messages": talk("a", " ")}, [], "prompt or reply is empty"),
        ({"instruction": None, "input": "a", "output": "b"}, [], "prompt or reply is empty"),
        ({"messages": talk("a\0", "b")}, [], "holds NUL"),
        ({"messages": talk("a", "", "b", "c")}, [], "would teach an empty reply"),
        ({"prompt": "", "completion": "a"}, [], "prompt or reply is empty"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, [], "the role 'asistant'"),
        ({"messages": "[{'role': 'user'}]"}, [], "not JSON"),
        ({"messages": talk("a" * 99, "b")}, ["train.length=64"], r"train\.length=118 would hold"),
        ({"messages": talk("a", "b")}, ["task.template=false"], "needs a template"),
        ({"messages": talk("a", "b")}, ["architecture=encoder_only"], "can see the future"),
    ],
)
def test_mistakes_are_named(row, keys, message):
    json_lines("a.jsonl", [row] * 3)
    with pytest.raises(plugformer.PlugformerError, match=message):
        job(*CHAT, *keys)
