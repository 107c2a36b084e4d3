"""What the door refuses, it names."""

import importlib
import pkgutil

import pytest
import torch
from flashinfer_calls import (
    CALLS,
    decode,
    draw,
    mixed,
    name_of,
    one_level,
    paged,
    ragged,
    single_decode,
    single_prefill,
    sink,
    verify,
    workspace,
)

from cases import E4M3, over
from rapt.compat import flashinfer

PREFILL = (
    "prefix_len_ptr token_pos_in_items_ptr token_pos_in_items_len max_item_len_ptr seq_lens_q "
    "max_token_per_sequence max_sequence_kv kv_cache_sf"
)
UNSUPPORTED = [
    (single_prefill, "scale_q scale_k scale_v kv_cache_sf"),
    (decode, "block_tables window_right skip_softmax_threshold_scale_factor kv_cache_sf"),
    (paged, f"{PREFILL} block_tables skip_softmax_threshold_scale_factor use_fp16_softmax uses_spcompress"),
    (ragged, f"{PREFILL} seq_lens v_indptr o_indptr o_scale"),
    (mixed, "kv_cache_sf"),
]
each_wrapper = pytest.mark.parametrize("call", [decode, paged, ragged, mixed], ids=name_of)


@pytest.mark.parametrize(("call", "names"), UNSUPPORTED, ids=[call.name for call, _ in UNSUPPORTED])
def test_unsupported_arguments(call, names, device):
    problem = draw(call, device)
    for name in names.split():
        with pytest.raises(ValueError, match=f"does not support {name}:"):
            call(problem, **{name: 1})


@pytest.mark.parametrize(
    ("call", "name"),
    [(decode, "jit_args"), *((call, name) for call in (paged, ragged) for name in ("jit_args", "jit_kwargs"))],
    ids=name_of,
)
def test_user_compiled_variants(call, name):
    with pytest.raises(ValueError, match=name):
        call.new("cpu", **{name: []})


# For each step, the keywords that are off or hints, and those that ask for a feature.
LATER_KEYWORDS = {
    "decode": (
        decode,
        ({"jit_kwargs": None, "batch_invariant": False}, {"jit_kwargs": {"a": 1}}),
        ({"is_causal": False, "has_sinks": False, "use_token_head_sf": False}, {"v_sf_swizzled": True}),
        ({"skip_softmax_threshold_scale_factor": 0.0}, {}),
    ),
    "paged": (
        paged,
        ({"variant_owns_mask": False, "max_total_num_rows": None}, {"variant_owns_mask": True}),
        ({"uniform_q_len": 4, "v_sf_swizzled": False}, {"use_token_head_sf": True}),
        ({"lse_base": "log2", "use_fp16_softmax": False, "uses_spcompress": False}, {"uses_spcompress": True}),
    ),
    "ragged": (
        ragged,
        ({"batch_invariant": False}, {"variant_owns_mask": True}),
        ({"qo_indptr_cpu": torch.zeros(5), "kv_indptr_cpu": None}, {"use_token_head_sf": True}),
        ({"lse_layout": "NH"}, {}),
    ),
}


@over(LATER_KEYWORDS, "call, of_constructor, of_plan, of_run")
def test_later_keywords_may_be_off_and_are_otherwise_refused_by_name(call, of_constructor, of_plan, of_run):
    problem = draw(call, "cpu")

    def run(new, plan, run):
        return call.plan(call.new("cpu", **new), problem, **plan).run(*call.operands(problem), return_lse=True, **run)

    off, on = zip(of_constructor, of_plan, of_run, strict=True)
    verify(problem, run(*off))
    for step, features in enumerate(on):
        for name, value in features.items():
            with pytest.raises(ValueError, match=f"does not support {name}:"):
                run(*off[:step], {name: value}, *off[step + 1 :])
        with pytest.raises(TypeError, match="'casual'"):
            run(*off[:step], {"casual": True}, *off[step + 1 :])


@pytest.mark.parametrize("call", [decode, paged, ragged], ids=name_of)
def test_extra_arguments_of_run(call, device):
    problem = draw(call, device)
    with pytest.raises(ValueError, match=r"\*args"):
        call.planned(problem).run(*call.operands(problem), torch.ones(6))


@pytest.mark.parametrize(
    ("call", "name"),
    [(call, name) for call in CALLS for name in ("kv_layout", "pos_encoding_mode") if name in call.parameters],
    ids=name_of,
)
def test_unknown_layout_or_encoding(call, name):
    with pytest.raises(KeyError, match=name):
        call(draw(call, "cpu"), **{name: "DHN"})


@pytest.mark.parametrize("name", ["q_data_type", "kv_data_type", "o_data_type"])
def test_unknown_type(name):
    with pytest.raises(ValueError, match=name):
        paged(draw(paged, "cpu"), **{name: "float17"})


@each_wrapper
def test_operands_that_differ_from_the_plan(call, device):
    problem = draw(call, device, index_place="host")
    wrapper, (q, *cache) = call.planned(problem), call.operands(problem)
    out, lse = problem.new_result()
    for wrong_q in (q[:-1], torch.cat([q, q]), q.bfloat16(), q[:, :2]):
        with pytest.raises(ValueError, match=r"^q\b"):
            wrapper.run(wrong_q, *cache)
    for name, wrong in (("out", out.bfloat16()), ("out", out[:, :2]), ("lse", lse.half()), ("lse", lse[:, :2])):
        with pytest.raises(ValueError, match=rf"^{name}\b"):
            wrapper.run(q, *cache, **{name: wrong})
    with pytest.raises(ValueError, match=r"^[kv]\b"):
        wrapper.run(*call.operands(draw(call, device, kv_dtype=E4M3)))
    verify(problem, wrapper.run(q, *cache))


def test_data_type_alone_plans_for_fp16_queries():
    with pytest.raises((ValueError, TypeError), match="float16"):
        decode(draw(decode, "cpu", dtype=torch.bfloat16), data_type=torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "name"),
    [(decode, "window_left"), (decode, "q_len_per_req"), (paged, "window_left"), (mixed, "logits_soft_cap")],
    ids=name_of,
)
def test_options_of_run_that_were_not_planned(call, name, device):
    problem = draw(call, device)
    with pytest.raises(ValueError, match=name):
        call.planned(problem).run(*call.operands(problem), **{name: 4})


@pytest.mark.parametrize(("name", "value"), [("window_left", 4), ("pos_encoding_mode", "ALIBI")])
def test_sink_wrapper_options_that_were_not_planned(name, value):
    problem = draw(sink, "cpu")
    with pytest.raises(ValueError, match=name):
        sink.plan(sink.new("cpu", **{name: value}), problem).run(*sink.operands(problem))


@pytest.mark.parametrize("call", [decode, paged, ragged, mixed, sink, one_level], ids=name_of)
def test_run_without_a_good_plan(call):
    problem, wrapper = draw(call, "cpu"), call.new("cpu")
    with pytest.raises(RuntimeError, match="call plan first"):
        wrapper.run(*call.operands(problem))
    call.plan(wrapper, problem)
    problem.heads = 5
    with pytest.raises(ValueError, match="heads"):
        call.plan(wrapper, problem)
    with pytest.raises(RuntimeError, match="call plan first"):
        wrapper.run(*call.operands(problem))


@pytest.mark.parametrize("call", [decode, paged, ragged], ids=name_of)
def test_a_refused_option_leaves_no_plan_either(call):
    problem, wrapper = draw(call, "cpu"), call.new("cpu")
    call.plan(wrapper, problem)
    with pytest.raises(TypeError, match="unheard_of"):
        call.plan(wrapper, problem, unheard_of=1)
    with pytest.raises(RuntimeError, match="call plan first"):
        wrapper.run(*call.operands(problem))


def test_unaligned_workspace(device):
    with pytest.raises(ValueError, match="16"):
        decode.plan(decode.wrapper(workspace(device)[1:]), draw(decode, device))


def test_single_mask_of_the_wrong_shape(device):
    with pytest.raises(ValueError, match=r"custom_mask must have the shape \[21, 77\]"):
        single_prefill(draw(single_prefill, device), custom_mask=torch.ones(77, 21, dtype=torch.bool, device=device))


def test_single_decode_with_a_batch_of_queries():
    problem = draw(single_decode, "cpu")
    with pytest.raises(ValueError, match=r"^q\b"):
        flashinfer.single_decode_with_kv_cache(problem.q, problem.k, problem.v)


def test_every_public_module_names_what_it_lacks():
    names = [module.name for module in pkgutil.walk_packages(flashinfer.__path__, f"{flashinfer.__name__}.")]
    for module in (flashinfer, *(importlib.import_module(name) for name in names if "._" not in name)):
        assert all(hasattr(module, name) for name in module.__all__)
        with pytest.raises(AttributeError, match=r"Rapt's FlashInfer door does not have flashinfer\.[\w.]*rmsnorm$"):
            _ = module.rmsnorm
