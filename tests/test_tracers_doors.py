"""The doors that take another path in a trace than in an eager call."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from cases import over
from rapt.compat import flash_mla, flashinfer, sglang
from tracers import EXPORTS, TRACERS, operands, verify

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


def latent_decode(k, v):
    table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.full((1,), 2, dtype=torch.int32)
    return flash_mla.flash_mla_with_kvcache(k[None], v[None], table, lengths, 8, flash_mla.FlashMLASchedMeta())[0][0]


@over(TRACERS | EXPORTS, "trace")
def test_flash_mlas_decode(trace):
    verify(trace, latent_decode)


def test_flash_mlas_decode_refuses_forward_mode_gradients():
    k, v = operands(0, 2)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode gradients"):
        latent_decode(k, forward_ad.make_dual(v, v))


def test_flashinfer_keeps_no_fake_slopes():
    def attend():
        k = torch.zeros(1, 37, 8)  # a number of heads whose slopes no other test has asked for
        return flashinfer.single_prefill_with_kv_cache(k, k, k + 3, pos_encoding_mode="ALIBI")

    with FakeTensorMode():
        attend()
    assert (attend() == 3).all()


@pytest.mark.parametrize("name", ["make_fx", "jit"])
def test_a_graph_reads_sglangs_scale_at_each_run(name):
    def extend(k, v, scale):
        out, indptr, ids = torch.empty_like(k[:1]), torch.tensor([0, 1]), torch.tensor([0])
        arguments = (k[:1], k[:1], k[:1], out, k, v, indptr, indptr, ids, None, False, None, 1)
        sglang.extend_attention_fwd(*arguments, k_scale=1.0, v_scale=scale)
        return out

    graph = TRACERS[name](extend, *operands(2, 0), torch.tensor(1.0))
    assert (graph(*operands(2, 0), torch.tensor(3.0)) == 3).all()
