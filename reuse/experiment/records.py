"""What a job leaves on disk, and how to read it back. Needs neither torch nor Hydra."""

from __future__ import annotations

import io
import json
import lzma
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from chunkreuse.errors import InputError
from chunkreuse.experiment.definitions import Record as Record
from chunkreuse.experiment.definitions import apart, newest
from chunkreuse.renamed import with_current_names

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

FORMAT_VERSION = 2  # version 1 lacks `made_by` and `definitions`
SUMMARY, RECORDS, TEXTS = "summary.json", "records.jsonl", "texts.jsonl"
# Keys that earlier releases lacked, each with the value that means what those releases did.
ADDED_KEYS: dict[str, dict[str, Any]] = {
    "model": {"kernels": "auto", "device_map": None},
    "store": {"codec": None},
    "task": {"history": "shuffled", "questions": None, "pattern": None},
}
_NO_EFFECT = ("output_dir", "reference_cache", "shard", "wandb", "batch_size", "resume")


def group(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def read_stored(path: Path) -> bytes | None:
    """The contents of a job's file, or else of its `.xz` copy. None where there is neither."""
    if path.exists():
        return path.read_bytes()
    compressed = path.with_name(f"{path.name}.xz")
    if not compressed.exists():
        return None
    try:
        return lzma.decompress(compressed.read_bytes())
    except lzma.LZMAError as error:
        raise InputError(f"{compressed}: cannot be decompressed ({error})") from None


def read_lines(path: Path) -> list[Record]:
    """The objects of a JSON Lines file. A last line that a killed writer tore is left out."""
    rows = []
    for number, line in enumerate(io.BytesIO(read_stored(path) or b""), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line.decode("utf-8-sig"))
        except ValueError as error:
            if not line.endswith(b"\n"):
                break
            raise InputError(f"{path}, line {number}: not valid JSON ({error})") from None
        if not isinstance(row, dict) or not {"example_id", "index"} <= row.keys():
            raise InputError(f"{path}, line {number}: a record needs example_id and index")
        rows.append(row)
    return rows


def read_summary(folder: Path) -> dict[str, Any] | None:
    """A job's summary, with today's class paths. None where the folder has none, or another program's."""
    path = folder / SUMMARY
    data = read_stored(path)
    if data is None:
        return None
    try:
        summary = json.loads(data.decode("utf-8-sig"), object_hook=with_current_names)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None
    if not isinstance(summary, dict) or not {"format_version", "job"} <= summary.keys():
        return None
    if summary["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {summary['format_version']}, and this chunkreuse "
            f"reads up to version {FORMAT_VERSION}"
        )
    return summary


def made_by(summary: dict[str, Any]) -> dict[str, Any]:
    """What a job ran from, with empty values for whatever its release did not record."""
    unknown: dict[str, Any] = {"inputs": None, "files": {}, "source": None, "modules": {}}
    return unknown | {"mixed": False, "launched": ""} | summary.get("made_by", {})


def job_settings(config: dict[str, Any], sampling: dict[str, Any] | None) -> dict[str, Any]:
    """The values of a config that can change a job's numbers, without the paths of its classes.

    `sampling` takes the place of that section, so that two spellings of one sampling are one job.
    """
    settings = {key: value for key, value in config.items() if key not in _NO_EFFECT}
    for section in "method", "task", "store", "model":
        added = ADDED_KEYS.get(section, {}).items()
        pairs = settings[section].items()
        settings[section] = {k: v for k, v in pairs if k != "_target_" and (k, v) not in added}
    return settings | {"sampling": sampling}


def identity(summary: dict[str, Any]) -> str:
    """What was asked for, whatever code ran it. Labels leave out the defaults, to which a release may add."""
    config = summary["config"]
    labels = [summary["method"]["label"], summary["task"]["label"], store_label(summary)]
    model = ADDED_KEYS["model"] | config["model"]
    asked = [labels, model, config["timing"], config["cost"], summary.get("sampling")]
    return json.dumps(asked, sort_keys=True, default=str)


def sampling_label(sampling: dict[str, Any] | None) -> str:
    """What a title ends with. Empty for greedy answers."""
    options = [f"{key}={value}" for key, value in (sampling or {}).items() if value is not None]
    return f", sampled with {' '.join(options)}" if options else ""


def codec_label(store: dict[str, Any]) -> str:
    """What a title says of the config's store. Only a codec changes the answers."""
    return f", stored as {store['codec']}" if store.get("codec") else ""


def store_label(summary: dict[str, Any]) -> str:
    """With the codec, even where it is the default of the user's own file."""
    label, codec = summary["store"]["label"], summary["config"]["store"].get("codec")
    return label if not codec or f"codec={codec}" in label.split() else f"{label} codec={codec}"


def stores_matter(jobs: Sequence[Job]) -> bool:
    """Whether labels must name the store. Unnamed, a codec's error would pass for the method's."""
    coded = any(job.config["store"].get("codec") for job in jobs)
    return coded or len({store_label(job.summary) for job in jobs}) > 1


def lost_and_warmed(records: Sequence[Record]) -> tuple[int, int]:
    lost, warmed = (sum(record.get(key, 0) for record in records) for key in ("lost", "warmed"))
    return lost, warmed


def is_cold(record: Record) -> bool:
    """Older records of `agent_trace` say so only in their notes."""
    return bool(record.get("cold", record.get("example_notes", {}).get("earlier_requests") == 0))


def warm(records: Sequence[Record]) -> list[Record]:
    """Those that means cover: all but the cold ones, unless there are no others."""
    return [record for record in records if not is_cold(record)] or list(records)


@dataclass(frozen=True)
class Job:
    """One config's results, with its shards merged."""

    folders: tuple[Path, ...]  # one for each shard found
    summaries: tuple[dict[str, Any], ...]
    superseded: bool = False  # a later run, among those that were loaded, had other code or files
    versions: tuple[tuple[str, int], ...] = ()  # of metrics: `records` then keeps older definitions apart

    @property
    def summary(self) -> dict[str, Any]:
        """The first shard's. Its `metrics` cover that shard only: summarise `records` instead."""
        return self.summaries[0]

    @property
    def id(self) -> str:
        return self.summary["job"]

    @property
    def config(self) -> dict[str, Any]:
        return self.summary["config"]

    @property
    def environment(self) -> dict[str, Any]:
        return self.summary["environment"]

    @property
    def label(self) -> str:
        """The method's name, and the options that differ from its defaults."""
        return self.summary["method"]["label"]

    @property
    def workload(self) -> str:
        return self.summary["task"]["workload"]

    @property
    def sampled(self) -> str:
        """Jobs that differ in it were measured along other answers, so their metrics do not pair."""
        return sampling_label(self.summary.get("sampling"))

    @property
    def finished(self) -> bool:
        every_shard = len(self.summaries) == self.summary["shard"]["count"]
        return every_shard and all(summary["finished"] for summary in self.summaries)

    @cached_property
    def records(self) -> list[Record]:
        """Each finished example once, in the task's order."""
        records = sorted(self._by_id(RECORDS).values(), key=lambda record: record["index"])
        return [apart(record, dict(self.versions)) for record in records]

    @cached_property
    def measured(self) -> list[Record]:
        """A record for each example that its means cover."""
        return warm(self.records)

    @property
    def every_record(self) -> list[Record]:
        """Each seed's own, where seeds are pooled."""
        return self.records

    @property
    def seeds(self) -> int:
        return 1

    @property
    def progress(self) -> tuple[int, int]:
        """The examples that are done, and those that the task has."""
        return len(self.records), self.summary["task"]["examples"]

    @property
    def marks(self) -> list[str]:
        """What a reader must be told before trusting its metrics."""
        records = self.every_record
        lost, warmed = lost_and_warmed(records)
        sources = {record.get("source") for record in records}
        trained = sum(record.get("trained_on", 0) for record in records)
        marks = {
            f"trained on {trained} of {len(records)} examples": trained > 0,
            f"lost {lost} of {warmed} warmed tokens": lost > 0,
            "cold start only": bool(records) and all(map(is_cold, records)),
            "superseded": self.superseded,
            "mixed code": len(sources) > 1,
            "non-causal": not self.summary["method"]["causal"],
            "not a speed result": not self.summary["method"]["timeable"],
        }
        return [mark for mark, applies in marks.items() if applies]

    @cached_property
    def texts(self) -> dict[str, Record]:
        """The prompt and both answers by example id. Empty where the texts were not kept."""
        return self._by_id(TEXTS)

    def _by_id(self, name: str) -> dict[str, Record]:
        return {row["example_id"]: row for folder in self.folders for row in read_lines(folder / name)}


def load_jobs(folders: Iterable[str | Path]) -> list[Job]:
    """Every job at any depth under these folders, finished or not."""
    runs: dict[tuple[Any, ...], list[dict[int, tuple[Path, dict[str, Any]]]]] = {}
    for folder, summary in _find(folders):
        shard = summary["shard"]
        key: tuple[Any, ...] = (
            summary["job"],
            summary["task"]["workload"],
            summary["model"]["fingerprint"],
            shard["count"],
        )
        key += (made_by(summary)["source"],)
        copies = runs.setdefault(key, [{}])
        if shard["index"] in copies[-1]:  # the same config, run again elsewhere, is a job of its own
            copies.append({})
        copies[-1][shard["index"]] = (folder, summary)
    jobs = [
        Job(*zip(*(shards[index] for index in sorted(shards)), strict=True))
        for copies in runs.values()
        for shards in copies
    ]
    latest = {identity(job.summary): _code_and_files(job) for job in sorted(jobs, key=_launched)}
    return [replace(job, superseded=latest[identity(job.summary)] != _code_and_files(job)) for job in jobs]


def comparable(jobs: Sequence[Job]) -> list[Job]:
    """The jobs, with any metric whose definition is not the newest among them under another name."""
    versions = tuple(newest(record for job in jobs for record in job.records).items())
    return [replace(job, versions=versions) for job in jobs]


def _code_and_files(job: Job) -> tuple[str | None, dict[str, str]]:
    made = made_by(job.summary)
    return made["source"], made["files"]


def _launched(job: Job) -> str:
    return max(made_by(summary)["launched"] for summary in job.summaries)


def _find(roots: Iterable[str | Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    seen = set()
    for root in map(Path, roots):
        if not root.is_dir():
            raise InputError(f"{root} is not a folder")
        for folder in sorted({path.parent for path in root.rglob(f"{SUMMARY}*")}):
            if folder.resolve() not in seen and (summary := read_summary(folder)):
                seen.add(folder.resolve())
                yield folder, summary
