"""FlashInfer's MLA wrapper."""

import inspect

import pytest
import torch
from flashinfer_calls import verify, workspace

from cases import E4M3, E5M2, Case, Problem, Result, captured, over, poisoned, uneven
from rapt.compat import flashinfer
from rapt.compat.flashinfer.mla import BatchMLAPagedAttentionWrapper
from reference import assert_lse_close, assert_rows_close, assert_same_bits, attend, bits_of
from traces import new_buffer, read_slices

# The scale is that of the heads before absorption, and not the default for 576 channels.
MLA = Case(
    q_lengths=(1, 4, 2, 0, 3),
    key_lengths=(700, 2, 0, 64, 129),
    kv_heads=1,
    group=16,
    dim=576,
    tail_dim=64,
    v_dim=512,
    v_place="in k",
    page_size=64,
    padding_rows=0,
    causal=True,
    scale=192**-0.5,
)
FP8 = MLA.but(kv_dtype=E4M3)
BUFFER_SIZES = {"qo_indptr": 6, "kv_indptr": 6, "kv_indices": 80, "kv_len_arr": 5}


def plan(wrapper, problem: Problem, **options):
    case, keys = problem.case, problem.keys
    batch = (problem.queries, keys.indptr, keys.indices, keys.lengths)
    sizes = (problem.heads, problem.v_dim, case.tail_dim, case.page_size)
    wrapper.plan(*batch, *sizes, case.causal, case.scale, case.dtype, case.kv_dtype or case.dtype, **options)
    return wrapper


def planned(problem: Problem, **options):
    return plan(BatchMLAPagedAttentionWrapper(workspace(problem.device, 16 << 20)), problem, **options)


def operands(problem: Problem) -> list[torch.Tensor]:
    q_pe = problem.run_options.get("q_tail", problem.q[..., :0])
    kpe = problem.run_options.get("k_tail", problem.k[..., :0])
    return [problem.q, q_pe, problem.k[:, :, 0], kpe[:, :, 0]]


def run(problem: Problem, **options):
    return planned(problem).run(*operands(problem), **options)


def graph_buffers(device):
    return {name: poisoned((size,), torch.int32, device) for name, size in BUFFER_SIZES.items()}


@over(
    {
        "constructor": (
            flashinfer.BatchMLAPagedAttentionWrapper.__init__,
            "float_workspace_buffer use_cuda_graph qo_indptr kv_indptr kv_indices kv_len_arr backend options",
        ),
        "plan": (
            flashinfer.mla.BatchMLAPagedAttentionWrapper.plan,
            """qo_indptr kv_indptr kv_indices kv_len_arr num_heads head_dim_ckv head_dim_kpe page_size causal sm_scale
            q_data_type kv_data_type use_profiler metadata cum_seq_lens_q block_tables seq_lens output_dtype options""",
        ),
        "run": (
            flashinfer.mla.BatchMLAPagedAttentionWrapper.run,
            """q_nope q_pe ckv_cache kpe_cache out lse return_lse profiler_buffer kv_len page_table
            return_lse_base_on_e o_scale query kv_cache ckv_scale ckv_scale_arr kpe_scale q_scale sinks
            skip_softmax_threshold_scale_factor bmm1_scale bmm2_scale""",
        ),
    },
    "method, names",
)
def test_parameters_have_their_names(method, names):
    assert list(inspect.signature(method).parameters) == ["self", *names.split()]


@over(
    {
        "1 to 4 tokens": MLA,
        "not causal": MLA.but(causal=False),
        "a prefill chunk": MLA.but(q_lengths=(70, 1, 1, 64, 1)),
        "5 heads": MLA.but(group=5),
        "128 heads": MLA.but(group=128),
        "float16": MLA.but(dtype=torch.float16),
        "pages of 1": MLA.but(page_size=1),
        "pages of 5": MLA.but(page_size=5),
        "no positional channels": MLA.but(dim=512, tail_dim=0),
        "256 + 32 channels": MLA.but(dim=288, v_dim=256, tail_dim=32),
        "strided": MLA.but(views="strided"),
        "int64 indices on the host": MLA.but(index_place="host", index_dtype=torch.int64),
        "one request between empty ones": MLA.but(q_lengths=(1, 1, 1), key_lengths=(0, 17, 0)),
        "300 requests": MLA.but(q_lengths=(1, 2, 0) * 100, key_lengths=uneven(300, 150), group=2, page_size=16),
    }
)
def test_shapes_and_types(device, case):
    problem = Problem(case, device)
    verify(problem, run(problem, return_lse=True))


def test_no_pages_at_all(device):
    problem = Problem(MLA.but(q_lengths=(1,) * 16, key_lengths=(0,) * 16), device)
    problem.keys.indptr.zero_()
    problem.keys.indices = problem.keys.indices[:0]
    q_nope, q_pe, ckv, kpe = operands(problem)
    verify(problem, planned(problem).run(q_nope, q_pe, ckv[:0], kpe[:0], return_lse=True))


def test_the_lse_is_in_base_e_only_when_asked(device):
    problem = Problem(MLA, device)
    wrapper = planned(problem)
    problem.verify(Result(*wrapper.run(*operands(problem), return_lse=True, return_lse_base_on_e=True)))
    verify(problem, wrapper.run(*operands(problem), return_lse=True))


def test_results_are_written_in_place(device):
    problem = Problem(MLA, device)
    out, lse = problem.new_result()
    assert run(problem, out=out, lse=lse) is out
    verify(problem, (out, lse))
    returned = run(problem, out=out, lse=lse, return_lse=True)
    assert returned[0] is out and returned[1] is lse


def test_slices_of_whole_tensors_and_a_head_major_q_give_the_same_bits(device):
    problem = Problem(MLA, device)
    q_nope, q_pe, ckv, kpe = operands(problem)
    q = torch.cat([q_nope, q_pe], dim=-1).transpose(0, 1).contiguous().transpose(0, 1)
    cache = torch.cat([ckv, kpe], dim=-1)
    result = planned(problem).run(*q.split(512, -1), *cache.split(512, -1), return_lse=True)
    verify(problem, result)
    for got, want in zip(result, run(problem, return_lse=True), strict=True):
        assert_same_bits(got, want)


def test_one_wrapper_serves_one_batch_after_another(device):
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device), backend="fa3")
    for case in (MLA, MLA.but(q_lengths=(2,), key_lengths=(900,), scale=0.02), MLA.but(group=3, causal=False), MLA):
        problem = Problem(case, device)
        verify(problem, plan(wrapper, problem).run(*operands(problem), return_lse=True))


@pytest.mark.parametrize("ckv_scale, kpe_scale", [(0.5, 0.5), (0.5, 2.0), (0.7, 0.3)])
@pytest.mark.parametrize("dtype, kv_dtype", [(torch.bfloat16, E4M3), (torch.float16, E5M2)], ids=str)
def test_scales_of_an_fp8_cache(device, dtype, kv_dtype, ckv_scale, kpe_scale):
    problem = Problem(MLA.but(q_lengths=(3,), key_lengths=(128,), dtype=dtype, kv_dtype=kv_dtype), device)
    q_nope, q_pe, ckv, kpe = operands(problem)
    pages = problem.keys.indices[:2]
    k = torch.cat([ckv.double()[pages] * ckv_scale, kpe.double()[pages] * kpe_scale], dim=-1).view(128, 1, 576)
    want_out, want_lse = attend(torch.cat([q_nope, q_pe], dim=-1), k, k[..., :512], causal=True, scale=MLA.scale)
    untouched = q_pe.clone()
    out, lse = run(problem, return_lse=True, return_lse_base_on_e=True, ckv_scale=ckv_scale, kpe_scale=kpe_scale)
    assert_rows_close(out, want_out, dtype)
    assert_lse_close(lse, want_lse, dtype)
    assert_same_bits(q_pe, untouched)


@pytest.mark.parametrize("ckv_scale, kpe_scale", [(2.0**-10, 1.0), (1.0, 2.0**-10)])
def test_unequal_scales_do_not_overflow_float16(device, ckv_scale, kpe_scale):
    """The two large channels cancel in every logit."""
    problem = Problem(FP8.but(q_lengths=(2,), key_lengths=(128,), dtype=torch.float16), device)
    q_nope, q_pe, ckv, kpe = operands(problem)
    q_pe[..., :2] = 100
    bits_of(kpe)[..., :2] = bits_of(torch.tensor([1.0, -1.0], device=device).to(E4M3))
    pages = problem.keys.indices[:2]
    k = torch.cat([ckv.double()[pages] * ckv_scale, kpe.double()[pages] * kpe_scale], dim=-1).view(128, 1, 576)
    want, _ = attend(torch.cat([q_nope, q_pe], dim=-1), k, k[..., :512], causal=True, scale=MLA.scale)
    assert_rows_close(run(problem, ckv_scale=ckv_scale, kpe_scale=kpe_scale), want, torch.float16)


@pytest.mark.parametrize("graph_mode", [False, True])
def test_kv_indptr_may_be_longer_than_the_batch(device, graph_mode):
    problem = Problem(MLA, device)
    problem.keys.indptr = torch.nn.functional.pad(problem.keys.indptr, (0, 2), value=1000)
    buffers = graph_buffers(device) | {"kv_indptr": poisoned((8,), torch.int32, device)}
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device), graph_mode, **buffers)
    verify(problem, plan(wrapper, problem).run(*operands(problem), return_lse=True))


def test_later_keywords_may_be_off_and_are_otherwise_refused_by_name():
    problem = Problem(MLA, "cpu")
    wrapper = BatchMLAPagedAttentionWrapper(workspace("cpu"), fp8q_backend="auto")
    plan(wrapper, problem, lse_mode="base2", output_dtype=MLA.dtype, output_scale="none", use_sinks=False, max_q_len=4)
    verify(problem, wrapper.run(*operands(problem), return_lse=True, sinks=None, bmm1_scale=None))
    with pytest.raises(ValueError, match="does not support skip_softmax_threshold_scale_factor:"):
        wrapper.run(*operands(problem), skip_softmax_threshold_scale_factor=0.5)
    for name, value in {"output_scale": "per-tensor", "skip_softmax": True}.items():
        with pytest.raises(ValueError, match=f"does not support {name}:"):
            plan(wrapper, problem, **{name: value})


@pytest.mark.parametrize("key_form", [MLA.key_form, "table"])
def test_metadata_whole_tensors_and_sinks(device, key_form):
    problem = Problem(MLA.but(key_form=key_form, tail_dim=0, sinks=torch.float32, out_dtype=torch.float32), device)
    queries, keys, wrapper = problem.queries, problem.keys, BatchMLAPagedAttentionWrapper(workspace(device))
    if key_form == "table":
        metadata = flashinfer.MLAPlanMetadata.dense(queries, keys.table, keys.lengths)
    else:
        metadata = flashinfer.MLAPlanMetadata.csr(queries, keys.indptr, keys.indices, keys.lengths)
    sizes = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 64}
    types = {"q_data_type": MLA.dtype, "kv_data_type": MLA.dtype, "output_dtype": torch.float32}
    wrapper.plan(metadata=metadata, **sizes, **types, causal=True, sm_scale=MLA.scale, use_sinks=True)
    sinks = problem.run_options["sinks"]
    verify(problem, wrapper.run(query=problem.q, kv_cache=problem.k[:, :, 0], sinks=sinks, return_lse=True))
    with pytest.raises(ValueError, match="either query or its two parts"):
        wrapper.run(problem.q, query=problem.q, kv_cache=problem.k[:, :, 0])
    with pytest.raises(ValueError, match="metadata or its fields"):
        wrapper.plan(queries, metadata=metadata, **sizes, **types, causal=True, sm_scale=1.0)
    with pytest.raises(TypeError, match="plan needs causal"):
        wrapper.plan(metadata=metadata, **sizes, **types)


def test_metadata_in_both_forms(device):
    pages, table = (Problem(MLA.but(key_form=form, tail_dim=0), device) for form in (MLA.key_form, "table"))
    csr = (pages.queries, pages.keys.indptr, pages.keys.indices, pages.keys.lengths)
    dense = {"cum_seq_lens_q": table.queries, "block_tables": table.keys.table, "seq_lens": table.keys.lengths}
    wrapper = BatchMLAPagedAttentionWrapper(workspace(device))
    sizes = {"num_heads": 16, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 64}
    types = {"q_data_type": MLA.dtype, "kv_data_type": MLA.dtype}
    metadata = flashinfer.MLAPlanMetadata.dual(*csr, **dense)
    wrapper.plan(metadata=metadata, **sizes, **types, causal=True, sm_scale=MLA.scale)
    verify(pages, wrapper.run(query=pages.q, kv_cache=pages.k[:, :, 0], return_lse=True))


@pytest.mark.parametrize("as_scale", [float, torch.tensor], ids=["floats", "tensors"])
def test_scales_of_the_two_products_replace_all_others(device, as_scale):
    problem = Problem(FP8.but(kv_scales="float"), device)
    options, (q_nope, q_pe, ckv, kpe) = problem.run_options, operands(problem)
    with torch.device(device):
        scales = {"bmm1_scale": as_scale(MLA.scale * options["k_scale"]), "bmm2_scale": as_scale(options["v_scale"])}
    verify(problem, planned(problem).run(query=(q_nope, q_pe), kv_cache=(ckv, kpe), **scales, return_lse=True))
    with pytest.raises(ValueError, match="come together"):
        run(problem, **scales, ckv_scale=1.0)


def test_the_scale_of_fp8_queries(device):
    problem = Problem(FP8.but(dtype=E4M3, out_dtype=torch.bfloat16), device)
    out, lse = run(problem, ckv_scale=0.25, kpe_scale=0.25, q_scale=torch.tensor([4.0]), return_lse=True)
    verify(problem, (out * 4, lse))


def test_a_scale_applies_once_to_values(device):
    problem = Problem(FP8.but(q_lengths=(1,), key_lengths=(1,)), device)
    problem.k = torch.full(problem.k.shape, 2.0, device=device).to(E4M3)
    assert (run(problem, ckv_scale=0.5, kpe_scale=0.5) == 1).all()


@pytest.mark.parametrize("index_place", ["device", "host"])
def test_a_graph_follows_later_plans(device, index_place):
    """The CPU has no graphs, so there a replay is another call."""
    steps = [MLA, MLA.but(q_lengths=(0, 1, 7, 1, 1), key_lengths=(9, 0, 65, 3000, 1), seed=1), MLA.but(seed=2)]
    problems = [Problem(case.but(index_place=index_place), device) for case in steps]
    buffers = graph_buffers(device)
    wrapper = plan(BatchMLAPagedAttentionWrapper(workspace(device, 16 << 20), True, **buffers), problems[0])
    fixed = [poisoned(tensor.shape, tensor.dtype, device) for tensor in operands(problems[1])]
    result = problems[1].new_result()

    def call():
        wrapper.run(*fixed, *result)

    call()
    replay = captured(call).replay if device == "cuda" else call
    for problem in problems:
        for held, tensor in zip(fixed, operands(problem), strict=True):
            held.fill_(torch.nan)[: len(tensor)] = tensor
        for part in result:
            bits_of(part).fill_(-1)
        plan(wrapper, problem)
        given = (problem.queries, problem.keys.indptr, problem.keys.indices, problem.keys.lengths)
        for buffer, tensor in zip(buffers.values(), given, strict=True):
            assert buffer[: len(tensor)].tolist() == tensor.tolist()
            tensor.fill_(-1)  # graph mode keeps nothing of the caller's but the buffers
        replay()
        verify(problem, result)


@pytest.mark.parametrize("name", BUFFER_SIZES)
def test_graph_mode_needs_each_buffer_large_enough(name):
    buffers = graph_buffers("cpu")
    with pytest.raises(ValueError, match=f"needs {name}$"):
        BatchMLAPagedAttentionWrapper(workspace("cpu"), True, **buffers | {name: None})
    wrapper = BatchMLAPagedAttentionWrapper(workspace("cpu"), True, **buffers | {name: buffers[name][:4]})
    with pytest.raises(ValueError, match=f"^{name} has the shape"):
        plan(wrapper, Problem(MLA, "cpu"))


@pytest.mark.parametrize("name", ["kv_len", "page_table", "o_scale", "ckv_scale_arr"])
def test_arguments_of_run_are_refused_by_name(name):
    with pytest.raises(ValueError, match=f"does not support {name}:"):
        run(Problem(FP8, "cpu"), kpe_scale=1.0, **{name: torch.ones(5)})


def test_the_profiler(device, tmp_path):
    problem, buffer = Problem(MLA, device), new_buffer(device)
    wrapper = planned(problem, use_profiler=True)
    with pytest.raises(ValueError, match="needs a profiler_buffer"):
        wrapper.run(*operands(problem))
    verify(problem, wrapper.run(*operands(problem), profiler_buffer=buffer))
    flashinfer.profiler.export_to_perfetto_trace(buffer, ["long", "short", "merge"], tmp_path / "trace")
    assert {piece.name for piece in read_slices(tmp_path / "trace")} - {"merge"} == {"long", "short"}


@over(
    {
        "ckv_scale for 16 bits": (MLA, {"ckv_scale": 0.5}, "^ckv_scale needs an FP8 cache"),
        "kpe_scale for 16 bits": (MLA, {"kpe_scale": 0.5}, "^kpe_scale needs an FP8 cache"),
        "no ckv_scale": (FP8, {"kpe_scale": 0.5}, "ckv_scale .* not None and 0.5"),
        "no kpe_scale": (FP8, {"ckv_scale": 0.5}, "kpe_scale, not 0.5 and None"),
        "a ckv_scale of 0": (FP8, {"ckv_scale": 0.0, "kpe_scale": 0.5}, "nonzero ckv_scale"),
    },
    "case, scales, message",
)
def test_scales_must_suit_the_cache(case, scales, message):
    with pytest.raises(ValueError, match=message):
        run(Problem(case, "cpu"), **scales)


@over(
    {
        "rows": ({"q_lengths": (1, 1, 1, 1, 1)}, "10 rows that were planned"),
        "type": ({"dtype": torch.float16}, "dtype"),
        "heads": ({"group": 8}, "query heads"),
        "page size": ({"page_size": 32}, "slots"),
        "no tail": ({"dim": 512, "tail_dim": 0}, "^q: .*576"),
    },
    "change, message",
)
def test_tensors_must_suit_the_plan(change, message):
    with pytest.raises(ValueError, match=message):
        planned(Problem(MLA, "cpu")).run(*operands(Problem(MLA.but(**change), "cpu")))


def test_run_without_a_plan():
    with pytest.raises(RuntimeError, match="call plan first"):
        BatchMLAPagedAttentionWrapper(workspace("cpu")).run(*operands(Problem(MLA, "cpu")))
