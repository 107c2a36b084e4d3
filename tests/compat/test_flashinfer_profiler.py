"""The profiler and its trace exporter, read back with Perfetto's own messages."""

import pytest
import torch
from flashinfer_calls import draw, mixed, verify
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent

from rapt.compat.flashinfer.profiler import export_to_perfetto_trace
from traces import new_buffer

BEGIN, END, INSTANT = range(3)
KINDS = {TrackEvent.TYPE_SLICE_BEGIN: BEGIN, TrackEvent.TYPE_SLICE_END: END, TrackEvent.TYPE_INSTANT: INSTANT}
BLOCKS, GROUPS = 3, 2


def buffer_of(writers, device="cpu"):
    """`writers` maps (SM, block, group) to its records, each (kind, event, nanoseconds)."""
    words = [GROUPS << 32 | BLOCKS] + [0] * 63
    for (sm, block, group), records in writers.items():
        writer = block * GROUPS + group
        for n, (kind, event, nanoseconds) in enumerate(records):
            words[1 + n * BLOCKS * GROUPS + writer] = nanoseconds << 32 | sm << 24 | writer << 12 | event << 2 | kind
    return torch.tensor(words, dtype=torch.uint64).view(torch.int64).to(device).view(torch.uint64)


@pytest.fixture
def export(tmp_path):
    def events_by_track(buffer):
        path = tmp_path / "test.perfetto-trace"
        assert export_to_perfetto_trace(buffer, ["prefill", "decode", "reduction"], str(path)) is None
        tracks, events = {}, {}
        for packet in Trace.FromString(path.read_bytes()).packet:
            if packet.HasField("track_descriptor"):
                assert packet.track_descriptor.uuid not in tracks
                tracks[packet.track_descriptor.uuid] = packet.track_descriptor
                continue
            assert packet.trusted_packet_sequence_id
            event, track = packet.track_event, tracks[packet.track_event.track_uuid]
            place = (tracks[track.parent_uuid].process.process_name, track.name)
            events.setdefault(place, []).append((KINDS[event.type], event.name, packet.timestamp))
        return events

    return events_by_track


def test_a_process_per_sm_and_a_track_per_writer(export, device):
    t = 3_000_000_000  # sets the word's highest bit
    writers = {
        (7, 0, 0): [(BEGIN, 0, t), (END, 0, t + 50), (BEGIN, 2, t + 60), (END, 2, t + 70)],
        (7, 0, 1): [(INSTANT, 1, t + 5)],
        (131, 2, 1): [(BEGIN, 1, t + 1), (END, 1, t + 9)],
    }
    assert export(buffer_of(writers, device)) == {
        ("SM_007", "blk0_g0"): [
            (BEGIN, "prefill", t),
            (END, "", t + 50),
            (BEGIN, "reduction", t + 60),
            (END, "", t + 70),
        ],
        ("SM_007", "blk0_g1"): [(INSTANT, "decode", t + 5)],
        ("SM_131", "blk2_g1"): [(BEGIN, "decode", t + 1), (END, "", t + 9)],
    }


def test_a_slice_may_span_the_timers_wrap(export):
    events = export(buffer_of({(0, 1, 0): [(BEGIN, 0, 2**32 - 10), (END, 0, 20)]}))
    assert events == {("SM_000", "blk1_g0"): [(BEGIN, "prefill", 2**32 - 10), (END, "", 2**32 + 20)]}


def test_a_writer_may_start_after_the_wrap_and_outlast_several(export):
    times = [2**32 + 5, 7 * 2**30, 10 * 2**30, 13 * 2**30]
    late = [(turn % 2, 0, time % 2**32) for turn, time in enumerate(times)]
    events = export(buffer_of({(0, 0, 0): [(INSTANT, 0, 2**32 - 10)], (1, 1, 0): late}))
    assert [time for _, _, time in events["SM_001", "blk1_g0"]] == times


@pytest.mark.parametrize("use_profiler", [True, False])
def test_batch_attention_fills_the_buffer(export, device, use_profiler):
    problem, buffer = draw(mixed, device, key_lengths=(37, 9000, 20, 0), soft_cap=2.0), new_buffer(device)
    wrapper = mixed.planned(problem, use_profiler=use_profiler, logits_soft_cap=9.0)
    verify(problem, wrapper.run(*mixed.operands(problem), logits_soft_cap=2.0, profiler_buffer=buffer))
    names = {name for events in export(buffer).values() for kind, name, _ in events if kind == BEGIN}
    assert names == {"prefill", "decode", "reduction"}


def test_use_profiler_needs_a_buffer_until_the_next_plan():
    problem = draw(mixed, "cpu")
    wrapper = mixed.planned(problem, use_profiler=True)
    with pytest.raises(ValueError, match="needs a profiler_buffer"):
        wrapper.run(*mixed.operands(problem))
    verify(problem, mixed.plan(wrapper, problem).run(*mixed.operands(problem)))


def test_lost_events_are_the_callers_warning(export):
    problem, buffer = draw(mixed, "cpu"), new_buffer("cpu", 2)
    mixed(problem, use_profiler=True, profiler_buffer=buffer)
    with pytest.warns(UserWarning, match="profiler_buffer is too small") as warned:
        assert export(buffer) == {}
    assert warned[0].filename == __file__


def test_an_unused_buffer_gives_an_empty_trace(export):
    assert export(torch.zeros(8, dtype=torch.uint64)) == {}


def test_bad_buffers(export):
    with pytest.raises(ValueError, match="uint64"):
        export(torch.zeros(8, dtype=torch.int64))
    with pytest.raises(ValueError, match="first word"):
        export(torch.tensor([0, 1], dtype=torch.uint64))
    with pytest.raises(ValueError, match="event_names"):
        export(buffer_of({(0, 0, 0): [(BEGIN, 3, 1)]}))
