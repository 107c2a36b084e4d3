"""Each argument that shapes a result, through each call that has it."""

import dataclasses

import pytest
import torch
from flashinfer_calls import CALLS, decode, draw, mixed, name_of, one_level, paged, ragged, single_prefill, verify

import rapt
from cases import E4M3, E5M2
from rapt.compat import flashinfer

ALIBI = {"alibi_slopes": torch.float32, "alibi_by_row": True}
SLOPES_OF_SIX_HEADS = 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3])


def drawn(name):
    return lambda problem: problem.run_options[name]


def mask_data(problem):
    return problem.batch_options["mask"].data


@dataclasses.dataclass
class Feature:
    name: str
    arguments: dict  # a function stands for its value on the problem
    case: dict = dataclasses.field(default_factory=dict)


def fp8(name, dtype, **arguments):
    scales = {"k_scale": drawn("k_scale"), "v_scale": drawn("v_scale")}
    return Feature(name, arguments | scales, {"kv_dtype": dtype, "kv_scales": "float"})


FEATURES = [
    Feature("defaults", {}),
    Feature("causal", {"causal": True}, {"causal": True}),
    Feature("window", {"window_left": 11}, {"window_left": 11}),
    Feature("window of 0", {"window_left": 0}, {"window_left": 0}),
    Feature("causal window", {"causal": True, "window_left": 5}, {"causal": True, "window_left": 5}),
    Feature("scale", {"sm_scale": 0.05}, {"scale": 0.05}),
    Feature("scale of 0", {"sm_scale": 0.0}, {"scale": 0.0}),
    Feature("q_scale", {"q_scale": 0.5}, {"scale": 0.5 / 8}),
    Feature("q_scale and scale", {"q_scale": 0.25, "sm_scale": 0.2}, {"scale": 0.05}),
    Feature("q_scale and scale of 0", {"q_scale": 0.25, "sm_scale": 0.0}, {"scale": 0.0}),
    Feature("cap", {"logits_soft_cap": 1.5}, {"soft_cap": 1.5}),
    Feature("cap of 0", {"logits_soft_cap": 0.0}),
    Feature("rope", {"pos_encoding_mode": "ROPE_LLAMA"}, {"rope": rapt.Rope(1e4, 1)}),
    Feature(
        "rope options",
        {"pos_encoding_mode": "ROPE_LLAMA", "rope_scale": 4.0, "rope_theta": 100.0},
        {"rope": rapt.Rope(100, 4)},
    ),
    Feature("alibi", {"pos_encoding_mode": "ALIBI"}, ALIBI),
    Feature("capped alibi", {"pos_encoding_mode": "ALIBI", "logits_soft_cap": 4.0}, ALIBI | {"soft_cap": 4.0}),
    Feature("sinks", {"sinks": lambda problem: problem.run_options["sinks"].contiguous()}, {"sinks": torch.float32}),
    Feature("kv scales", {"k_scale": drawn("k_scale"), "v_scale": drawn("v_scale")}, {"kv_scales": "float"}),
    Feature("tensor scales", {"k_scale": drawn("k_scale"), "v_scale": drawn("v_scale")}, {"kv_scales": "head"}),
    fp8("e4m3", E4M3, kv_data_type=E4M3),
    fp8("e5m2", E5M2, kv_data_type="float8_e5m2"),
    Feature("unscaled e4m3", {"kv_data_type": E4M3}, {"kv_dtype": E4M3}),
    Feature("data_type is the cache's", {"data_type": E4M3}, {"kv_dtype": E4M3}),
    Feature("data_type for both", {"data_type": "bfloat16", "q_data_type": None}, {"dtype": torch.bfloat16}),
    Feature("bf16", {"q_data_type": "bfloat16", "kv_data_type": torch.bfloat16}, {"dtype": torch.bfloat16}),
    Feature("o_data_type", {"o_data_type": "float32"}, {"out_dtype": torch.float32}),
    Feature("o_dtype", {"o_dtype": torch.float32}, {"out_dtype": torch.float32}),
    Feature("HND", {"kv_layout": "HND"}, {"layout": "HND"}),
    Feature("strided", {}, {"views": "strided"}),
    Feature("host indices", {"q_data_type": torch.float16}, {"index_place": "host"}),
    Feature("int64 indices", {"q_data_type": torch.float16}, {"index_dtype": torch.int64}),
    Feature("mask", {"custom_mask": mask_data}, {"mask": "bool"}),
    Feature("packed mask", {"packed_custom_mask": mask_data}, {"mask": "bits"}),
    Feature(
        "packed mask wins",
        {"packed_custom_mask": mask_data, "custom_mask": torch.zeros(1, dtype=torch.bool)},
        {"mask": "bits"},
    ),
    Feature(
        "mask replaces causal, not the window",
        {"custom_mask": mask_data, "causal": True, "window_left": 25},
        {"mask": "bool", "window_left": 25},
    ),
    *(Feature(name, {name: True}) for name in ("use_tensor_cores", "use_fp16_qk_reduction", "enable_pdl")),
    Feature("non_blocking", {"non_blocking": False}),
    Feature("backend", {"backend": "fa2"}),
]


def verify_feature(call, feature, device):
    problem = draw(call, device, **feature.case)
    if problem.case.alibi_slopes:
        problem.run_options["alibi_slopes"].copy_(SLOPES_OF_SIX_HEADS)  # the reference reads this tensor
    arguments = {name: value(problem) if callable(value) else value for name, value in feature.arguments.items()}
    lse = {"return_lse": True} if "return_lse" in call.parameters else {}
    verify(problem, call(problem, **arguments, **lse))


@pytest.mark.parametrize(
    ("call", "feature"),
    [(call, feature) for call in CALLS for feature in FEATURES if set(feature.arguments) <= call.parameters],
    ids=name_of,
)
def test_argument_is_honoured(call, feature, device):
    verify_feature(call, feature, device)


@pytest.mark.parametrize("call", CALLS[:2], ids=name_of)
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_single_calls_take_types_from_their_tensors(call, dtype, device):
    feature = fp8("", dtype)
    feature.case["dtype"] = torch.bfloat16
    verify_feature(call, feature, device)


@pytest.mark.parametrize("call", [call for call in CALLS if call is not mixed], ids=name_of)
def test_result_is_the_output_alone_by_default(call, device):
    assert isinstance(call(draw(call, device)), torch.Tensor)


def test_single_prefill_with_lse_preset_and_a_2d_mask(device):
    problem = draw(single_prefill, device, mask="bool", layout="HND")
    mask = mask_data(problem).view(21, 77).t().contiguous().t()
    out, lse = flashinfer.single_prefill_with_kv_cache_return_lse(
        problem.q, problem.k, problem.v, custom_mask=mask, kv_layout="HND"
    )
    verify(problem, (out, lse))


@pytest.mark.parametrize("call", [single_prefill, paged, ragged, mixed], ids=name_of)
def test_v_with_a_size_of_its_own(call, device):
    problem = draw(call, device, dim=192, v_dim=128)
    verify(problem, call(problem, **{"head_dim_vo": 128} if call in (paged, ragged) else {}))


@pytest.mark.parametrize("call", [decode, paged, mixed, one_level], ids=name_of)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("v_place", ["apart", "combined"])
@pytest.mark.parametrize(("page_size", "slot_axis"), [(5, True), (1, True), (1, False)])
def test_forms_of_cache(call, layout, v_place, page_size, slot_axis, device):
    problem = draw(call, device, layout=layout, v_place=v_place, page_size=page_size, slot_axis=slot_axis)
    verify(problem, call(problem, kv_layout=layout))


def test_several_queries_per_decode_request_are_causal(device):
    problem = draw(decode, device, q_lengths=(3, 3, 3, 3))
    wrapper = decode.planned(problem, q_len_per_req=3)
    verify(problem, wrapper.run(*decode.operands(problem), q_len_per_req=3, window_left=-1, return_lse=True))


@pytest.mark.parametrize(("call", "mask"), [(decode, None), (paged, None), (paged, "bool")], ids=name_of)
def test_seq_lens_overrides_the_pages_lengths(call, mask, device):
    problem = draw(call, device, key_form="page list", mask=mask)
    problem.keys.last_page_lengths = problem.index([16] * 4)
    verify(problem, call(problem, seq_lens=problem.keys.lengths, **{"custom_mask": mask_data(problem)} if mask else {}))


@pytest.mark.parametrize(("mask", "name"), [("bool", "custom_mask"), ("bits", "packed_custom_mask")])
@pytest.mark.parametrize("on_host", ["queries", "indptr", "last_page_lengths"])
def test_mask_offsets_from_mixed_devices_and_past_an_empty_request(mask, name, on_host, device):
    problem = draw(paged, device, key_lengths=(37, 0, 20, 5), mask=mask)
    owner = problem if on_host == "queries" else problem.keys
    setattr(owner, on_host, getattr(owner, on_host).cpu())
    verify(problem, paged(problem, **{name: mask_data(problem)}))


def test_mixed_batch_defaults_to_bf16_and_takes_the_caps_value_from_run(device):
    problem = draw(mixed, device, dtype=torch.bfloat16, soft_cap=1.0)
    wrapper = mixed.new(device)
    wrapper.plan(*mixed.batch(problem), logits_soft_cap=30.0)
    out, lse = wrapper.run(*mixed.operands(problem), logits_soft_cap=1.0)
    verify(problem, (out, lse))
    verify(problem, wrapper.run(*mixed.operands(problem)), soft_cap=30.0)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (decode, ("NONE", 7, 2.0, "float16", None, None, None, 0.05)),
        (paged, (None, None, None, True, "NONE", False, 0.05, 7, 2.0)),
        (ragged, (None, None, None, True, "NONE", False, 7, 2.0, 0.05)),
        (one_level, (True, "NONE", False, 0.05, 7, 2.0)),
    ],
    ids=name_of,
)
def test_each_plan_has_its_own_order_of_options(call, options, device):
    problem, wrapper = draw(call, device, causal=True, window_left=7, soft_cap=2.0, scale=0.05), call.new(device)
    wrapper.plan(*call.batch(problem), *options)
    verify(problem, wrapper.run(*call.operands(problem)))
