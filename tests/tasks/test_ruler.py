"""RULER's rules, checked by solving each prompt from its text. One token is one byte."""

import math
import re
from collections import Counter

import pytest
from workloads import chunks, examples, make, text

from chunkreuse import InputError
from chunkreuse.tasks import Example, Skipped
from chunkreuse.tasks.synthetic.haystacks import GENERATORS, NOISE

WORDS, NUMBER, UUID = (
    r"\S.*-.+",
    r"[1-9]\d{6}",
    r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}",
)
# A kind's haystack, key, value, needles (None: it is all needles), keys asked and answers.
NEEDLES = {
    "niah_single_1": ("noise", WORDS, NUMBER, 1, 1, 1),
    "niah_single_2": ("essays", WORDS, NUMBER, 1, 1, 1),
    "niah_single_3": ("essays", WORDS, UUID, 1, 1, 1),
    "niah_multikey_1": ("essays", WORDS, NUMBER, 4, 1, 1),
    "niah_multikey_2": (None, WORDS, NUMBER, None, 1, 1),
    "niah_multikey_3": (None, UUID, UUID, None, 1, 1),
    "niah_multivalue": ("essays", WORDS, NUMBER, 4, 1, 4),
    "niah_multiquery": ("essays", WORDS, NUMBER, 4, 4, 4),
}
NEEDLE = re.compile(r"A secret \w+ for (.+?) is: ([\w-]+)\.")
ESSAY = "".join(f"Sentence {n} is about\nferries. Is it? " for n in range(40))


@pytest.fixture
def ruler(tmp_path):
    (tmp_path / "essay.txt").write_text(ESSAY)
    return lambda kind, count=5, **options: examples("ruler", tmp_path, count, kinds=kind, **options)


def context(example):
    return "".join(chunks(example.request))


def question(example):
    return text(example.request).partition(context(example))[2].partition("<|im_end|>")[0]


@pytest.mark.parametrize("kind", NEEDLES)
def test_needles(ruler, kind):
    haystack, key, value, count, asked, answers = NEEDLES[kind]
    for example in ruler(kind):
        pairs = NEEDLE.findall(context(example))
        assert all(re.fullmatch(key, k) and re.fullmatch(value, v) for k, v in pairs)
        wanted = [(k, v) for k, v in pairs if f" {k}" in question(example)]
        assert (len(dict(wanted)), len(example.answers)) == (asked, answers)
        assert sorted(v for _, v in wanted) == sorted(example.answers)
        rest = " ".join(NEEDLE.sub("", context(example)).split())
        if haystack is None:
            assert not rest and len(pairs) > 30
        else:
            assert len(pairs) == count
            assert " ".join(((ESSAY if haystack == "essays" else f"{NOISE} ") * 99).split()).startswith(rest)
            # Between sentences.
            assert not re.search(
                r"[^.?] A secret", context(example)[: -len("Sentence 10 is about ferries") - 300]
            )
        assert ("depth" in example.notes) == (answers == 1)


def test_variable_tracking(ruler):
    for example in ruler("vt"):
        values = {}
        for name, source in re.findall(r"^VAR ([A-Z]{5}) = (?:VAR )?(\w+)$", context(example), re.M):
            values[name] = values.get(source, source)
        (value,) = re.findall(r"\d{5}", question(example))
        assert [name for name in values if values[name] == value] == list(example.answers) and len(
            values
        ) == 5
        shown = text(example.request).partition(context(example))[0]
        assert len(re.findall(r"^VAR [A-Z]{3} = ", shown, re.M)) == 5


@pytest.mark.parametrize(("length", "often", "seldom"), [(4095, 6, 1), (8192, 30, 3)])
def test_common_words(ruler, length, often, seldom):
    for example in ruler("cwe", 2, max_tokens=length):
        parts = re.split(r" ?(\d+)\. ", context(example).strip())
        counts = Counter(parts[2::2])
        assert parts[1::2] == [str(n + 1) for n in range(counts.total())]
        assert {word for word in counts if counts[word] == often} == set(example.answers)
        assert Counter(counts.values()) == {often: 10, seldom: len(counts) - 10}
        assert text(example.request).count("most often are:") == 2


def test_frequent_words(ruler):
    for example in ruler("fwe"):
        ranked = Counter(context(example).split()).most_common()
        assert [word for word, _ in ranked[:4]] == ["...", *example.answers] and ranked[3][1] > ranked[4][1]
        assert all(re.fullmatch("[a-z]{6}", word) for word, _ in ranked[1:]) and len(ranked) <= 4096 // 50
        for rank, (_, count) in enumerate(ranked, 1):
            assert math.isclose(count, ranked[0][1] / rank**2, abs_tol=1)


@pytest.mark.parametrize("length", [2000, 9000])
def test_a_prompt_and_its_answer_fill_the_length_in_chunks_that_were_seen_in_another_order(ruler, length):
    found = ruler(None, 11, max_tokens=length, chunk_tokens=100)
    assert [example.kind for example in found] == list(GENERATORS)
    assert [example.max_new_tokens for example in found] == [128] * 8 + [30, 120, 50]
    for example in found:
        assert length - 110 < len(example.request.ids) + example.max_new_tokens <= length
        asked, seen = chunks(example.request), chunks(*example.history)
        assert {len(chunk) for chunk in asked[:-1]} == {100}
        assert sorted(asked) == sorted(seen) and asked != seen


def test_lengths_share_their_needles_and_five_examples_cover_the_depths(ruler):
    short, long = (ruler("niah_single_2", 10, max_tokens=length) for length in (3000, 20_000))
    assert [each.answers for each in short] == [each.answers for each in long]
    for example in long:
        place = context(example).index("A secret") / len(context(example))
        assert example.notes["depth"] == pytest.approx(place, abs=0.01)
    assert [example.notes["depth"] for example in long] == pytest.approx(
        [0.3, 0.5, 0.7, 0.9, 0.1] * 2, abs=0.11
    )


def test_the_score_is_the_share_of_answers_found_in_any_case():
    example = Example(id="", history=(), request=None, answers=("ABCDE", "1234567", "cat", "dog"))
    assert make("ruler").score(example, "abcde, 12345678\nconcatenate") == {"score": 0.75, "correct": 0}
    assert make("ruler").score(example, "dog cat 1234567 Abcde") == {"score": 1, "correct": 1}


def test_what_cannot_be_made_is_named():
    found = examples("ruler", count=11, max_tokens=3000)
    assert [isinstance(each, Skipped) for each in found] == [True] * 5 + [False] * 6
    with pytest.raises(InputError, match="past the model's context of 2048"):
        examples("ruler", context=2048)
    with pytest.raises(InputError, match="too short for vt"):
        examples("ruler", kinds="vt", max_tokens=600)
