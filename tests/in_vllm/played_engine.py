"""vLLM's configuration, layers, caches and metadata, set up as its model runner does. The test plays the scheduler."""

import json
import random
from collections import defaultdict
from itertools import accumulate

import torch
from cpu_platform import DEVICE
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.utils import record_kv_cache_layout
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.gpu import attn_utils

MOST_REQUESTS, MOST_TOKENS, LONGEST, PAGES = 16, 1024, 2048, 600
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": LONGEST}
DEEPSEEK = LLAMA | {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
SPARSE_DEEPSEEK = DEEPSEEK | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_topk": 200,
}


def configure(folder, model=LLAMA, **arguments):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model))
    usual = {
        "attention_backend": {"llama": "RAPT", "deepseek_v3": "RAPT_MLA", "deepseek_v32": "RAPT_MLA_SPARSE"}[
            model["model_type"]
        ],
        "dtype": "bfloat16",
        "block_size": 16,
        "max_num_seqs": MOST_REQUESTS,
        "max_num_batched_tokens": MOST_TOKENS,
        "num_gpu_blocks_override": PAGES,
        "enable_chunked_prefill": True,
    }
    return EngineArgs(model=str(folder), skip_tokenizer_init=True, **usual | arguments).create_engine_config()


def join_ranks(config, folder, rank):
    parallel = config.parallel_config
    with set_current_vllm_config(config):
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        init_distributed_environment(parallel.world_size, rank, f"file://{folder}/store", rank, backend)
        initialize_model_parallel(
            parallel.tensor_parallel_size, decode_context_model_parallel_size=parallel.decode_context_parallel_size
        )


def make_layers(config, layers, prefix="model"):
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.device(DEVICE):
        for number, layer in enumerate(layers):
            layer.make(config, f"{prefix}.layers.{number}.attn", layers)


class PlayedEngine:
    """Every page starts as NaN, and so is page 0, which stands in a table for those behind a window."""

    def __init__(self, folder, layers, layout="LBNHC", **arguments):
        self.config, self.layers = configure(folder, **arguments), layers
        make_layers(self.config, layers)
        with set_current_vllm_config(self.config):
            self._make_caches(layout)
        groups = self.cache_config.kv_cache_groups
        numbers = {"dtype": torch.int32, "device": DEVICE}
        # The same tensors serve every step, as CUDA graphs need.
        self.offsets, self.lengths = torch.zeros(MOST_REQUESTS + 1, **numbers), torch.zeros(MOST_REQUESTS, **numbers)
        self.tables = torch.zeros(len(groups), MOST_REQUESTS, LONGEST // 16, **numbers)
        self.slots = torch.zeros(len(groups), MOST_TOKENS, dtype=torch.int64, device=DEVICE)
        self.free_pages = random.Random(0).sample(range(1, PAGES), PAGES - 1)
        self.pages = [defaultdict(list) for _ in groups]
        self.computed = defaultdict(int)
        self.spans = defaultdict(list)  # by request, with the last position for an end

    def _make_caches(self, layout):
        config, device = self.config, torch.device(DEVICE)
        record_kv_cache_layout(config.cache_config, layout)
        specs = [attn_utils.get_kv_cache_layer_configs(config)]
        _, [self.cache_config] = plan_kv_cache(config, specs, [1 << 30], get_global_kv_cache_groups(config, specs))
        self.groups, self.graphs, sizes = attn_utils.init_attn_backend(self.cache_config, config, device)
        attn_utils.init_kv_cache(
            config.compilation_config.static_forward_context,
            self.cache_config,
            device,
            sizes,
            config,
            attn_groups=[group for groups in self.groups for group in groups],
            allocate=lambda size: torch.full((size,), -1, dtype=torch.int8, device=device),
        )

    def share_prefix(self, request, source, tokens):
        """A hit in the prefix cache."""
        self.computed[request] = tokens
        for pages, group in zip(self.pages, self.cache_config.kv_cache_groups, strict=True):
            pages[request] = pages[source][: tokens // _page_size(group)]
        for layer in self.layers:
            layer.history[request] = layer.history[source]

    def take_back(self, request, tokens):
        """Rejected drafts, whose keys stay in their slots."""
        self.computed[request] -= tokens

    def slot_of(self, pages, position, page_size):
        while len(pages) <= position // page_size:
            pages.append(self.free_pages.pop())
        return pages[position // page_size] * page_size + position % page_size

    def schedule(self, tokens):
        """Writes a step, of so many tokens by request, into the tensors. All after it is padding."""
        offsets = list(accumulate(tokens.values(), initial=0))
        self.offsets.copy_(torch.tensor(offsets + offsets[-1:] * (MOST_REQUESTS - len(tokens))))
        self.lengths.zero_()[: len(tokens)] = torch.tensor([self.computed[name] + tokens[name] for name in tokens])
        for layer in self.layers:
            layer.note_positions([self.computed[name] + nth for name, count in tokens.items() for nth in range(count)])
        self.slots.fill_(-1), self.tables.zero_()
        for index, group in enumerate(self.cache_config.kv_cache_groups):
            size, windows = _page_size(group), [self._layer(name).window for name in group.layer_names]
            for row, (name, count) in enumerate(tokens.items()):
                pages, first = self.pages[index][name], self.computed[name]
                slots = [self.slot_of(pages, position, size) for position in range(first, first + count)]
                self.slots[index, offsets[row] : offsets[row + 1]] = torch.tensor(slots)
                freed = 0 if None in windows else max(first - max(windows) + 1, 0) // size
                self.tables[index, row, freed : len(pages)] = torch.tensor(pages[freed:])

    def build(self, tokens, requests=None, rows=None, **settings):
        requests = requests or len(tokens)
        usual = {
            "num_tokens": rows or sum(tokens.values()),
            "query_start_loc_gpu": self.offsets[: requests + 1],
            "query_start_loc_cpu": self.offsets[: requests + 1].cpu(),
            "max_query_len": max(tokens.values()),
            "seq_lens": self.lengths,
            "seq_lens_cpu_upper_bound": self.lengths.cpu(),
            "max_seq_len": int(self.lengths.max()),
            "block_tables": self.tables[:, :requests],
            "slot_mappings": self.slots[:, : rows or sum(tokens.values())],
            "kv_cache_config": self.cache_config,
            "mm_req_doc_ranges": {row: self.spans[name] for row, name in enumerate(tokens)},
        }
        return attn_utils.build_attn_metadata(self.groups, requests, **usual | settings)

    def forward(self, metadata, rows, slots=None):
        slots = attn_utils.build_slot_mappings_by_layer(self.slots[:, : slots or rows], self.cache_config)
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            return [layer.call(rows) for layer in self.layers]

    def draw(self):
        for layer in self.layers:
            layer.draw(MOST_TOKENS)

    def verify(self, tokens, outputs, causal=True):
        flags = causal.tolist() if isinstance(causal, torch.Tensor) else [causal] * len(tokens)
        for layer, output in zip(self.layers, outputs, strict=True):
            for (name, count), end, flag in zip(tokens.items(), accumulate(tokens.values()), flags, strict=True):
                layer.spans = self.spans[name]
                layer.verify(name, self.computed[name], slice(end - count, end), output, bool(flag))
        for name, count in tokens.items():
            self.computed[name] += count

    def step(self, tokens, requests=None, rows=None, causal=True):
        """Runs every layer, with padding up to `requests` and `rows`, and checks it against the reference."""
        self.schedule(tokens)
        self.draw()
        real_rows = sum(tokens.values())
        outputs = self.forward(self.build(tokens, requests, causal=causal), rows or real_rows, real_rows)
        self.verify(tokens, outputs, causal)
        return outputs

    def _layer(self, name):
        return next(layer for layer in self.layers if layer.module.layer_name == name)


def _page_size(group):
    return next(iter(group.kv_cache_specs.values())).block_size
