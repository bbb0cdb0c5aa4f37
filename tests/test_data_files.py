"""Rows and their lines, however a file is laid out."""

import json
import subprocess
import sys
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchtune_gradnorm import SettingError, data_files
from torchtune_gradnorm.data_files import MAX_DEPTH, MAX_ROW_LENGTH, read_rows, row_texts

TEXT = st.text(st.sampled_from('a "\\\n\r[]{},é🙂\u2028\x85'), max_size=12)
ROW = st.fixed_dictionaries(
    {"a": TEXT, "b": st.lists(st.fixed_dictionaries({"c": TEXT, "d": st.booleans()}), max_size=2)}
)


@given(
    rows=st.lists(st.tuples(ROW, st.sampled_from(["", " ", "\n", "\n\n\t"])), min_size=1),
    is_array=st.booleans(),
    indent=st.sampled_from([None, 0, 1]),
    escaped=st.booleans(),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    chunk=st.integers(1, 60),
)
def test_any_layout_gives_the_same_rows_and_their_lines(
    tmp_path, monkeypatch, rows, is_array, indent, escaped, line_end, encoding, chunk
):
    monkeypatch.setattr(data_files, "_CHUNK", chunk)
    content, lines, texts = "[" * is_array, [], []
    for row, gap in rows:
        content += (("," if is_array else "\n") if texts else "") + gap
        lines.append(content.count("\n") + 1)
        texts.append(json.dumps(row, indent=indent if is_array else None, ensure_ascii=escaped))
        content += texts[-1]
    path = tmp_path / "rows"
    path.write_bytes((content + "]" * is_array).replace("\n", line_end).encode(encoding))

    assert list(read_rows(path)) == [
        (line, row) for line, (row, _) in zip(lines, rows, strict=True)
    ]
    places = list(enumerate(lines))
    assert row_texts(path, places[::-1]) == texts[::-1]
    assert row_texts(path, [(len(rows), content.count("\n") + 2)]) == [None]


def test_a_row_is_not_taken_for_the_end_of_the_one_before(tmp_path):
    (tmp_path / "rows").write_text('[{"a": [\n{"b": 1}]}, {"a": []}]')
    assert row_texts(tmp_path / "rows", [(1, 2)]) == ['{"a": []}']


def test_a_row_is_found_without_parsing_those_before_it(tmp_path):
    (tmp_path / "lines").write_text('{broken\n\n{"a": 1}\n')
    (tmp_path / "array").write_text('[\n{broken},\n {\n"a": 1},\n{"a": 2}\n]')
    assert row_texts(tmp_path / "lines", [(1, 3), (0, 2)]) == ['{"a": 1}', None]
    assert row_texts(tmp_path / "array", [(1, 3), (2, 5)]) == ['{\n"a": 1}', '{"a": 2}']
    assert row_texts(tmp_path / "gone", [(0, 1)]) == [None]


def test_joined_files_may_have_a_mark_in_the_middle(tmp_path):
    (tmp_path / "rows").write_bytes('{"a": "b"}\n'.encode("utf-8-sig") * 2)
    assert list(read_rows(tmp_path / "rows")) == [(1, {"a": "b"}), (2, {"a": "b"})]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'[\n{"a": 1},\n{"a": 2}', "line 3, ends inside the array"),
        (b'[\n{"a": 1},\n{"a": "b', "line 3, is not JSON"),
        (b'[\n{"a": 1}\n{"a": 2}]', "line 3, is not JSON: put a comma"),
        (b'[{"a": 1},\n{\n"a": b},\n{"a": 1}, {"a": 1}]', "line 3, is not JSON"),
        (b'[{"a": 1},\n{\n"a": "\xe9"}]', "line 3, is not UTF-8"),
        (b'[{"a": 1}]\n\n[{"a": 1}]', "line 3, goes on after the array"),
        ('{"a": 1}'.encode("utf-16")[:-1], "damaged"),
    ],
)
def test_a_damaged_file_is_refused_with_its_line(tmp_path, content, words):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(SettingError, match=words):
        list(read_rows(tmp_path / "rows"))


@pytest.mark.parametrize("layout", ["{}\n%s\n", "[{},\n%s]"])
def test_the_limits_are_exact_and_quick(tmp_path, layout):
    def read(row):
        (tmp_path / "rows").write_text(layout % row)
        return list(read_rows(tmp_path / "rows"))

    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    def long(length):
        return '{"a":"' + "x" * (length - 8) + '"}'

    assert len(read(nested(MAX_DEPTH))) == len(read(long(MAX_ROW_LENGTH))) == 2
    assert len(read(json.dumps({"a": "[{" * 500, "b": [[]] * 500}))) == 2
    for depth in (MAX_DEPTH + 1, 2000, 200_000):
        with pytest.raises(SettingError, match="line 2, is nested more than 100 deep"):
            read(nested(depth))
    for length in (MAX_ROW_LENGTH + 1, 5 * MAX_ROW_LENGTH):
        (tmp_path / "rows").write_text(layout % long(length))
        tracemalloc.start()
        started = time.process_time()
        with pytest.raises(SettingError, match="line 2, has a row of more than 8,000,000"):
            list(read_rows(tmp_path / "rows"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert time.process_time() - started < 2
        assert peak < 4 * MAX_ROW_LENGTH


def test_it_needs_no_torch():
    code = "import sys, torchtune_gradnorm.data_files; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
