from unittest.mock import Mock

import pytest

from puna.models.strings import Places, Strings

AWKWARD = ["", "\0", "a", "\0a", "é你", "\udce4\udcbd", "x" * 300, "one same ending", "two same ending", "a"]


def test_it_reads_like_a_list():
    strings = Strings.of(AWKWARD)
    assert strings == AWKWARD and strings != AWKWARD[1:] and strings == Strings.of(AWKWARD)
    assert [strings[index] for index in range(-10, 10)] == AWKWARD * 2
    assert strings[2:5] == AWKWARD[2:5] and list(Strings.of([])) == []
    assert Strings.of(plain := ["", *AWKWARD[4:], "", ""]) == plain
    with pytest.raises(IndexError):
        strings[10]


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("filler", [0, 2000])
def test_places_are_the_same_by_search_and_by_dictionary(first, filler):
    places = Places(Strings.of(AWKWARD + list(map(str, range(filler)))), first=first)
    place_of_a = 2 if first else 9
    for _ in range(20):
        assert list(map(places.find, AWKWARD)) == [0, 1, place_of_a, *range(3, 9), place_of_a]
        assert places.find("b") is places.find("no same ending") is places.find("\0\0a") is None


def test_the_dictionary_is_built_once_and_only_after_many_searches():
    strings = Strings.of(map(str, range(2000)))
    strings.tolist = Mock(wraps=strings.tolist)
    find = Places(strings).find
    assert find("7") == 7 and strings.tolist.call_count == 0
    assert [find(str(number)) for number in range(2000)] == list(range(2000))
    assert strings.tolist.call_count == 1
