import pytest

from edge import Reason, Verdict
from edge.core.part import StationResult
from edge.station.count_checks import MatchCheck, TimingCheck
from edge.station.tracker import FrameInspectedEvent, StationState, SynchronizedEvent, Tracker

PASS, REVIEW, REJECT = Verdict


class TrackerHarness(Tracker):
    def __init__(self, *stations, plc_count=0, camera_count=0):
        self.parts, self.faults, stations = [], [], stations or [StationState("top")]
        super().__init__(stations, 1, self.parts.append, self.faults.append)
        token = self.offered_token
        assert self.request_sync(token, plc_count)
        for index in range(len(stations)):
            assert not self.token
            self.synchronize(SynchronizedEvent(index, token, camera_count))

    def send_frame(self, count, verdict=PASS, station=0, now=0, count_bit=None, captured_at=0):
        reason = Reason.GOOD if verdict is PASS else Reason.DEFECT
        result = StationResult("", verdict, reason)
        self.add_frame(FrameInspectedEvent(station, count, captured_at, count_bit, result), now)
        self.advance(now)

    def send_report(self, plc_count, now=0):
        self.increment_heartbeat(now)
        self.add_report(self.heartbeat, plc_count, now)
        self.advance(now)


def test_window_is_zero_before_synchronization():
    tracker = Tracker([StationState("top")], 1, pytest.fail, pytest.fail)
    TrackerHarness.send_frame(tracker, 1)
    assert (tracker.token, tracker.newest_id, tracker.good) == (0, 0, 0)


def test_skipped_late_and_repeated_parts_read_zero():
    tracker = TrackerHarness(plc_count=500, camera_count=10)
    for count, now in ((11, 0), (13, 0), (14, 2), (14, 0)):
        tracker.send_frame(count, now=now)
    assert (tracker.newest_id, tracker.good) == (504, 0b1010)
    assert [part.reason for part in tracker.parts] == ["good", "no_frame", "good", "late"]


@pytest.mark.parametrize(("count", "captured_at", "faults"), [(1, 5, 1), (11, 5, 0), (1, 0, 0)])
def test_disconnected_trigger_input_raises_fault(count, captured_at, faults):
    """It is no fault if the camera counted those triggers, or if its frame was only delayed."""
    tracker = TrackerHarness()
    tracker.send_report(10)
    tracker.advance(4)
    tracker.send_frame(count, now=5, count_bit=1, captured_at=captured_at)
    assert (len(tracker.faults), bool(tracker.token)) == (faults, not faults)
    assert tracker.good == (count == 11)


def test_token_is_single_use_and_stale_sync_event_is_ignored():
    tracker = TrackerHarness()
    old, new = tracker.token, tracker.offered_token
    tracker.send_frame(1)
    assert not tracker.request_sync(old, 9) and not tracker.request_sync(0, 9)
    assert tracker.request_sync(new, 9)
    tracker.synchronize(SynchronizedEvent(0, old, 0))
    tracker.send_frame(2)
    assert (tracker.token, tracker.good) == (0, 0)


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        (PASS, PASS, PASS),
        (PASS, REVIEW, REVIEW),
        (REJECT, REVIEW, REJECT),
        (PASS, None, None),
        (REVIEW, None, None),
        (None, REJECT, REJECT),
    ],
)
def test_part_gets_most_severe_station_result(first, second, merged):
    tracker = TrackerHarness(StationState("top"), StationState("side", lag=2))
    tracker.send_frame(1, first)
    tracker.send_frame(2, station=1)
    assert not tracker.parts
    tracker.send_frame(3, second, station=1)
    assert [part.verdict for part in tracker.parts] == [merged]
    assert (tracker.good, tracker.review) == (merged is PASS, merged is REVIEW)


def test_part_between_stations_survives_line_stop():
    tracker = TrackerHarness(StationState("top"), StationState("side", lag=1))
    tracker.send_frame(1)
    tracker.send_frame(1, station=1)
    tracker.advance(now=3600)
    tracker.send_frame(2, station=1, now=3600, captured_at=3600)
    assert tracker.good == 1


def test_late_pass_does_not_change_finalized_parts():
    tracker = TrackerHarness()
    tracker.send_report(3)
    tracker.advance(now=2)
    tracker.send_frame(3, now=2, captured_at=1)
    assert (tracker.newest_id, tracker.good, len(tracker.parts)) == (3, 0, 3)


@pytest.mark.parametrize(
    "inject_miscount",
    [
        lambda tracker: tracker.send_frame(0),
        lambda tracker: tracker.send_frame(100_000),
        lambda tracker: tracker.send_frame(2, count_bit=1),
        lambda tracker: tracker.send_report(0),
        lambda tracker: tracker.send_report(100_000),
    ],
    ids=["counter reset", "counter set", "count bit", "stray pulse", "PLC count set"],
)
def test_impossible_count_invalidates_token(inject_miscount):
    tracker = TrackerHarness()
    tracker.send_frame(1, count_bit=1)
    assert tracker.good
    inject_miscount(tracker)
    assert (tracker.token, tracker.good, len(tracker.faults)) == (0, 0, 1)


def test_frame_without_counter_waits_for_plc_report():
    tracker = TrackerHarness(StationState("top", 0, False, MatchCheck()))
    tracker.send_frame(1)
    tracker.add_report(tracker.heartbeat, 1, now=0)  # possibly sampled before the frame
    tracker.send_report(1)
    tracker.add_report(tracker.heartbeat, 1, now=0)  # a retry of the same report
    tracker.advance(now=0)
    assert not tracker.good
    tracker.send_report(1)
    assert tracker.good


def test_stray_frame_without_counter_does_not_pass():
    tracker = TrackerHarness(StationState("top", 0, False, MatchCheck()))
    tracker.send_frame(1)
    tracker.send_report(1)
    tracker.send_frame(2, REJECT)
    tracker.send_report(1)
    assert tracker.faults and not any(part.verdict for part in tracker.parts)


def test_unconfirmed_frames_do_not_accumulate():
    tracker = TrackerHarness(station := StationState("top", 0, False, MatchCheck()))
    for count in range(1, 1000):
        tracker.send_frame(count)
    assert tracker.faults and not station.results


def test_missing_plc_reports_raise_fault_that_names_register():
    tracker = TrackerHarness(StationState("top", count_check=TimingCheck(0.01, 0, deadline_s=1)))
    tracker.send_frame(1, count_bit=1)
    tracker.advance(now=2.1)
    assert "register 104" in tracker.faults[0] and not tracker.parts[0].verdict


def test_frame_between_opposite_miscounts_does_not_pass():
    tracker = TrackerHarness(StationState("top", count_check=TimingCheck(0.01, 0, deadline_s=1)))
    for index, count in enumerate([1, 4, *range(5, 30)]):
        now = 0.5 * (count > 1) + 0.01 * index
        tracker.send_frame(count, now=now, captured_at=now, count_bit=count & 1)
        if count > 1:
            tracker.send_report(count, now + 0.005)
    assert tracker.parts[0].reason is Reason.UNCONFIRMED and not tracker.faults
    assert [part.part_id for part in tracker.parts if part.verdict is PASS] == [*range(4, 30)]
