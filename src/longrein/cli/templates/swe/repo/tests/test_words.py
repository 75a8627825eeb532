import words


def test_count_words():
    assert words.count_words("one two") == 2


def test_initials():
    assert words.initials("Ada Lovelace") == "AL"
