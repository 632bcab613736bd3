"""Reading transcripts and captured requests: where each file format keeps the request and its answer.

Messages are under `messages`, `input` (Responses), `conversations` (ShareGPT), `history` (SWE-agent) or
`traj` (tau-bench). A `compaction` block replaces the messages before it. `previous_response_id` must name an
earlier record's response. A stored `conversation` or `prompt`, and an encrypted compaction, are refused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from chunkreuse.errors import InputError
from chunkreuse.tasks.agent.content import content
from chunkreuse.tasks.agent.conversation import Block, ChatRequest
from chunkreuse.tasks.agent.messages import (
    is_message,
    listed,
    read_message,
    read_messages,
    read_time,
    require_no_media,
)
from chunkreuse.tasks.agent.providers import OPENAI, Caching, read_caching, read_settings
from chunkreuse.tasks.agent.tools import Tools, decoded, kind_of
from chunkreuse.tasks.io.fields import Field, plain_name
from chunkreuse.tasks.io.files import read_records

WRAPPERS = ("request", "body", "params")  # as proxies and batch files hold a request
CONVERSATIONS = ("traj", "conversations", "conversation", "history", "trajectory")  # never a lone request
RESPONSES = ("input", "previous_response_id")
LISTS = ("traj", "messages", "conversations", "history", *RESPONSES, "conversation", "trajectory")

Held = TypeVar("Held")


@dataclass(frozen=True)
class Transcript:
    place: str
    request: ChatRequest
    response: list[Block]  # where the capture holds one
    finished: bool  # a whole conversation, not a request that waits for its answer
    caching: Caching = field(default_factory=Caching)
    demonstration: int = 0  # blocks up to the end of those that show the agent how to act
    queries: Sequence[Field] = ()  # the messages sent at each step, where SWE-agent logged them


def read_transcripts(path: str | Path) -> list[Transcript]:
    return parse_transcripts(transcript_records(path))


def transcript_records(path: str | Path) -> Sequence[Field | Transcript]:
    """A file holds one conversation's messages, or a record for each conversation or request."""
    records = [Field(place, value) for place, value in read_records(path)]
    return [_bare(str(path), records, finished=True)] if is_message(records[0]) else records


def parse_transcript(record: Field) -> Transcript:
    (transcript,) = parse_transcripts([record])
    return transcript


def parse_transcripts(records: Sequence[Field | Transcript]) -> list[Transcript]:
    """A record may go on from an earlier one's response, or hold the answer to another of its batch."""
    requests: list[Field | Transcript] = []
    outputs: dict[str, Field] = {}
    for record in records:
        if not (isinstance(record, Field) and _is_batch_output(record)):
            requests.append(record)
        elif outputs.setdefault(record["custom_id"].filled(), record) is not record:
            raise record["custom_id"].error("is that of an earlier answer too")
    names = [
        r.optional("custom_id").strip() if outputs and isinstance(r, Field) and _is_object(r) else ""
        for r in requests
    ]
    asked = Counter(names)
    for name, output in outputs.items():
        if asked[name] != 1:
            raise output.error(
                f"answers the batch request {name[:60]!r}, of which there are {asked[name]} here: "
                "put the lines of one batch's input file and of its output file in one file"
            )
    stored = _Stored()
    return [
        _parse(r, outputs.get(name, r), stored) if isinstance(r, Field) else r
        for r, name in zip(requests, names, strict=True)
    ]


def as_sent(transcripts: Sequence[Transcript], interval: float) -> list[Transcript]:
    """Each with its own time or else `interval` seconds after the last, and with its provider's rule."""
    for before, after in pairwise(transcripts):
        if (before.request.time is None) != (after.request.time is None):
            raise InputError(f"{after.place}: give field 'timestamp' to every request or to none")
        if (after.request.time or 0) < (before.request.time or 0):
            raise InputError(f"{after.place}: field 'timestamp' is earlier than the request's before it")
    # A first request may be too plain to show its form, which a later one for the same model then does.
    openai = {t.request.model for t in transcripts if t.caching.rule == OPENAI}
    sent = []
    for i, t in enumerate(transcripts):
        if not t.request.blocks:
            raise InputError(f"{t.place}: holds no messages")
        rule = t.caching.rule or (OPENAI if t.request.model in openai else "")
        request = t.request if t.request.time is not None else replace(t.request, time=i * interval)
        sent.append(replace(t, request=request, caching=replace(t.caching, rule=rule)))
    return sent


def by_step(transcripts: Sequence[Transcript]) -> list[Transcript]:
    """A run that logged each of its requests becomes those."""
    return [step for t in transcripts for step in list(map(parse_transcript, t.queries)) or [t]]


@dataclass
class _Stored:
    """What OpenAI keeps of each response, so that a later request need only name it."""

    contexts: dict[str, list[Field]] = field(default_factory=dict)
    items: dict[str, Field] = field(default_factory=dict)

    def input(self, body: Field) -> list[Field]:
        for name in ("conversation", "prompt"):
            if found := body.get(name):
                raise found.error("names text that only OpenAI has: put that text in 'input'")
        previous, given = body.get("previous_response_id"), body.get("input")
        items = list(self._held(self.contexts, previous)) if previous else []
        if given and isinstance(given.value, list):
            for item in given.entries():
                reference = kind_of(item) == "item_reference" or set(item.value) == {"id"}
                items.append(self._held(self.items, item["id"]) if reference else item)
        elif given:
            for name in ("instruction", "context"):  # data sets have an `input` too, as part of a prompt
                if found := body.get(name):
                    raise found.error("is no part of a request to OpenAI or Anthropic: write it as a message")
            items.append(replace(given, value={"role": "user", "content": given.text()}))
        return items

    def keep(self, answer: Field, items: list[Field]) -> None:
        found = answer.get("output")
        if not (found and isinstance(found.value, list)):
            return
        output = found.entries()
        self.contexts[answer.optional("id").strip()] = [*items, *output]
        self.items.update({item.optional("id").strip(): item for item in output})

    @staticmethod
    def _held(held: Mapping[str, Held], name: Field) -> Held:
        if name.filled() not in held:
            raise name.error(f"is {name.filled()[:60]!r}, which no earlier record's response holds")
        return held[name.filled()]


def _parse(record: Field, answered: Field, stored: _Stored) -> Transcript:
    if isinstance(record.value, list):
        return _bare(record.place, _nonempty(record), finished=False)
    if (url := record.get("url")) and record.get("custom_id") and "embeddings" in url.text():
        raise url.error("asks for embeddings, which are no conversation")
    body = _body(record)
    name = next((name for name in LISTS if body.get(name)), "messages")
    responses = name in RESPONSES
    messages = stored.input(body) if responses else _messages(body, name)
    if name in ("conversations", "conversation"):
        require_no_media(body)
    tools = Tools(body)
    blocks = tools.leading()
    if system := body.get("system") or (responses and body.get("instructions")):
        blocks += [replace(b, label="system prompt") for b in content(system, "system", tools) if b.body]
    shown = max((i for i, message in enumerate(messages, 1) if message.flag("is_demo")), default=0)
    demonstration = len(blocks) + len(read_messages(messages[:shown], tools))
    said = read_messages(messages, tools)
    if not said and name != "conversations":  # ShareGPT has empty ones, which are counted as skipped
        raise body.error("holds no messages")
    time = read_time(record)
    request = ChatRequest(
        blocks + said, read_time(body) if time is None else time, read_settings(body), body.optional("model")
    )
    answer = _answer(answered) or (body if responses and body.get("output") else None)
    if responses and answer and _is_object(answer):
        stored.keep(answer, messages)
    openai_form = responses or (name == "messages" and _in_openai_form(body, messages))
    return Transcript(
        record.place,
        request,
        _response(answer, tools) if answer else [],
        name in CONVERSATIONS or said[-1].role == "assistant",
        read_caching(body, request, tools, openai_form),
        demonstration,
        _queries(body) if name == "history" else (),
    )


def _bare(place: str, messages: list[Field], finished: bool) -> Transcript:
    body, tools = Field(place, {}), Tools()
    request = ChatRequest(read_messages(messages, tools))
    if not request.blocks:
        raise body.error("holds no messages")
    caching = read_caching(body, request, tools, _in_openai_form(body, messages))
    return Transcript(place, request, [], finished or request.blocks[-1].role == "assistant", caching)


def _body(record: Field) -> Field:
    if record.get("messages") or record.get("traj"):
        return record
    wrapped = [_body(found) for found in filter(None, map(record.get, WRAPPERS)) if _is_object(found)]
    bodies = [*wrapped, record]
    return next((body for body in bodies if any(map(body.get, LISTS))), bodies[0])


def _messages(body: Field, name: str) -> list[Field]:
    found = decoded(body[name])
    messages = found.entries() if name == "conversations" else _nonempty(found)
    if name == "history":  # SWE-agent's, where a subagent opens its own context with a system prompt
        agents = [plain_name(message.optional("agent")) for message in messages]
        opening = {
            agent: messages[agents.index(agent)].optional("role") for agent in set(agents) - {agents[0]}
        }
        return [m for m, agent in zip(messages, agents, strict=True) if opening.get(agent) != "system"]
    if name == "trajectory" and not is_message(messages[0]):
        raise found.error("holds the steps without their prompts: the record needs its 'history' too")
    return messages


def _queries(body: Field) -> list[Field]:
    logged = (step.get("query") for step in listed(body, "trajectory"))
    return [query for query in logged if query and any(entry.value for entry in query.entries())]


def _in_openai_form(body: Field, messages: Sequence[Field]) -> bool:
    """Whether it has anything that Anthropic's form does not allow."""
    roles = [plain_name(message.optional("role")) for message in messages]
    return (
        roles[0] == "system"
        or bool({"developer", "tool", "function"} & set(roles))
        or any(m.get("tool_calls") or (m.get("type") and not m.get("role")) for m in messages)
        or any(tool.get("function") or tool.get("custom") for tool in listed(body, "tools"))
        or bool(body.get("functions"))
    )


def _is_batch_output(record: Field) -> bool:
    if not (_is_object(record) and record.get("custom_id")):
        return False
    return any(map(record.get, ("response", "result", "error"))) and not any(map(_body(record).get, LISTS))


def _answer(record: Field) -> Field | None:
    """The response, out of a batch's envelope. None where there is none, or the request failed."""
    outcome = record.get("result") if record.get("custom_id") else None
    if outcome and _is_object(outcome):
        return outcome.get("message")
    response = record.get("response")
    if response and _is_object(response) and "body" in map(plain_name, response.value):
        response = response.get("body")
    return None if response and _is_object(response) and response.get("error") else response


def _response(answer: Field, tools: Tools) -> list[Block]:
    if not _is_object(answer):
        return list(content(answer, "assistant", tools))
    if choices := listed(answer, "choices"):
        return read_message(choices[0]["message"], "assistant", tools)
    if (output := answer.get("output")) and not answer.get("content"):
        if isinstance(output.value, list):
            return read_messages(output.entries(), tools)
        return [Block("assistant", output.text())]
    return read_message(answer, "assistant", tools)


def _nonempty(messages: Field) -> list[Field]:
    if entries := messages.entries():
        return entries
    raise messages.error("holds no messages")


def _is_object(found: Field) -> bool:
    return isinstance(found.value, Mapping)
