"""The class paths that stored records and weights may hold, and where those classes are now."""

from typing import Any

RENAMED = {
    "chunkreuse.tasks.agent_edit.AgentEdit": "chunkreuse.tasks.agent.edit.AgentEdit",
    "chunkreuse.tasks.agent_trace.AgentTrace": "chunkreuse.tasks.agent.trace.AgentTrace",
    "chunkreuse.tasks.code_edit.CodeEdit": "chunkreuse.tasks.code.edit.CodeEdit",
    "chunkreuse.tasks.generated.Generated": "chunkreuse.tasks.synthetic.generated.Generated",
    "chunkreuse.tasks.generated.TwoHop": "chunkreuse.tasks.synthetic.generated.TwoHop",
    "chunkreuse.tasks.longbench.LongBench": "chunkreuse.tasks.retrieval.longbench.LongBench",
    "chunkreuse.tasks.multihop.HotpotQA": "chunkreuse.tasks.retrieval.multihop.HotpotQA",
    "chunkreuse.tasks.multihop.MuSiQue": "chunkreuse.tasks.retrieval.multihop.MuSiQue",
    "chunkreuse.tasks.multihop.TwoWiki": "chunkreuse.tasks.retrieval.multihop.TwoWiki",
    "chunkreuse.tasks.qa.NaturalQuestions": "chunkreuse.tasks.retrieval.qa.NaturalQuestions",
    "chunkreuse.tasks.qa.QA": "chunkreuse.tasks.retrieval.qa.QA",
    "chunkreuse.tasks.samsum.SAMSum": "chunkreuse.tasks.retrieval.samsum.SAMSum",
    "chunkreuse.tasks.xquad.XQuAD": "chunkreuse.tasks.retrieval.xquad.XQuAD",
}


def with_current_names(values: dict[str, Any]) -> dict[str, Any]:
    """Replace the old class paths among one JSON object's values. It is an `object_hook` for `json.loads`."""
    renamed = {key: RENAMED[old] for key, old in values.items() if isinstance(old, str) and old in RENAMED}
    return values | renamed
