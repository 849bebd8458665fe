"""The demo, run as a user runs it."""

import itertools
import math
import re
import subprocess
import sys
from collections import Counter

import pytest

from examples import characters

PHRASES = [
    ["the cat", "a small dog", "my neighbour", "the señora", "every child", "nobody"],
    ["watches", "follows", "remembers", "paints", "ignores"],
    ["the river", "an old train", "our garden", "the moon", "that bridge"],
    ["at night", "in winter", "with care", "again"],
]
LINES = [" ".join(phrases) for phrases in itertools.product(*PHRASES)]


def demo(*arguments):
    # Steps end the training, so that the results do not depend on the machine's speed.
    command = [sys.executable, "-X", "utf8", characters.__file__, "--seconds", "1000", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False)


def loss_and_sample(result):
    assert result.returncode == 0, result.stderr
    report, sample = result.stdout.split("\n\n", 1)
    return float(re.search(r"Held-out loss: (\S+) bits per character", report)[1]), sample


def unigram_entropy(text):
    shares = [count / len(text) for count in Counter(text).values()]
    return -sum(share * math.log2(share) for share in shares)


def test_learns_the_users_text(tmp_path):
    text, path = "\n".join(LINES), tmp_path / "text.txt"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    loss, sample = loss_and_sample(demo(path, "--steps", "100"))
    assert loss < unigram_entropy(text) / 5
    lines = sample.splitlines()
    assert sum(line in LINES for line in lines) > 0.8 * len(lines) > 5


def test_learns_english_without_a_file():
    loss, _ = loss_and_sample(demo("--steps", "50"))
    assert loss < 0.75 * unigram_entropy(characters.python_reference())


def test_time_alone_ends_the_training():
    result = demo("--seconds", "1e-9")
    assert result.returncode == 0, result.stderr
    assert "step 1," in result.stderr


def test_byte_order_mark_and_line_endings_are_not_text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(b"\xef\xbb\xbfone\r\ntwo\rthree\n\none\n")
    assert characters.read_lines(path) == ["one", "two", "three"]


def test_huge_line_with_a_huge_alphabet_is_bounded(tmp_path):
    path = tmp_path / "text.txt"
    text = "".join(f"{number}{chr(0x4E00 + number % 20_000)}" for number in range(500_000))
    path.write_text(text, encoding="utf-8")
    lines = characters.read_lines(path)
    assert max(map(len, lines)) == characters.LONGEST_LINE
    assert "".join(lines) == text[: characters.LONGEST_TEXT] != text
    loss, _ = loss_and_sample(demo(path, "--steps", "2"))
    assert loss < math.log2(characters.LARGEST_ALPHABET)


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (None, "No such file"),
        (b"", "too short"),
        (b" \n\t\n" * 100, "too short"),
        (b"one line\nand another\n", "too short"),
        ("\n".join(LINES).encode("utf-16"), "not UTF-8"),
    ],
    ids=["missing", "empty", "blank", "short", "undecodable"],
)
def test_bad_file_gets_one_line(tmp_path, contents, complaint):
    path = tmp_path / "text.txt"
    if contents is not None:
        path.write_bytes(contents)
    result = demo(path)
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert complaint in message
    assert str(path) in message
