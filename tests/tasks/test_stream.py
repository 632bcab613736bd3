"""Where a stream's requests come from, and when they arrive."""

from collections import Counter
from itertools import pairwise

import pytest
from agent_logs import save
from workloads import chunks, examples, jsonl, make, question, text

from chunkreuse import InputError


def asked(example):
    return int(text(example.request).partition("What of ")[2].partition("?")[0])


def test_drawn_requests_are_zipf_in_popularity_and_poisson_in_time(tmp_path):
    path = jsonl(tmp_path, [question(number, 3) for number in range(9)])
    found = examples("stream", path, 4000, source="qa", questions=4, zipf=2, rate=5, cold_start=7)
    counts = sorted(Counter(map(asked, found)).values(), reverse=True)
    assert [count / counts[0] for count in counts] == pytest.approx([1, 1 / 4, 1 / 9, 1 / 16], rel=0.15)
    gaps = [b.request.time - a.request.time for a, b in pairwise(found)]
    assert sum(gaps) / len(gaps) == pytest.approx(0.2, rel=0.05)
    assert sum(gap > 0.2 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.03)
    assert [example.cold for example in found[:9]] == [True] * 7 + [False] * 2
    assert all(example.answers == (f"answer {asked(example)}",) and not example.history for example in found)
    assert len({example.id for example in found}) == 4000


@pytest.mark.parametrize(("reorder", "orders"), [(True, 6), (False, 1)])
def test_a_repeat_has_the_same_passages(tmp_path, reorder, orders):
    found = examples("stream", jsonl(tmp_path, [question(0, 3)]), 60, source="qa", reorder=reorder)
    assert len({tuple(chunks(example.request)) for example in found}) == orders
    assert len({frozenset(chunks(example.request)) for example in found}) == 1


def test_the_source_has_its_own_defaults_and_may_be_a_class():
    assert (make("stream").limit, make("stream", source="ruler").max_new_tokens) == (200, 128)
    assert len(chunks(examples("stream", count=1, source="two_hop", passages=3)[0].request)) == 3
    skipped, first = examples("stream", count=2, source="toys.Toy", options={"chunk": 2})
    assert skipped.reason == "a toy reason" and len(first.request.chunks()[0][1]) == 2


def test_a_log_of_questions_is_replayed_once_in_order_of_time_with_its_passages_as_sent(tmp_path):
    times = ["2026-01-01T10:00:05Z", "2026-01-01T10:00:00Z", "2026-01-01T11:00:01+01:00"]
    records = [question(number, 3, timestamp=time) for number, time in enumerate(times)]
    del records[2]["answers"]
    found = examples("stream", path := jsonl(tmp_path, records))
    assert [(asked(each), each.request.time, len(each.answers)) for each in found] == [
        (1, 0, 1),
        (2, 1, 0),
        (0, 5, 1),
    ]
    assert [chunk[:7] for chunk in chunks(found[0].request)] == ["Title 0", "Title 1", "Title 2"]
    assert (
        0 < examples("stream", path, rate=1000)[2].request.time < 0.1 and make("stream", path).limit is None
    )
    del records[1]["timestamp"]
    with pytest.raises(InputError, match="line 2: give field 'timestamp' to every request or to none"):
        examples("stream", jsonl(tmp_path, records))


def test_times_that_may_be_a_spreadsheets_days_are_named(tmp_path):
    (tmp_path / "log.csv").write_text("timestamp,question,ctxs\n46024.25,Who?,One.\n46024.75,Why?,Two.\n")
    with pytest.warns(UserWarning, match="46024.25 is read as seconds, but may be a spreadsheet's days"):
        assert [each.request.time for each in examples("stream", tmp_path / "log.csv")] == [0, 0.5]


def test_a_log_may_be_a_table_or_chat_requests(tmp_path):
    (tmp_path / "log.csv").write_text('Question;ctxs\nWhat of 3?;"One.\n\nTwo."\nWhat of 4?;Two.\n')
    found = examples("stream", tmp_path / "log.csv")
    assert [(asked(each), len(chunks(each.request))) for each in found] == [(3, 2), (4, 1)]
    assert found[1].request.time > 0
    requests = [
        {"timestamp": 70 + 2 * n, "messages": [{"role": "user", "content": f"What of {n}?"}]} for n in (0, 1)
    ]
    assert [(asked(each), each.request.time) for each in examples("stream", save(tmp_path, requests))] == [
        (0, 0),
        (1, 2),
    ]
    with pytest.raises(InputError, match="chunkreuse-replay"):
        examples("stream", jsonl(tmp_path, [{"hash_ids": [1, 2]}]))
