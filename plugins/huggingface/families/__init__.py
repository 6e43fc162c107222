"""The bundled families, by their `model_type`. An export tries them in this order."""

from plugformer.plugins.huggingface.families import (
    bart,
    bert,
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    lfm2,
    llama,
    mamba2,
    mixtral,
    modernbert,
    neox,
    olmo,
    phi,
    qwen,
    qwen3_next,
    t5,
    vit,
)
from plugformer.plugins.huggingface.family import Family

_ALL: tuple[type[Family], ...] = (
    *(gpt2.GPT2, llama.Llama, llama.Mistral, neox.NeoX),
    *(qwen.Qwen2, qwen.Qwen3, llama.SmolLM3, phi.Phi3, gemma.Gemma2, gemma.Gemma3, olmo.Olmo2, olmo.Olmo3),
    *(mixtral.Mixtral, qwen.Qwen3Moe, deepseek.DeepSeekV3, gpt_oss.GptOss),
    *(qwen3_next.Qwen3Next, mamba2.Mamba2, lfm2.Lfm2),
    *(bert.Bert, bert.Roberta, bert.XlmRoberta, bert.DistilBert, modernbert.ModernBert, vit.ViT),
    *(t5.T5, bart.Bart),
)
FAMILIES = {family.model_type: family for family in _ALL}
