"""vLLM's attention layers, each with random inputs and every request's keys so far for the float64 reference."""

import torch
from cpu_platform import DEVICE
from vllm import envs
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear

from reference import assert_rows_close, attend

FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class CheckedLayer:
    window = None
    inputs = None
    spans = ()  # of the request that is being verified, with the last position for an end

    def draw(self, rows):
        """Into the same tensors each time, as views of one projection."""
        sizes = [heads * dim for heads, dim in self.shapes]
        if self.inputs is None:
            self.projected = torch.empty(rows, sum(sizes), dtype=self.dtype, device=DEVICE)
            parts = zip(self.projected.split(sizes, dim=1), self.shapes, strict=True)
            self.inputs = [part.unflatten(1, shape) for part, shape in parts]
        self.projected.normal_()

    def note_positions(self, positions):
        """Those of a step's rows."""

    def remember(self, request, computed, *new):
        old = self.history.get(request, [part[:0] for part in new])
        self.history[request] = [torch.cat([before[:computed], part]) for before, part in zip(old, new, strict=True)]
        return self.history[request]

    def stored(self, x, scale):
        """What the cache gives back."""
        if (fp8 := FP8.get(self.module.kv_cache_dtype)) is None:
            return x.double()
        largest, scale = torch.finfo(fp8).max, scale.reshape(-1, 1)
        return (x.float() / scale).clamp(-largest, largest).to(fp8).double() * scale


class Grouped(CheckedLayer):
    def __init__(self, heads=8, kv_heads=2, dim=64, v_dim=None, *, window=None, kind=Attention, **options):
        self.shapes = [(heads, dim), (kv_heads, dim), (kv_heads, v_dim or dim)]
        self.window, self.kind, self.options, self.history = window, kind, options, {}

    def make(self, config, name, layers):
        (heads, dim), (kv_heads, _), (_, v_dim) = self.shapes
        self.dtype, options = config.model_config.dtype, dict(self.options)
        self.source = layers[options.pop("shares")] if "shares" in options else self
        self.score = {"scale": 0.1, "soft_cap": options.pop("soft_cap", None)}
        if options.pop("sinks", False):
            options["sinks"] = self.score["sinks"] = torch.empty(heads)
        if options.pop("alibi", False):
            options["alibi_slopes"] = [2.0 ** -(head + 2) for head in range(heads)]
            self.score["alibi_slopes"] = torch.tensor(options["alibi_slopes"], dtype=torch.float32)
        scales = options.pop("scales", None)
        if self.kind is not ChunkedLocalAttention:
            options |= {"head_size_v": v_dim, "logits_soft_cap": self.score["soft_cap"]}
            options["per_layer_sliding_window"] = self.window
        self.module = self.kind(
            heads,
            dim,
            self.score["scale"],
            num_kv_heads=kv_heads,
            cache_config=config.cache_config,
            kv_sharing_target_layer_name=None if self.source is self else self.source.module.layer_name,
            prefix=name,
            **options,
        )
        self.module.process_weights_after_loading()
        if "sinks" in self.score:
            self.score["sinks"].normal_(2)  # weights arrive after the layer is made
        if scales:
            self.module._k_scale, self.module._v_scale = (torch.tensor(x, dtype=torch.float32) for x in scales)
            self.module._q_scale.fill_(0.02)

    def call(self, rows):
        return self.module(*(part[:rows] for part in self.inputs)).view(rows, self.shapes[0][0], -1)

    def verify(self, request, computed, rows, output, causal):
        q, k, v = self.inputs[0][rows], *(part[rows] for part in self.source.inputs[1:])
        if self.module.query_quant is not None:
            codes, _ = self.module.query_quant(q.flatten(1), self.module._q_scale)
            q = codes.view_as(q).double() * self.module._q_scale
        stored = self.stored(k, self.module._k_scale), self.stored(v, self.module._v_scale)
        self.verify_against(q, *self.remember(request, computed, *stored), output[rows], causal)

    def verify_against(self, q, k, v, output, causal):
        reach = -1 if self.window is None else self.window - 1
        blocks = {
            "attention_chunk": self.options.get("attention_chunk_size", 0),
            "spans": [(first, last + 1) for first, last in self.spans if self.options.get("use_mm_prefix", True)],
            "span_window_left": reach if self.options.get("mm_prefix_clamp_sliding_window") else -1,
        }
        want, _ = attend(q, k, v, causal=causal, window_left=reach, window_right=reach, **blocks, **self.score)
        assert_rows_close(output, want, self.dtype)


class Latent(CheckedLayer):
    """DeepSeek's dims. The reference expands every key, whichever form vLLM has used."""

    def __init__(self, heads=16, rope=64, scale=1.0, **options):
        self.shapes = [(heads, 128 + rope), (1, 512), (1, rope)]
        self.k_scale, self.options, self.history = scale, options, {}

    def make(self, config, name, layers):
        heads, rope = self.shapes[0][0], self.shapes[2][1]
        self.dtype = config.model_config.dtype
        expansion = ColumnParallelLinear(512, heads * 256, bias=False, disable_tp=True)
        expansion.cpu_linear = torch.nn.functional.linear  # what loading sets up without a GPU
        self.weight = expansion.weight.normal_(std=512**-0.5).double()
        dims = {"qk_nope_head_dim": 128, "qk_rope_head_dim": rope, "v_head_dim": 128, "kv_lora_rank": 512}
        self.module = MLAAttention(
            heads,
            0.07,
            q_lora_rank=None,
            kv_b_proj=expansion,
            cache_config=config.cache_config,
            prefix=name,
            **dims,
            **self.options,
        )
        self.module.process_weights_after_loading()
        self.module._k_scale.fill_(self.k_scale)
        self.module._q_scale.fill_(2**-5)  # by which a quotient and vLLM's product are the same

    def call(self, rows):
        q, latents, tails = (part[:rows] for part in self.inputs)
        return self.module(q, latents[:, 0], tails, (rows, q.shape[1] * 128)).view(rows, -1, 128)

    def verify(self, request, computed, rows, output, causal):
        q, *new = (part[rows] for part in self.inputs)
        keys = self.remember(request, computed, *(self.stored(part, self.module._k_scale) for part in new))
        threshold = self.module.attn_backend.get_builder_cls().reorder_batch_threshold
        if len(q) > threshold and not envs.VLLM_BATCH_INVARIANT:
            keys = [torch.cat([old[:computed], part]) for old, part in zip(keys, new, strict=True)]  # not yet rounded
        elif self.module.impl.supports_quant_query_input:
            return assert_rows_close(output[rows], self.absorbed(q, *keys, causal), self.dtype)
        k, v = (keys[0][:, 0] @ self.weight.T).unflatten(1, (-1, 256)).split(128, dim=-1)
        k = torch.cat([k, keys[1].expand(-1, q.shape[1], -1)], dim=-1)
        assert_rows_close(output[rows], attend(q, k, v, causal=causal, scale=0.07)[0], self.dtype)

    def absorbed(self, q, latents, tails, causal, **options):
        """The form whose queries vLLM may quantise."""
        to_keys, to_values = self.weight.unflatten(0, (-1, 256)).split(128, dim=1)
        wide = torch.einsum("thd,hdc->thc", q[..., :128].double(), to_keys).to(self.dtype)
        q = torch.cat([wide, q[..., 128:]], dim=-1)
        q = self.stored(q, self.module._q_scale) if self.module.impl.supports_quant_query_input else q
        mixed, _ = attend(q, torch.cat([latents, tails], dim=-1), latents, causal=causal, scale=0.07, **options)
        return torch.einsum("thc,hdc->thd", mixed, to_values)


class Sparse(Latent):
    """The test is the indexer. It picks every visible key while those fit a list, as a real one does."""

    def make(self, config, name, layers):
        self.top = config.model_config.hf_text_config.index_topk
        self.lists = torch.zeros(config.scheduler_config.max_num_batched_tokens, self.top, dtype=torch.int32)
        self.sinks = torch.randn(self.shapes[0][0], dtype=torch.float32) + 2 if self.options.pop("sinks", 0) else None
        self.options |= {"use_sparse": True, "topk_indices_buffer": self.lists, "sinks": self.sinks}
        super().make(config, name, layers)

    def note_positions(self, positions):
        self.lists.fill_(-1)
        for row, position in enumerate(positions):
            picks = torch.randperm(position + 1)[: self.top]
            self.lists[row, : len(picks)] = picks

    def stored(self, x, scale):
        if self.module.kv_cache_dtype != "fp8_ds_mla" or x.shape[-1] != 512:
            return super().stored(x, scale)
        groups = x.float().unflatten(-1, (4, 128))
        scales = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(-2)

    def verify(self, request, computed, rows, output, causal):
        q, *new = (part[rows] for part in self.inputs)
        keys = self.remember(request, computed, *(self.stored(part, self.module._k_scale) for part in new))
        mask = torch.zeros(len(q), len(keys[0]) + 1, dtype=torch.bool, device=DEVICE)
        mask[torch.arange(len(q))[:, None], self.lists[rows].long()] = True
        assert_rows_close(output[rows], self.absorbed(q, *keys, False, mask=mask[:, :-1], sinks=self.sinks), self.dtype)
