"""Random damage to a text, for the tests of readers."""


def damaged(text, rng):
    pieces = [*'[]{}"=\n\x00\xff.', "-1", "1e999", "true", "[[]]", "1979-05-27", "{}"]
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(pieces) + text[at + rng.randint(0, 8) :]
    return text.encode("latin-1")
