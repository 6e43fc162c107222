"""The bundled families, by their `model_type`. An export tries them in this order."""

from plugformer.plugins.huggingface.families import (
    bart,
    bert,
    deepseek,
    deepseek_v32,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    kimi_linear,
    lfm2,
    llama,
    mamba2,
    minimax,
    mixtral,
    modernbert,
    nanochat,
    nemotron_h,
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
    *(mixtral.Mixtral, qwen.Qwen3Moe, deepseek.DeepSeekV3, deepseek_v32.DeepSeekV32, gpt_oss.GptOss),
    *(granite.Granite, nanochat.NanoChat, olmo.Olmoe, glm.Glm4Moe, minimax.MiniMaxM2),
    *(qwen3_next.Qwen35, qwen3_next.Qwen3Next, qwen3_next.Qwen35Moe, olmo.OlmoHybrid),
    *(mamba2.Mamba2, nemotron_h.NemotronH, lfm2.Lfm2, gemma4.Gemma4, kimi_linear.KimiLinear),
    *(bert.Bert, bert.Roberta, bert.XlmRoberta, bert.DistilBert, modernbert.ModernBert, vit.ViT),
    *(t5.T5, bart.Bart),
)
FAMILIES = {family.model_type: family for family in _ALL}
