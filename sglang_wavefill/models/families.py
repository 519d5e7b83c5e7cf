"""The families of models whose attention layers we know from their configs alone.

Any other model's code may give its layers features that no config shows.
"""

import re

from sglang_wavefill.errors import CannotTell

KNOWN_FAMILIES = frozenset(
    """
    afmoe apertus arcee bailingmoe bailingmoev2 chatglm cohere cohere2 deepseek deepseekv2
    deepseekv3 deepseekv32 deepseekv4 deepseekv41 ernie45 ernie45moe exaone exaone4 falcon falconh1
    gemma gemma2 gemma3 gemma4 glm glm4 glm4moe glm4moelite glm4v glm4vmoe glmmoedsa gptbigcode gptj
    gptoss granite granitemoe granitemoehybrid hunyuandensev1 hunyuanmoev1 hunyuanv1dense
    hunyuanv1moe internlm2 internlm3 internvl internvlchat kimik2 kimik25 kimivl lfm2 lfm2moe llama
    llama4 llava llavanext mimo mimov2 mimov2flash minimaxm2 minimaxm3 ministral3 mistral mistral3
    mixtral nemotron nemotronh olmo olmo2 olmo3 olmoe opt phi phi3 phimoe qwen2 qwen25omni qwen25vl
    qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3omnimoe qwen3vl qwen3vlmoe solar
    stablelm starcoder2
    """.split()  # noqa: SIM905
)


def family_of(name: str) -> str:
    """Return the family of an architecture or of a model type.

    >>> family_of("Qwen3_5MoeForConditionalGeneration"), family_of("qwen3_5_moe_text")
    ('qwen35moe', 'qwen35moe')
    """
    return re.sub(r"(ForCausalLM|ForConditionalGeneration|Model|_text)$|_", "", name).lower()


def require_known(*names: str) -> None:
    """Raise `CannotTell` for an architecture or a model type that is of no known family."""
    for name in names:
        if family_of(name) not in KNOWN_FAMILIES:
            raise CannotTell(
                f"we do not know the attention layers of {name}. The server reads them as it "
                "starts: start it, and ask it with --url"
            )
