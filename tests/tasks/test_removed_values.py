"""What an edit or pruning took out of a user's own transcript."""

# ruff: noqa: F811

import pytest
from agent_logs import save
from runs import lab, saved_model  # noqa: F401

from chunkreuse.tasks.agent.conversation import PRUNED, Block
from chunkreuse.tasks.agent.removed import removed_values

ASKED = Block("user", "Where is my order 7001?")


def removed(old, new, reply="", role="tool"):
    return [
        each.value for each in removed_values([ASKED, Block(role, old)], [ASKED, Block(role, new)], reply)
    ]


@pytest.mark.parametrize(
    ("old", "new", "values"),
    [
        ("Always paint the door blue.", "Always paint the door red.", ["blue"]),
        ("The code is 4417 today.", "The code is 44170 today.", ["4417"]),
        ("The code is 4417.", "The code is 4417. Correction: it is 9000.", []),
        ('{"order": 7001, "user_2": "delayed", "mail": "a@b.org"}', PRUNED, ["delayed", "a@b.org"]),
        ("Sadly the parcel went to Lyon by way of depot X-12, and was lost.", PRUNED, ["Lyon", "X-12"]),
        ("Nothing here is worth keeping at all.", PRUNED, []),
        ("Where is the order going?", PRUNED, []),
    ],
)
def test_values_are_what_the_new_request_holds_nowhere(old, new, values):
    assert removed(old, new) == values


def test_one_that_the_reply_used_is_probed_and_other_conversations_remove_nothing():
    assert removed("It went to Lyon by depot X-12.", PRUNED, "Try x-12.") == ["X-12", "Lyon"]
    rules = Block("system", "Be brief.")
    assert removed_values([rules, ASKED], [rules, Block("user", "Where is order 9?")], "") == []


def test_a_transcript_gets_stale_and_leak_and_its_first_request_stands_apart(lab, tmp_path):
    def request(code, *later):
        texts = [f"The code is {code}.", "Noted.", "Remember it well.", *later]
        return {
            "messages": [
                {"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)
            ]
        }

    path = save(tmp_path, [request(4417), request(9352, "Yes.", "The code?")])
    jobs = lab.run(
        "-m", "method=prefix,pie", "task=agent_trace", f"task.path={path}", "task.max_new_tokens=3"
    )
    (cold, exact), (_, edited) = jobs["prefix"].records, jobs["pie"].records
    assert (cold["cold"], cold["stale"], cold["leak"]) == (1, None, None)
    assert exact["stale"] == edited["stale"] == 0
    assert exact["leak"] == pytest.approx(0, abs=1e-3) and abs(edited["leak"]) > 1e-2
    summary = jobs["pie"].summary
    assert (summary["metrics"]["kl"]["n"], summary["metrics"]["kl"]["mean"]) == (1, edited["kl"])
    assert list(summary["kinds"]) == ["cold start", "captured"]
