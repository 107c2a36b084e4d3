"""Planning again, results in place, the old names and the wrapper with sinks."""

import pytest
import torch
from flashinfer_calls import decode, draw, mixed, name_of, paged, ragged, sink, verify, workspace
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import rapt
from cases import is_poisoned, poisoned

each_old_wrapper = pytest.mark.parametrize("call", [decode, paged, ragged], ids=name_of)
each_wrapper = pytest.mark.parametrize("call", [decode, paged, ragged, mixed], ids=name_of)


@each_wrapper
def test_each_plan_replaces_the_last(call, device):
    wrapper = call.new(device)
    steps = [
        ({}, {}),
        ({"q_lengths": (1, 1), "key_lengths": (300, 3), "scale": 0.03}, {"sm_scale": 0.03}),
        ({"page_size": 5, "soft_cap": 1.0}, {"logits_soft_cap": 1.0}),
        ({"group": 1, "dim": 128}, {}),
        ({"seed": 1}, {}),
    ]
    for changes, options in steps:
        problem = draw(call, device, **changes)
        verify(problem, call.plan(wrapper, problem, **options).run(*call.operands(problem)))


@pytest.mark.parametrize("call", [paged, ragged], ids=name_of)
def test_mask_and_visibility_do_not_outlive_their_plan(call, device):
    wrapper = call.new(device)
    for changes in ({"mask": "bool"}, {}, {"causal": True}, {"window_left": 3}, {"key_lengths": (5, 6, 7, 8)}):
        problem = draw(call, device, **changes)
        mask = problem.batch_options["mask"].data if "mask" in changes else None
        call.plan(wrapper, problem, custom_mask=mask, causal=problem.case.causal, window_left=problem.case.window_left)
        verify(problem, wrapper.run(*call.operands(problem)))


@each_old_wrapper
def test_the_attributes_that_vllm_compares_follow_the_plan(call, device):
    wrapper = call.new(device)
    for window_left, scale, cap in [(3, 0.03, 2.0), (-1, 0.5, 0.0)]:
        call.plan(wrapper, draw(call, device), window_left=window_left, sm_scale=scale, logits_soft_cap=cap)
        assert (wrapper._window_left, wrapper._sm_scale, wrapper._logits_soft_cap) == (window_left, scale, cap)
    assert wrapper.resolved_backend == "rapt"


@each_wrapper
def test_results_are_written_in_place(call, device):
    problem = draw(call, device)
    out, lse = problem.new_result()
    result = call.planned(problem).run(
        *call.operands(problem), out=out, lse=lse, **{} if call is mixed else {"return_lse": True}
    )
    assert result[0] is out and result[1] is lse
    verify(problem, (out, lse))


@each_old_wrapper
def test_lse_is_filled_even_if_not_returned(call, device):
    problem = draw(call, device)
    out, lse = problem.new_result()
    assert call.planned(problem).run(*call.operands(problem), out=out, lse=lse) is out
    verify(problem, (out, lse))


@each_old_wrapper
def test_options_of_run_do_not_last(call, device):
    problem = draw(call, device)
    wrapper = call.planned(problem)
    wrapper.run(*call.operands(problem), q_scale=3.0, k_scale=2.0, v_scale=2.0, return_lse=True)
    verify(problem, wrapper.run(*call.operands(problem)))


@each_old_wrapper
def test_old_names(call, device):
    problem = draw(call, device)
    wrapper = call.new(device)
    assert call.wrapper.begin_forward is call.wrapper.plan
    assert not wrapper.is_cuda_graph_enabled
    wrapper.begin_forward(*call.batch(problem))
    verify(problem, wrapper.forward(*call.operands(problem)))
    for method in (wrapper.forward_return_lse, wrapper.run_return_lse):
        out, lse = method(*call.operands(problem))
        verify(problem, (out, lse))
    assert wrapper.end_forward() is None


@each_old_wrapper
def test_forward_overwrites_the_plan_for_good(call, device):
    causal = {} if call is decode else {"causal": True}
    problem = draw(call, device, causal=True, window_left=9, scale=0.2, soft_cap=2.0, rope=rapt.Rope(100, 4))
    wrapper = call.planned(problem, sm_scale=0.01)
    score = {"sm_scale": 0.2, "logits_soft_cap": 2.0, "rope_scale": 4.0, "rope_theta": 100.0}
    operands = call.operands(problem)
    verify(problem, wrapper.forward(*operands, pos_encoding_mode="ROPE_LLAMA", window_left=9, **score, **causal))
    verify(problem, wrapper.run(*operands))
    plain = draw(call, device)
    verify(plain, wrapper.forward(*call.operands(plain)))


@each_old_wrapper
def test_forward_keeps_a_planned_cap_and_encoding(call, device):
    problem = draw(call, device, soft_cap=1.0, rope=rapt.Rope())
    wrapper = call.planned(problem, logits_soft_cap=1.0, pos_encoding_mode="ROPE_LLAMA")
    verify(problem, wrapper.forward(*call.operands(problem)))


@pytest.mark.parametrize("call", [decode, paged], ids=name_of)
def test_forward_scales(call, device):
    q_scale = {"q_scale": 0.5} if call is decode else {}
    problem = draw(call, device, kv_scales="float", scale=0.5 / 8 if q_scale else None)
    scales = {name: problem.run_options[name] for name in ("k_scale", "v_scale")}
    verify(problem, call.planned(problem).forward(*call.operands(problem), **scales, **q_scale))


def test_forward_sees_the_latest_batch(device):
    wrapper = paged.new(device)
    for key_lengths in ((40, 41, 42, 43), (90, 5, 60, 2)):
        problem = draw(paged, device, key_lengths=key_lengths, causal=True)
        verify(problem, paged.plan(wrapper, problem).forward(*paged.operands(problem), causal=True))


@pytest.mark.parametrize("call", [paged, ragged, sink], ids=name_of)
@pytest.mark.parametrize("requests", [1, 4])
def test_a_bool_mask_may_be_overwritten_after_plan(call, requests, device):
    lengths = {name: getattr(call.case, name)[:requests] for name in ("q_lengths", "key_lengths")}
    problem = draw(call, device, mask="bool", **lengths)
    mask = problem.batch_options["mask"].data
    wrapper = call.planned(problem, custom_mask=mask)
    mask.fill_(True)
    verify(problem, wrapper.run(*call.operands(problem)))


def overwrite(tensors):
    """With values that are valid, so that reading them gives wrong numbers and no error."""
    for tensor in tensors:
        tensor.fill_(1)


@each_old_wrapper
@pytest.mark.parametrize("index_place", ["device", "host"])
def test_offsets_and_lengths_may_be_overwritten_before_forward(call, index_place, device):
    problem = draw(call, device, index_place=index_place, window_left=5)
    wrapper, page_ids = call.planned(problem), getattr(problem.keys, "indices", None)
    given = [tensor for tensor in call.batch(problem) if isinstance(tensor, torch.Tensor)]
    overwrite(tensor for tensor in given if tensor is not page_ids or tensor.device.type != device)
    verify(problem, wrapper.forward(*call.operands(problem), window_left=5))


@pytest.mark.parametrize("call", [decode, paged], ids=name_of)
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32], ids=str)
def test_seq_lens_is_copied_and_may_be_unsigned(call, dtype, device):
    problem = draw(call, device, window_left=5)
    lengths = problem.index(problem.case.key_lengths)
    overwrite([problem.keys.last_page_lengths])
    wrapper = call.planned(problem, seq_lens=lengths.view(dtype))
    overwrite([lengths])
    verify(problem, wrapper.forward(*call.operands(problem), window_left=5))


def test_batch_attention_takes_spare_offsets_and_a_cap_that_is_off(device):
    problem = draw(mixed, device)
    problem.keys.indptr = torch.nn.functional.pad(problem.keys.indptr, (0, 2))
    verify(problem, mixed.planned(problem).run(*mixed.operands(problem), logits_soft_cap=-1.0))


def test_a_q_scale_in_16_bits_does_not_round_the_scale():
    problem = draw(decode, "cpu", dtype=torch.float32, scale=0.2)
    wrapper = decode.planned(problem, sm_scale=0.1, q_data_type=torch.float32)
    verify(problem, wrapper.run(*decode.operands(problem), q_scale=torch.tensor(2.0, dtype=torch.bfloat16)))


def test_plans_for_ever_new_windows_do_not_pile_up(device):
    problem, wrapper, page_ids = draw(decode, device), decode.new(device), []
    for window_left in range(100):
        problem.keys.indices = problem.keys.indices.clone()  # a plan keeps its own alive
        page_ids.append(StorageWeakRef(problem.keys.indices.untyped_storage()))
        decode.plan(wrapper, problem, window_left=window_left)
    assert sum(not reference.expired() for reference in page_ids) < 20
    verify(problem, decode.plan(wrapper, problem, window_left=3).run(*decode.operands(problem)), window_left=3)


def test_a_new_workspace_replaces_the_old(device):
    problem = draw(decode, device, key_lengths=(3000, 1, 1, 1))
    old = workspace(device)
    wrapper = decode.plan(decode.wrapper(old), problem)
    wrapper.reset_workspace_buffer(poisoned((1 << 18,), torch.float32, device), workspace(device, 16))
    with pytest.raises(RuntimeError, match="call plan first"):
        wrapper.run(*decode.operands(problem))
    verify(problem, decode.plan(wrapper, problem).run(*decode.operands(problem)))
    assert is_poisoned(old)


def test_a_tiny_workspace_will_do(device):
    problem = draw(decode, device, key_lengths=(3000, 1, 1, 1))
    verify(problem, decode.plan(decode.wrapper(workspace(device, 16)), problem).run(*decode.operands(problem)))


def test_use_tensor_cores_is_remembered():
    assert decode.new("cpu", use_tensor_cores=True).use_tensor_cores
    assert not decode.new("cpu").use_tensor_cores


def test_sink_wrapper_takes_sinks_and_a_scale_for_one_run(device):
    problem = draw(sink, device, sinks=torch.float32, scale=0.05, causal=True, window_left=20)
    wrapper = sink.plan(sink.new(device, window_left=20), problem, causal=True, window_left=20)
    verify(problem, wrapper.run(*sink.operands(problem), problem.run_options["sinks"], 0.05, return_lse=True))
    verify(problem, wrapper.run(*sink.operands(problem)), sinks=None, scale=None)


def test_a_decode_step_only_copies_offsets_and_lengths(device):
    """Each torch operation costs host time at every step."""
    operations = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append(operation)
            return operation(*args, **kwargs or {})

    problem = draw(decode, device, v_place="combined")
    wrapper, out = decode.planned(problem), problem.new_result().out
    wrapper.run(problem.q, problem.k, out=out)
    with Recording():
        decode.plan(wrapper, problem)
        assert operations == [torch.ops.aten.clone.default] * 2
        operations.clear()
        wrapper.run(problem.q, problem.k, out=out)
    assert not operations
    verify(problem, out)
