"""A model's decode step returns while the GPU is still busy. Torch's debug mode would miss a wait inside Rapt."""

import pytest
import torch

from staging import occupy_stream

transformers = pytest.importorskip("transformers")

import rapt.transformers  # noqa: E402, F401

pytestmark = pytest.mark.gpu

TOKENS, WINDOW = 50, 24


@torch.no_grad()
def test_a_padded_decode_step_never_waits():
    """Gemma 2 has a layer with a window and one without, and so two masks."""
    sizes = dict(vocab_size=256, hidden_size=128, intermediate_size=128, num_hidden_layers=2, sliding_window=WINDOW)
    config = transformers.Gemma2Config(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="rapt", dtype=torch.bfloat16)
    model = model.cuda().eval()
    tokens = torch.randint(1, 256, (3, TOKENS), device="cuda")
    mask = (torch.arange(TOKENS) >= torch.tensor([[0], [11], [TOKENS - 3]])).long().cuda()
    warm_up, cache = (model(tokens[:, :-1], attention_mask=mask[:, :-1]).past_key_values for _ in range(2))

    def step(cache):
        """With a new mask, as in `generate`."""
        return model(tokens[:, -1:], attention_mask=mask.clone(), past_key_values=cache).logits

    want = step(warm_up)  # CUDA loads a kernel at its first launch, and that synchronises
    busy = occupy_stream(tenths=10)
    got = step(cache)
    assert not busy.query()
    assert torch.equal(got, want)
