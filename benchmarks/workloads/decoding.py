"""Generating with published models: GPT-2 from prompts, and t5-small from English captions."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pydoc_data.topics import topics

import torch
from contest import OURS, Contest, Entry, Setting
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, T5ForConditionalGeneration

import plugformer

if find_spec("ctranslate2"):
    import ctranslate2

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
PROMPT, NEW = 32, 64
SENTENCES, BATCH, LONGEST = 64, 16, 80
GPT2_BLOCKS, GPT2_HEAD = 12 * 12 * 768**2, 50257 * 768
T5_ENCODER, T5_DECODER = 6 * 14 * 512**2, 6 * 14 * 512**2 + 32128 * 512
"""The weights that multiply a token. A source token also gives cross-attention's keys and values."""


def gpt2(setting: Setting) -> list[Contest]:
    on_cpu = setting.device.type == "cpu"
    if on_cpu:
        source, ids = GPT2, AutoTokenizer.from_pretrained(GPT2).encode(" ".join(topics["class"].split()[:400]))
    else:  # speed does not depend on the weights, and a GPU machine may have no network
        source, ids = str(setting.scratch / "gpt2"), list(range(1000, 1000 + 8 * PROMPT))
        torch.manual_seed(0)
        GPT2LMHeadModel(GPT2Config()).save_pretrained(source)
    converted = _converted(GPT2, setting) if on_cpu else None
    contests, cases = [], [("batch 1", 1, 1, setting), ("batch 8", 8, 1, setting), ("4 beams", 1, 4, setting)]
    if not on_cpu:  # casting the weights first hides what autocast costs at each token
        cases.append(("batch 1, float32 weights under autocast", 1, 1, replace(setting, autocast=True)))
    for title, rows, beams, its_setting in cases:
        job = (its_setting, [[ids[row * PROMPT : (row + 1) * PROMPT] for row in range(rows)]], beams, NEW)
        rivals = {
            OURS: partial(_ours, source, *job, eos=None),
            "transformers": partial(_transformers, GPT2LMHeadModel, source, *job, eos_token_id=None),
        }
        targets = {"transformers": 3} if rows * beams == 1 else {}
        if on_cpu:
            rivals["CTranslate2"] = partial(_ctranslate2, GPT2, converted, *job)
            # At batch 1, reading the weights takes most of every library's time.
            targets = {"CTranslate2": 1} | ({"transformers": 1.8} if rows * beams > 1 else {})
        weights = GPT2_BLOCKS + GPT2_HEAD
        least = {"flops": 2 * rows * (PROMPT * GPT2_BLOCKS + NEW * beams * weights)}
        least["weight_bytes"] = NEW * weights * setting.dtype.itemsize
        judge = partial(_same_tokens, setting)
        contests.append(Contest(f"GPT-2, {title}", rivals, judge, targets, (rows * NEW, "tokens"), **least))
    return contests


def t5(setting: Setting) -> list[Contest]:
    """Every library gets the same batches, sorted by length."""
    lines = (setting.data / "multi30k/val.en").read_text("utf-8").splitlines()[:SENTENCES]
    tokenizer = AutoTokenizer.from_pretrained(T5)
    rows = sorted((tokenizer.encode(f"translate English to German: {line}") for line in lines), key=len)
    job = (setting, [rows[first : first + BATCH] for first in range(0, len(rows), BATCH)], 4, LONGEST)
    rivals = {
        OURS: partial(_ours, T5, *job),
        "transformers": partial(_transformers, T5ForConditionalGeneration, T5, *job),
    }
    made = sum(map(len, rivals[OURS]().answer()))
    flops = 2 * (sum(map(len, rows)) * T5_ENCODER + 4 * made * T5_DECODER)
    judge = partial(_same_tokens, setting)
    targets = {"transformers": 1.8} if setting.device.type == "cpu" else {}
    return [Contest("t5-small, 4 beams", rivals, judge, targets, (len(rows), "sentences"), flops)]


def _ours(source, setting, batches, beams, new, **options) -> Entry:
    model = plugformer.load(source).to(setting.device, setting.weights)
    decoding = plugformer.component("decoding", "beam", beams=beams) if beams > 1 else None

    @setting.casting()
    def turn():
        return [result.tokens for rows in batches for result in model.generate(rows, new, decoding=decoding, **options)]

    return Entry(turn, turn)


def _transformers(cls, source, setting, batches, beams, new, **options) -> Entry:
    model = cls.from_pretrained(source, dtype=setting.weights, attn_implementation="sdpa").to(setting.device)
    model.generation_config.update(do_sample=False, num_beams=beams, max_new_tokens=new, pad_token_id=0, **options)
    eos = model.generation_config.eos_token_id

    @setting.casting()
    @(torch.no_grad if setting.autocast else torch.inference_mode)()  # autocast keeps no casts in inference mode
    def turn():
        results = []
        for rows in batches:
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1).to(setting.device)
            out = model.generate(ids.clamp(min=0), attention_mask=ids >= 0)
            results += out[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()
        return [row[: row.index(eos) + 1] if eos in row else row for row in results]

    return Entry(turn, turn)


def _converted(source: str, setting: Setting) -> str:
    return ctranslate2.converters.TransformersConverter(source).convert(str(setting.scratch / "ctranslate2"))


def _ctranslate2(source, converted, setting, batches, beams, new) -> Entry:
    generator = ctranslate2.Generator(converted, compute_type="float32", intra_threads=setting.threads)
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompts = [tokenizer.convert_ids_to_tokens(row) for rows in batches for row in rows]
    options = {"beam_size": beams, "max_length": new, "end_token": [], "include_prompt_in_result": False}

    def turn():
        return [result.sequences_ids[0] for result in generator.generate_batch(prompts, **options)]

    return Entry(turn, turn)


def _same_tokens(setting: Setting, answers: dict[str, list[list[int]]]) -> str:
    """In bfloat16, rounding decides between near ties, after which sequences part. There, the starts must agree."""
    ours, compared = answers[OURS], None if setting.dtype == torch.float32 else 1
    same = {}
    for name, rows in answers.items():
        same[name] = sum(row[:compared] == own[:compared] for row, own in zip(rows, ours, strict=True))
        assert same[name] >= (len(ours) if compared is None else len(ours) // 2), f"{name} gave other tokens: {rows}"
    return f"{min(same.values())} of {len(ours)} sequences {'are' if compared is None else 'start'} the same in all."
