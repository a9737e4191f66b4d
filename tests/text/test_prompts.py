import gzip

import pytest

from specjax import PromptError
from specjax.text.prompts import read_prompts


def read(tmp_path, name, data, field=None):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(read_prompts(tmp_path / name, field))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", '{"turns": ["one", "later"]}\n\n{"turns": ["twö"]}'),
        ("a.jsonl", '\ufeff{"prompt": "one"}\r\n{"text": "twö"}\r\n'),
        ("a.json", '[\n  {\n    "prompt": "one"\n  },\n  "twö"\n]'),
        ("a.json", '{\n "prompt": "one"\n}\n\n{\n "prompt": "twö"\n}\n'),
        ("a.jsonl", '"one"\n{\n "prompt": "twö"\n}'),
        ("a.jsonl", '{"prompt": "one"} {"prompt": "twö"}'),
        ("a.txt", '[{"prompt": "one"}, {"prompt": "twö"}]'),
        ("a.json", '[\n  "one",\n  "twö",\n]\n'),
        ("a.json", '["one"]\n{"prompt": "twö"}\n'),
        ("a.jsonl.gz", gzip.compress('"one"\n"twö"'.encode(), mtime=0)),
        ("a.txt", "one\n\ntwö\n".encode("utf-16")),
        ("a.csv", 'id;Prompt\n1;one\n2;"twö"\n'),
        ("a.tsv", "prompt\tid\none\t1\ntwö\t2\n"),
    ],
)
def test_formats(tmp_path, name, data):
    assert [example.prompt for example in read(tmp_path, name, data)] == ["one", "twö"]


def test_json_lines_are_read_one_at_a_time(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'"one"\n\n"two"\n\xff')
    examples = read_prompts(tmp_path / "a.jsonl")
    assert [next(examples).prompt, next(examples).prompt] == ["one", "two"]
    with pytest.raises(PromptError, match="line 4: not UTF-8"):
        next(examples)


def test_messages_tasks_and_a_named_field(tmp_path):
    line = '{"category": "qa", "conversations": [{"from": "human", "value": "Hi"}], "q": "Why?"}'
    (example,) = read(tmp_path, "a.jsonl", line)
    assert (example.prompt, example.task) == ([{"role": "user", "content": "Hi"}], "qa")
    assert read(tmp_path, "a.jsonl", line, "q")[0].prompt == "Why?"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", "\n", "no prompts"),
        ("a.jsonl", '"one"\n{"prompt": "tw', "line 2.*not valid JSON"),
        ("a.json", '["one",', "never closed"),
        ("a.json", "[]", "no prompts"),
        ("a.json", '\n[\n"one",\n{\n"prompt" "two"}]', "line 4.*not valid JSON.*line 5"),
        ("a.json", '[\n{"turns": ["one"]},\n{"turns": ["two"]', "line 3.*never closed"),
        ("a.json", '[\n"one",\n" "]', "line 3: .*empty"),
        ("a.json", '"one"\n{\n"prompt": "two"\n}\n\n{\n"prompt": 3}', "line 6: .*should be text"),
        ("a.jsonl", '"one"\n["two"]', "line 2: .*should be text"),
        pytest.param("a.jsonl", '"one"\n' + "[" * 100_000, "line 2: .*too deep", id="deep"),
        ("a.jsonl", '{"question": "one"}', "line 1.*--field"),
        ("a.jsonl", '{"prompt": " "}', "empty"),
        ("a.jsonl", '{"prompt": 3}', "should be text"),
        ("a.txt", b"one\ntw\xf6", "line 2: not UTF-8"),
        ("a.csv", "prompt\none, two\n", "line 2.*2 cells"),
        ("a.gz", gzip.compress(b"one\n" * 99, mtime=0)[:-9], "Cannot read"),
    ],
)
def test_faults_name_their_place(tmp_path, name, data, message):
    with pytest.raises(PromptError, match=message):
        read(tmp_path, name, data)


@pytest.mark.parametrize(
    "line",
    [
        '{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}',
        '{"messages": [{"role": "user", "content": "Q"}], "completion": "A"}',
    ],
)
def test_the_answer_is_not_part_of_the_prompt(tmp_path, line):
    (example,) = read(tmp_path, "a.jsonl", line)
    assert (example.prompt, example.response) == ([{"role": "user", "content": "Q"}], "A")
