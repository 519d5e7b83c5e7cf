"""A trained model, with every decode step's attention done by `gqa_decode`."""

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sglang_wavefill import gqa_decode
from tests.helpers import DEVICE, ints

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Name three planets of the solar system."
NEW_TOKENS = 8


@pytest.mark.full
def test_greedy_tokens_are_those_of_transformers():
    decode_calls = []

    def attention(module, query, key, value, attention_mask, scaling, **options):
        if query.shape[2] > 1:
            return sdpa_attention_forward(
                module, query, key, value, None, scaling=scaling, **options
            )
        decode_calls.append(module.layer_idx)
        # Views of Transformers' own head-major cache, in which a slot is a position.
        k_cache, v_cache = (cache[0].half().transpose(0, 1) for cache in (key, value))
        lists = ints([0, len(k_cache)]), ints([*range(len(k_cache))])
        out = gqa_decode(
            query[:, :, 0].half(), k_cache, v_cache, *lists, sm_scale=scaling, nsplit=2
        )
        return out[:, None].float(), None

    AttentionInterface.register("wavefill", attention)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(DEVICE)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def generate():
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.generate(**prompt.to(DEVICE), do_sample=False, **lengths)[0].tolist()

    theirs = generate()
    model.set_attn_implementation("wavefill")
    assert generate() == theirs
    assert decode_calls == [*range(model.config.num_hidden_layers)] * (NEW_TOKENS - 1)
