"""The names that always mean a bundled part, whatever a plugin or a user's file is called.

They are those of the first release, and this list never grows. A name that plugformer took later may already have
been someone's own, and their commands must keep their meaning. So there the bundled part gives way.
"""

FIRST_NAMES = {
    "architecture": "encoder_only decoder_only encoder_decoder",
    "attention": "single_head mha mqa gqa mla rnn lstm",
    "pattern": "full local dilated longformer",
    "backend": "auto reference sparse flash",
    "positional": "none learned sinusoidal rope alibi t5",
    "norm": "layer rms",
    "activation": "relu gelu gelu_tanh silu relu2 swiglu geglu",
    "feedforward": "mlp",
    "block": "pre_norm post_norm parallel",
    "embedding": "token patch word2vec",
    "head": "lm classifier tagger pooled",
    "init": "normal fan_in xavier",
    "decoding": "greedy beam sample",
    "processor": "repetition_penalty no_repeat_ngram min_length forced_tokens",
    "task": "lm mlm classify classify_pair tag similarity seq2seq image reverse copy recall",
    "data": "pydoc text csv tsv jsonl pairs conll images",
    "tokenizer": "char byte bpe word huggingface",
    "optimizer": "adamw muon",
    "schedule": "trapezoid cosine constant inverse_sqrt",
    "importer": "huggingface",
    "model": "bart bert default gpt2 gpt3 gpt_neox llama mistral palm t5 transformer vit",
    "experiment": "demo gated recall shakespeare warmup",
}


def is_reserved(group: str, name: str) -> bool:
    """In a kind added after the first release, such as `modifier`, every bundled name is reserved."""
    return group not in FIRST_NAMES or name in FIRST_NAMES[group].split()
