"""Small helpers for text."""


def count_words(text):
    return len(text.split(" "))


def initials(name):
    return "".join(part[0] for part in name.split())


def shorten(text, width):
    return text[:width] + "..."
