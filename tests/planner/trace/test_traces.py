import json

import pytest

from disagg_server.planner.trace.model import TraceError, TraceRequest
from disagg_server.planner.trace.read import read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-16 23:59:59.5000000,4808,10\n2024-03-17 00:00:01.0000000,12000,1027\n"
AZURE_REQUESTS = (TraceRequest(0, 4808, 10), TraceRequest(1.5, 12000, 1027))
ROWS = [
    {"timestamp": 1000, "input_length": 1100, "output_length": 5, "hash_ids": [7, 8, 9]},
    {"timestamp": 2500, "input_length": 1024, "output_length": 9, "hash_ids": [7, 9]},
]
MOONCAKE = "".join(f"{json.dumps(row)}\n" for row in ROWS)
# The second 9 follows another prefix, so it is another block.
MOONCAKE_REQUESTS = (TraceRequest(0, 1100, 5, (0, 1, 2)), TraceRequest(1.5, 1024, 9, (0, 3)))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, **options)

    return read


def with_times(first, second):
    return f'{HEADER}"{first}",4808,10\n"{second}",12000,1027\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    assert read(AZURE.replace("\n", newline).encode(encoding)).requests == AZURE_REQUESTS
    assert read(MOONCAKE.replace("\n", newline).encode(encoding)).requests == MOONCAKE_REQUESTS


@pytest.mark.parametrize(
    "content",
    [
        AZURE.replace(",", "\t"),
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ",").replace("4808", "4.808"),
        AZURE.replace("4808", '"4,808"').replace("12000", '"12,000"'),
        AZURE.replace("4808", "4808.0").replace("12000", "1.2E+04"),
        AZURE.replace("12000", "12\u00a0000"),
        ("Café, March\n,,\n" + AZURE.replace("\n", ",,\n\n")).encode("cp1252"),
        AZURE.replace(HEADER, ' "Timestamp", Context Tokens ,generated_tokens\n'),
        AZURE.replace("10\n", f"10\n{HEADER}"),
        "note,GeneratedTokens,TIMESTAMP,ContextTokens\n"
        '"a,\nb",1027,2024-03-17 00:00:01,12000\n,10,2024-03-16 23:59:59.5,4808',
        with_times("3/16/2024 11:59:59.5 PM", "3/17/2024 12:00:01 AM"),
        with_times("16.03.24 23:59:59,5", "17.03.24 00:00:01"),
        with_times("Sat, March 16, 2024 23:59:59.5", "17-Mar-2024 0:00:01"),
        with_times("2024-03-16T23:59:59.5Z", "2024-03-17T05:30:01+05:30"),
        with_times("01/02/2024 10:00:00", "01/02/2024 10:00:01.5"),
    ],
)
def test_azure_however_it_is_saved(read, content):
    assert read(content).requests == AZURE_REQUESTS


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ROWS, indent=2),
        "# exported\n\n" + "\n\n".join(json.dumps(row) for row in reversed(ROWS)),
        MOONCAKE.replace("1100", '"1100"').replace("1024", "1024.0").replace("time", "Time"),
        'timestamp,input_length,output_length,hash_ids\n1000,1100,5,"[7, 8, 9]"\n2500,1024,9,7 9',
    ],
)
def test_mooncake_however_it_is_saved(read, content):
    assert read(content).requests == MOONCAKE_REQUESTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_times("01/02/2024 10:00", "02/02/2024 10:00"), "line 3: timestamp .* two ways"),
        (with_times("59:59.5", "00:01.0"), "line 2: timestamp .* a date and a time"),
        (with_times("2024-02-28 10:00", "2024-02-30 10:00"), "line 3: .* a real one"),
        (with_times("2024-02-28 10:00", "2024-02-28 13:00 PM"), "line 3: .* no such hour"),
        (with_times("45367.5", "45367.6"), "line 2: .* --time_unit"),
        (AZURE.replace("12000", "12.000"), "line 3: .* '12.000' can be read in two ways"),
        (AZURE.replace("12000", "12,000"), "line 3: has more values"),
        (AZURE.replace("12000", "12.5"), "line 3: .* whole number"),
        (AZURE.replace("1027", "-1"), "line 3: the answer's length is '-1'"),
        (AZURE.replace("12000", "0"), "line 3: the prompt's length is 0"),
        ("Title\n\n" + AZURE.replace("12000", ""), "line 5: the prompt's length is empty"),
        (AZURE.replace(",1027", ""), "line 3: has 2 of"),
        (AZURE + "Total,16808,1037", "line 4: timestamp is 'Total'"),
        (AZURE + "TIMESTAMP,GeneratedTokens,ContextTokens", "line 4: is a header unlike"),
        (AZURE.replace("Generated", "Other"), "line 1: the header has no GeneratedTokens"),
        (AZURE.replace("Tokens\n", "Tokens,timestamp\n"), "line 1: has timestamp twice"),
        ("id,timestamp,input_length,output_length\n1,0,5,5\nTotal,0,5,5", "line 3: .* totals"),
        ("timestamp,input_length\n0,5", "line 1: the header has no output_length"),
        (HEADER, "has no requests"),
        ("", "is empty"),
        ("\ufeff\r\n", "is empty"),
        (MOONCAKE.replace("[7, 9]", "[7, 9], "), "line 2: is not valid JSON. .*comma"),
        (bytes(range(256)), "neither Mooncake"),
        (b"PK\x03\x04", "Save it as CSV"),
        (MOONCAKE[:-9], "line 2: is not valid JSON"),
        (MOONCAKE + "\n3", "line 4: is not a JSON object"),
        (MOONCAKE.replace('"output_length": 9,', ""), "line 2: has no output_length"),
        (MOONCAKE.replace("2500", "NaN"), "line 2: timestamp is nan"),
        (MOONCAKE.replace("1024", "true"), "line 2: the prompt's length is True"),
        (MOONCAKE.replace("[7, 9]", "[7, null]"), "line 2: hash_ids must be"),
        (MOONCAKE.replace("1024", "32"), "line 2: .* --trace_block_size"),
    ],
)
def test_a_bad_trace_is_named_by_its_line(read, content, message):
    with pytest.raises(TraceError, match=f"trace: .*{message}"):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(TraceError, match="absent: cannot read"):
        read_trace(tmp_path / "absent")


def test_the_unit_of_plain_timestamps(read):
    assert read(with_times("45367.5", "45367.75"), time_unit="days").duration == 6 * 3600
    assert read(MOONCAKE, time_unit="s").duration == 1500


def test_a_part_starts_at_zero(read):
    trace = read(MOONCAKE)
    assert trace.part(1, 2).requests == (TraceRequest(0, 1024, 9, (0, 3)),)
    assert trace.reusable_share() == 512 / 2124
    with pytest.raises(TraceError, match="none of the 2"):
        trace.part(2, 5)


def jsonl(times, **more):
    rows = ({"timestamp": at, "input_length": 40, "output_length": 5} | more for at in times)
    return "".join(f"{json.dumps(row)}\n" for row in rows)


BAILIAN = jsonl([0, 2.5], chat_id=1, parent_chat_id=-1, hash_ids=[4, 5, 6])


@pytest.mark.parametrize(
    "content",
    [
        BAILIAN,
        "Parent Chat ID;timestamp;input_length;output_length;hash_ids\n"
        "-1;0;40;5;4 5 6\n0;2,5;40;5;4 5 6\n",
    ],
)
def test_bailian_has_seconds_and_blocks_of_16(read, content):
    trace = read(content)
    assert (trace.duration, trace.tokens_per_block) == (2.5, 16)
    assert trace.notes == (
        "The trace is read in the Bailian format: timestamps are in s, "
        "and each of the hash_ids covers 16 tokens.",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (jsonl([1_700_000_000, 1_700_000_060]), "Unix time in s"),
        (jsonl([17 * 10**14, 17 * 10**14 + 60]), "Unix time in us"),
        (jsonl([17 * 10**11, 17 * 10**11 + 60], parent_chat_id=-1), "Unix time in ms"),
    ],
)
def test_an_ambiguous_unit_needs_the_flag(read, content, message):
    with pytest.raises(TraceError, match=message):
        read(content)
    assert read(content, time_unit="s").notes[0].endswith("timestamps are in s (--time_unit).")


@pytest.mark.parametrize(
    ("times", "warns"),
    [
        ([0, 0.289, 2.5], True),
        ([0, 1, 3], True),
        ([0, 900.5], True),
        ([0, 900], False),
        ([17e11, 17e11 + 900], False),
    ],
)
def test_a_doubtful_unit_gets_a_warning(read, times, warns):
    trace = read(jsonl(times))
    assert trace.duration == (times[-1] - times[0]) / 1000
    assert ("may be seconds" in trace.notes[-1]) == warns


def test_another_block_size_is_named(read):
    with pytest.raises(TraceError, match="Every line fits --trace_block_size 16"):
        read(jsonl([0, 900], hash_ids=[4, 5, 6]))


def test_two_formats_in_one_file(read):
    with pytest.raises(TraceError, match="line 3: has the columns of the Bailian format"):
        read(MOONCAKE + BAILIAN)


def test_json_with_azures_names_has_its_timestamps_in_ms(read):
    trace = read(jsonl([0, 900]).replace("input_length", "ContextTokens"))
    assert [request.arrival for request in trace.requests] == [0, 0.9]
