import random

import pytest
from packaging.version import Version

from build_tools.shipping.bisection.releases import Releases, candidates
from build_tools.support.errors import UsageError

BUILDS = "1.0 1.0+cpu 1.1.dev20260102+cu130 1.1.dev20260102+cpu 1.1.dev20260103+cu130 1.1rc1 1.1 1.1+cpu 1.10+cpu 2"


def between(good, bad, releases=BUILDS):
    return " ".join(candidates("dep", map(Version, releases.split()), Version(good), Version(bad)))


def test_nightlies_are_candidates_and_the_builds_of_a_release_count_once():
    assert between("1.0", "1.10") == "1.0 1.1.dev20260102 1.1.dev20260103 1.1rc1 1.1 1.10"


def test_a_label_on_an_end_picks_the_build():
    assert between("1.0+cpu", "2") == "1.0+cpu 1.1.dev20260102+cpu 1.1rc1 1.1+cpu 1.10+cpu 2"
    assert between("1.1", "1.10+cpu") == "1.1+cpu 1.10+cpu"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("2", "1.0"), "must be older"),
        (("1.0", "1.0+cpu"), "must be older"),
        (("1.0+cpu", "1.1.dev20260103+cu130"), "same label"),
        (("1.0", "1.2"), r"no dep 1\.2\. Nearest: 1\.1, 1\.1\+cpu, 1\.10\+cpu, 2"),
        (("1.0", "2", ""), "have no dep. Check the name"),
    ],
)
def test_unusable_ends_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        between(*arguments)


def test_the_search_ends_on_exactly_the_releases_that_cannot_be_told_apart():
    rng = random.Random(0)
    for _ in range(300):
        count = rng.randint(2, 60)
        first_bad, share = rng.randrange(1, count), rng.choice([0, 0.2, 0.9])
        skipped = {number for number in range(1, count - 1) if rng.random() < share}
        tried = []

        def judge(version, first_bad=first_bad, skipped=skipped, tried=tried):
            tried.append(number := int(version))
            return "SKIPPED" if number in skipped else "BAD" if number >= first_bad else "GOOD"

        suspects = Releases([], 0, None, list(map(str, range(count))), "dep", None).search(judge)

        last_good = max(set(range(first_bad)) - skipped)
        known_bad = min(set(range(first_bad, count)) - skipped)
        assert list(map(int, suspects)) == list(range(last_good + 1, known_bad + 1))
        assert not {0, count - 1}.intersection(tried)
        assert len(tried) == len(set(tried))
        assert skipped or len(tried) <= (count - 2).bit_length()
