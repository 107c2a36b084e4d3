"""The test as SGLang's scheduler, over its real layers, pools and batches. Every row is held to the float64 reference.

Pages are shuffled, and whatever a step may not read is NaN.
"""

from copy import copy
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, ReqToTokenPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from transformers import PretrainedConfig
from without_gpu import DEVICE

from reference import assert_rows_close, attend

BF16 = torch.bfloat16
REQUESTS, CONTEXT, SLOTS = 6, 512, 4096


def layer(heads=8, kv_heads=2, dim=64, window=-1, sinks=False, scales=None, temperature=-1, **options):
    """A function from the layer's number to the layer."""

    def make(number):
        made = RadixAttention(heads, dim, dim**-0.5, kv_heads, number, sliding_window_size=window, **options)
        made.xai_temperature_len = temperature
        made.sinks = torch.randn(heads, device=DEVICE, dtype=BF16) + 2 if sinks else None
        if scales:
            made.k_scale, made.v_scale = torch.tensor(scales, device=DEVICE)
        return made

    return make


def latent_layer(heads=16):
    return layer(heads, 1, 576, v_head_dim=512)


@dataclass
class Token:
    position: int
    slot: int
    ancestors: list | None = None  # of a draft, itself included
    keys: dict = field(default_factory=dict)  # K and V by layer, as they are stored


@dataclass
class Request:
    row: int
    tokens: list = field(default_factory=list)
    pages: list = field(default_factory=list)
    images: tuple = ()  # first and last positions
    encoder_tokens: int = 0


class PlayedScheduler:
    def __init__(
        self,
        settings,
        layers,
        page_size=1,
        kv_dtype=BF16,
        window_pool=False,
        chunk=None,
        config=None,
        joins_queries=False,
        **server_args,
    ):
        torch.manual_seed(0)
        settings.enter_context(get_parallel().override(attn_tp_size=1, attn_dcp_rank=0))
        settings.enter_context(get_context().override_server_args(attention_backend="rapt", **server_args))
        self.layers = torch.nn.ModuleList(make(number) for number, make in enumerate(layers))
        self.page_size, self.kv_dtype, self.chunk, self.joins_queries = page_size, kv_dtype, chunk, joins_queries
        self.is_mla = self.layers[0].head_dim == 576
        self.config = config or PretrainedConfig(architectures=["LlamaForCausalLM"])
        self.table = ReqToTokenPool(size=REQUESTS, row_width=CONTEXT, device=DEVICE, enable_memory_saver=False)
        self.requests = [Request(int(row) + 1) for row in torch.randperm(REQUESTS)]
        self.free_pages = (torch.randperm(SLOTS // page_size) + 1).tolist()
        self.pool = self._make_pool(window_pool)
        self.runner = self._make_runner(server_args.get("speculative_algorithm"))
        self.backend = ATTENTION_BACKENDS["rapt"](self.runner)
        self.backend.init_cuda_graph_state(REQUESTS, CONTEXT)
        self._graphs = {}

    def _make_pool(self, window_pool):
        first, count = self.layers[0], len(self.layers)
        common = {"size": SLOTS, "page_size": self.page_size, "dtype": self.kv_dtype, "device": DEVICE}
        common["enable_memory_saver"] = False
        heads = {"head_num": first.tp_k_head_num, "head_dim": first.head_dim, "v_head_dim": first.v_head_dim}
        if self.is_mla:
            pool = MLATokenToKVPool(**common, kv_lora_rank=512, qk_rope_head_dim=64, layer_num=count)
        elif window_pool:
            local = [each.layer_id for each in self.layers if each.sliding_window_size >= 0 or each.use_irope]
            others = [number for number in range(count) if number not in local]
            ids = {"swa_attention_layer_ids": local, "full_attention_layer_ids": others}
            pool = SWAKVPool(**common, **heads, **ids, size_swa=SLOTS)
            pages = torch.cat([torch.zeros(1).long(), torch.randperm(SLOTS // self.page_size) + 1])
            pool.register_mapping((pages[:, None] * self.page_size + torch.arange(self.page_size)).flatten().to(DEVICE))
        else:
            pool = MHATokenToKVPool(**common, **heads, layer_num=count)
        for number in range(count):
            for cache in pool.layer_router.read(number).kv():
                cache.view(torch.uint8).fill_(255)
        return pool

    def _make_runner(self, speculation):
        """With what a back end reads of it. Its constructor would load a model."""
        runner = object.__new__(ModelRunner)
        text = getattr(self.config, "text_config", self.config)
        vars(runner).update(
            model=self.layers,
            model_config=SimpleNamespace(
                hf_config=self.config, hf_text_config=text, is_multimodal=text is not self.config
            ),
            device=DEVICE,
            dtype=BF16,
            kv_cache_dtype=self.kv_dtype,
            page_size=self.page_size,
            use_mla_backend=self.is_mla,
            attention_chunk_size=self.chunk,
            is_draft_worker=False,
            spec_algorithm=SpeculativeAlgorithm.from_string(speculation),
            req_to_token_pool=self.table,
            token_to_kv_pool=self.pool,
            token_to_kv_pool_allocator=TokenToKVPoolAllocator(SLOTS, self.kv_dtype, DEVICE, self.pool, False),
        )
        runner.init_runner_ids()
        return runner

    def slot_at(self, request, column):
        """Of the request's row of the table, which gets pages up to there."""
        while len(request.pages) * self.page_size <= column:
            first, page = len(request.pages) * self.page_size, self.free_pages.pop()
            request.pages.append(page)
            slots = page * self.page_size + torch.arange(self.page_size)
            self.table.req_to_token[request.row, first : first + self.page_size] = slots
        return request.pages[column // self.page_size] * self.page_size + column % self.page_size

    def grow(self, request, count):
        first = len(request.tokens)
        new = [Token(at - request.encoder_tokens, self.slot_at(request, at)) for at in range(first, first + count)]
        request.tokens += new
        return new

    def share_prefix(self, number, source, count):
        """As the radix cache does."""
        request, owner = self.requests[number], self.requests[source]
        request.tokens, request.pages = owner.tokens[:count], owner.pages[: count // self.page_size]
        self.table.req_to_token[request.row, :count] = self.table.req_to_token[owner.row, :count]

    def free_behind(self, reach):
        """The window pool's pages that lie wholly so far behind the end of each request that has them."""
        behind, needed = set(), set()
        for request in self.requests:
            first = max(len(request.tokens) - reach, 0) // self.page_size
            behind, needed = behind | set(request.pages[:first]), needed | set(request.pages[first:])
        for page in behind - needed:
            self.pool.full_to_swa_index_mapping[page * self.page_size :][: self.page_size] = 0

    def batch(self, mode, requests, new, **fields):
        def ints(values, dtype=torch.int64):
            return torch.tensor(values, dtype=dtype, device=DEVICE)

        lengths, counts = [len(each.tokens) - each.encoder_tokens for each in requests], [len(each) for each in new]
        if mode.is_extend_or_draft_extend_or_mixed(include_draft_extend_v2=True):
            fields |= {"extend_seq_lens": ints(counts, torch.int32), "extend_seq_lens_cpu": counts}
            fields["extend_prefix_lens_cpu"] = [length - count for length, count in zip(lengths, counts, strict=True)]
            fields["seq_lens_cpu"] = torch.tensor(lengths)
        if any(each.encoder_tokens for each in requests):
            fields["encoder_lens"] = ints([each.encoder_tokens for each in requests])
        return ForwardBatch(
            forward_mode=mode,
            batch_size=len(requests),
            input_ids=None,
            req_pool_indices=ints([each.row for each in requests]),
            seq_lens=ints(lengths),
            seq_lens_sum=None,
            out_cache_loc=ints([token.slot for tokens in new for token in tokens]),
            **fields,
        )

    def extend(self, counts, mode=ForwardMode.EXTEND, in_graph=False, **fields):
        """`counts` has the new tokens by request. Returns each layer's output."""
        requests = [self.requests[number] for number in counts]
        new = [self.grow(request, count) for request, count in zip(requests, counts.values(), strict=True)]
        return self.run(self.batch(mode, requests, new, **fields), requests, new, in_graph)

    def decode(self, *numbers, in_graph=False):
        return self.extend(dict.fromkeys(numbers, 1), ForwardMode.DECODE, in_graph)

    def run(self, batch, requests, new, in_graph):
        inputs = self.draw(sum(map(len, new)))
        if in_graph:
            outputs = self._replay(batch, inputs)
        else:
            self.backend.init_forward_metadata(batch)
            outputs = self.forward(self.backend, batch, inputs)
        self.check(requests, new, inputs, outputs)
        return outputs

    def draw(self, rows):
        """Each layer's Q, K and V, as slices of one projection."""
        inputs = []
        for each in self.layers:
            sizes = [
                each.tp_q_head_num * each.head_dim,
                *(each.tp_k_head_num * dim for dim in (each.head_dim, each.v_head_dim)),
            ]
            inputs.append(torch.randn(rows, sum(sizes)).to(DEVICE, BF16).split(sizes, dim=1))
        return inputs

    def forward(self, backend, batch, inputs):
        outputs = []
        with forward_context(ForwardContext(attn_backend=backend), forward_batch=batch):
            for each, (q, k, v) in zip(self.layers, inputs, strict=True):
                options = {} if each.sinks is None else {"sinks": each.sinks}
                if each.is_cross_attention:
                    k = v = None
                elif self.is_mla and self.joins_queries:
                    v = k[:, :512]
                elif self.is_mla:
                    q, k = q.unflatten(1, (-1, 576)), k[:, None]
                    options |= {"q_rope": q[..., 512:], "k_rope": k[..., 512:]}
                    q, k, v = q[..., :512], k[..., :512], k[..., :512]
                outputs.append(each(q, k, v, batch, **options))
        return outputs

    def _replay(self, batch, inputs):
        """In the runners' order. The graph is captured on requests of one key, and on the CPU its calls run again."""
        key = (batch.forward_mode, batch.batch_size, len(batch.out_cache_loc))
        fields = ("req_pool_indices", "seq_lens", "out_cache_loc", "extend_seq_lens", "encoder_lens")
        fields = [name for name in fields if getattr(batch, name) is not None]
        if key not in self._graphs:
            static = copy(batch)
            for name in fields:
                setattr(static, name, getattr(batch, name).clone() * (name == "extend_seq_lens"))
            static.seq_lens += 1
            static_inputs = self.draw(len(batch.out_cache_loc))

            def body():
                self.backend.init_forward_metadata_in_graph(static)
                return self.forward(self.backend, static, static_inputs)

            self.backend.init_forward_metadata_out_graph(static, in_capture=True)
            self._graphs[key] = static, static_inputs, _captured(body)
        static, static_inputs, replay = self._graphs[key]
        for name in fields:
            getattr(static, name).copy_(getattr(batch, name))
        for targets, sources in zip(static_inputs, inputs, strict=True):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
        self.backend.init_forward_metadata_out_graph(batch)
        return replay()

    def stored(self, each, k, v):
        """A token's K and V as the cache gives them back."""
        k = k.view(each.tp_k_head_num, -1)
        v = k[:, :512] if self.is_mla else v.view(each.tp_k_head_num, -1)
        scales = (1, 1) if each.k_scale is None else (float(each.k_scale), float(each.v_scale))
        return [
            (x.cpu().float() / scale).to(self.kv_dtype).double() * scale
            for x, scale in zip((k, v), scales, strict=True)
        ]

    def sees(self, each, request, query, key):
        if each.is_cross_attention or key.position < 0:
            return each.is_cross_attention and key.position < 0
        if key.ancestors is not None and not any(key is node for node in query.ancestors):
            return False
        behind, window = query.position - key.position, each.sliding_window_size
        is_near = window < 0 or abs(behind) <= window
        if any(
            first <= min(query.position, key.position) and max(query.position, key.position) <= last
            for first, last in request.images
        ):
            if self.config.model_type == "gemma3":
                return True
            if window >= 0:
                return behind <= window
        if each.use_irope and query.position // self.chunk != key.position // self.chunk:
            return False
        return is_near and (behind >= 0 or each.attn_type != AttentionType.DECODER)

    def check(self, requests, new, inputs, outputs, drafts=None):
        """`drafts` has each request's tokens that are not committed, by default the new ones among those."""
        drafts = drafts or [[token for token in tokens if token.ancestors is not None] for tokens in new]
        for each, (q, k, v), out in zip(self.layers, inputs, outputs, strict=True):
            rows = iter(range(len(q)))
            for request, queries, nodes in zip(requests, new, drafts, strict=True):
                own = [next(rows) for _ in queries]
                for row, token in zip(own, queries, strict=True):
                    token.keys[each] = self.stored(each, k[row], v[row])
                tokens = [token for token in request.tokens + nodes if each in token.keys]
                want, _ = attend(
                    q[own].unflatten(1, (each.tp_q_head_num, -1)).cpu(),
                    *(torch.stack([token.keys[each][side] for token in tokens]) for side in (0, 1)),
                    mask=torch.tensor([[self.sees(each, request, query, key) for key in tokens] for query in queries]),
                    soft_cap=each.logit_cap,
                    sinks=None if each.sinks is None else each.sinks.cpu(),
                    temperature_length=max(each.xai_temperature_len, 0),
                )
                assert_rows_close(out[own].view(want.shape).cpu(), want, BF16)


def _captured(body):
    body()
    if DEVICE == "cpu":
        return body
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = body()
    return lambda: graph.replay() or outputs
