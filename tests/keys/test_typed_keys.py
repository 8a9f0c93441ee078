"""Dates, times, decimals and UUIDs as keys, compared with a dict and `sorted`."""

import decimal
import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import job_file, listed, pairs_of, run_inline, write

import mapmill as mr
from mapmill.client.inline import InlineExecutor
from mapmill.columns import values
from mapmill.columns.nanoseconds import with_ns
from mapmill.driver.options import Options
from mapmill.driver.run import Run
from mapmill.keys.hashing import hash_partitions
from mapmill.keys.normalized import normalize
from mapmill.keys.plain import key_column, plain_key, recognise_keys, same_key
from mapmill.keys.sort import distinct, distinct_of_many, sort_keys
from mapmill.spec.job import JobCode

YORK, TORONTO = ZoneInfo("America/New_York"), ZoneInfo("America/Toronto")
EAST = timezone(timedelta(hours=2))
DAY, NOON, ID = date(2024, 3, 1), datetime(2024, 3, 1, 12), UUID(int=5)
REPEATED, SKIPPED = datetime(2024, 11, 3, 1, 30), datetime(2024, 3, 10, 2, 30)
EXACT = decimal.Context(prec=9000)


def near(number):
    """The number in each type that can hold it, and its closest neighbours."""
    exact = Decimal(number)
    found = [number, exact, *(EXACT.add(exact, Decimal(by)) for by in ("1e-40", "-1e-40", ".50"))]
    return found + ([number + 1, number - 1] if type(number) is int else [])


EDGES = [0, 1, 0.1, 5e-324, 2**53, 2**53 + 2, 2**63, 2**63 - 1024, 2**64, 1.7976931348623157e308]
TEXTS = ["1.0", "0.1", "0.10", "1e-999999999", "2e-999999999", "0e999999999", "1e4299", "Infinity"]
NUMBERS = [each for edge in [*EDGES, 10**400] for sign in (1, -1) for each in near(sign * edge)]
NUMBERS += [Decimal(sign + text) for text in [*TEXTS, "1e400"] for sign in "+-"]
NUMBERS += [math.inf, -math.inf, True, 1.0, 10**4299, 10**5000, -(10**5000)]


def around(moment, zones):
    minutes = range(-120, 121, 30)
    walls = [moment + timedelta(minutes=count) for count in minutes]
    plain = [at.replace(tzinfo=zone, fold=n) for at in walls for zone in zones for n in (0, 1)]
    return plain + [with_ns(at, 7) for at in plain]


def with_nanoseconds(strategy):
    return st.builds(with_ns, strategy, st.sampled_from([0, 0, 1, 999]))


OFFSETS = st.sampled_from([UTC, EAST, timezone(-timedelta(hours=23, seconds=1))])
KINDS = [
    st.none(),
    st.sampled_from(NUMBERS) | st.decimals(allow_nan=False) | st.floats(allow_nan=False),
    st.text(max_size=2),
    st.binary(max_size=2),
    st.just(()),
    st.dates(),
    with_nanoseconds(st.datetimes()),
    with_nanoseconds(st.datetimes(timezones=OFFSETS)) | st.sampled_from(around(NOON, [UTC, EAST])),
    with_nanoseconds(st.times()),
    st.times(timezones=OFFSETS),
    with_nanoseconds(st.timedeltas()),
    st.uuids(),
]


def assert_as_python(keys, rank=lambda key: key):
    """Equal and ordered as `rank` says, alone and in a column, with one partition each."""
    column = values.encode(keys)
    numbers = {}
    expected = [numbers.setdefault(rank(key), len(numbers)) for key in keys]
    assert distinct(column)[1].tolist() == expected
    for descending in (False, True):
        rows = sorted(range(len(keys)), key=lambda row: rank(keys[row]), reverse=descending)
        assert sort_keys(column, descending)[0].tolist() == rows
    alone = [values.encode([key]) for key in keys]
    assert normalize(column).to_pylist() == [normalize(each)[0].as_py() for each in alone]
    pickled = values.from_pickles(list(map(values.dumps, keys)))
    assert hash_partitions(column, 997).tolist() == hash_partitions(pickled, 997).tolist()


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data())
def test_keys_group_and_sort_as_in_python(data):
    kinds = data.draw(st.lists(st.integers(0, len(KINDS) - 1), min_size=1, max_size=3))
    drawn = st.one_of([st.tuples(st.just(kind), KINDS[kind]) for kind in kinds])
    ranked = data.draw(st.lists(drawn, min_size=1, max_size=8)) * 2
    kind_of = {id(key): kind for kind, key in ranked}
    keys = [key for _, key in ranked]
    assert_as_python(keys, lambda key: (kind_of[id(key)], key))
    pairs = list(zip(keys, reversed(keys), strict=True))
    assert_as_python(pairs, lambda pair: tuple((kind_of[id(key)], key) for key in pair))


def test_decimals_are_numbers_whatever_the_context():
    assert_as_python(NUMBERS)
    assert_as_python([(key, tail) for key in NUMBERS[:40] for tail in (-1, 9)])
    expected = normalize(values.encode(NUMBERS))
    strict = decimal.Context(prec=1, capitals=0, traps=list(decimal.getcontext().traps))
    with decimal.localcontext(strict):
        assert normalize(values.encode(NUMBERS)) == expected
    nans = values.encode([Decimal("NaN"), math.nan, Decimal("-NaN7")])
    assert distinct(nans)[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("moment", [REPEATED, SKIPPED])
def test_times_near_a_change_of_clocks_are_as_in_python(moment):
    assert with_ns(moment.replace(fold=1), 7).fold == 1
    assert_as_python(around(moment, [YORK]))
    assert_as_python(around(moment, [None]))
    keys = around(moment, [YORK, TORONTO]) + around(moment + timedelta(hours=5), [UTC])
    numbers = {}
    expected = [numbers.setdefault(key, len(numbers)) for key in keys]
    assert distinct(values.encode(keys))[1].tolist() == expected
    assert [same_key(keys[16], key) for key in keys] == [keys[16] == key for key in keys]


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 22])
@pytest.mark.parametrize("descending", [False, True])
def test_a_shuffle_gives_each_key_in_order_and_in_its_first_form(buffer_bytes, descending):
    midnight = datetime(2024, 3, 1)
    groups = [
        [Decimal("0.1"), Decimal("0.10")],
        [0.1],
        [Decimal("1.0"), 1, 1.0],
        [(DAY, ID), (DAY, ID)],
        [DAY],
        [midnight, midnight.replace(fold=1)],
        [with_ns(midnight, 1), np.datetime64("2024-03-01T00:00:00.000000001")],
        [NOON.replace(tzinfo=EAST), NOON.replace(hour=10, tzinfo=UTC)],
        [time(1), time(1, tzinfo=YORK)],
        [time(3, tzinfo=EAST), time(1, tzinfo=UTC)],
        [timedelta(-1)],
        [ID, UUID(int=5, is_safe=SafeUUID.safe)],
    ]
    step = mr.Step(
        lambda _, line: [(key, 1) for keys in groups for key in keys[int(line) :][:1]],
        combiner=lambda key, counts: [(plain_key(key), sum(counts))],
        reducer=mr.sum,
        total_order=True,
        descending=descending,
        reducers=3,
    )
    paths = [write(f"in/{at}.txt", f"{at}\n") for at in range(3)]
    expected = [(keys[0], len(keys)) for keys in groups][:: -1 if descending else 1]
    assert repr(pairs_of(step, paths, buffer_bytes=buffer_bytes)) == repr(expected)


@pytest.mark.parametrize(
    "key_of",
    [
        lambda n: DAY + timedelta(n),
        lambda n: NOON.replace(tzinfo=YORK) + timedelta(n),
        lambda n: (Decimal(n) / 10, UUID(int=n)),
    ],
)
def test_many_pairs_of_one_shape_reach_sorted_values(key_of):
    def mapper(_, line):
        for n in range(100):
            yield key_of(n % 5), -int(line)

    step = mr.Step(mapper, reducer=listed, sort_values=True, reducers=1)
    found = pairs_of(step, write("in.txt", "".join(f"{n}\n" for n in range(9))))
    assert repr(found) == repr([(key_of(n), sorted([*range(-8, 1)] * 20)) for n in range(5)])


def test_many_times_are_numbered_and_spread_like_integers():
    seconds = np.arange(120_000) % 70_000
    keys = key_column(recognise_keys(seconds.astype("M8[s]")), len(seconds))
    found, codes = distinct_of_many(keys)
    assert len(found) == 70_000 and found.take(codes) == keys
    days = key_column(recognise_keys(np.arange(40_000).astype("M8[D]")), 40_000)
    for column in (found, days):
        sizes = np.bincount(hash_partitions(column, 32))
        assert sizes.max() < 1.12 * sizes.mean()


def test_subclasses_and_numpy_times_count_as_their_plain_value():
    import pandas as pd

    def subclass(kind):
        return type("Own", (kind,), {})

    second_pass = pd.Timestamp("2024-11-03 06:30", tz="UTC").tz_convert(YORK)
    cases = [
        (subclass(date)(2024, 3, 1), DAY),
        (subclass(datetime)(2024, 3, 1, 12), NOON),
        (subclass(timedelta)(-1, 2), timedelta(-1, 2)),
        (subclass(Decimal)("1.50"), Decimal("1.50")),
        (subclass(UUID)(int=5), ID),
        (pd.Timestamp(NOON), NOON),
        (pd.Timestamp("2024-03-01 12:00:00.000000007"), with_ns(NOON, 7)),
        (second_pass, REPEATED.replace(tzinfo=timezone(timedelta(hours=-5)))),
        (pd.Timedelta(-1), with_ns(timedelta(microseconds=-1), 999)),
        (pd.NaT, None),
        (np.datetime64("NaT", "s"), None),
        (np.datetime64("2024-03"), DAY),
        (np.datetime64("2024-03-01T12"), NOON),
        (np.timedelta64(-1, "ns"), with_ns(timedelta(microseconds=-1), 999)),
        (np.timedelta64(2, "D"), timedelta(2)),
    ]
    assert repr([plain_key(key) for key, _ in cases]) == repr([plain for _, plain in cases])


@pytest.mark.parametrize(
    "key, message",
    [
        (Decimal("sNaN"), "a signaling NaN cannot be a key"),
        (Decimal("-1e999999999"), r"nearer to zero than 1E\+4300"),
        (np.timedelta64(1, "M"), "cannot hold the key"),
        (np.datetime64("12000-01-01"), "cannot hold the key"),
    ],
)
def test_a_key_that_has_no_place_names_its_record(key, message):
    step = mr.Step(lambda _, n: [(key if n == 500 else Decimal(n), 1)], reducer=mr.sum)
    with pytest.raises(mr.JobFailed, match=f"(?s){message}.*record: 500"):
        mr.test(step, list(range(501)))


def test_a_batch_mappers_keys_are_those_of_a_record_mapper():
    utc, hour = NOON.replace(tzinfo=UTC), timedelta(hours=1)
    passes = [REPEATED.replace(tzinfo=timezone(-hours * hour)) for hours in (4, 5)]
    exact = [NOON, with_ns(NOON, 1), NOON + hour]
    cases = [
        (pa.array([DAY, date.min]), [DAY, date.min]),
        (pa.array([DAY, None], pa.date64()), [DAY, None]),
        (pa.array([DAY], pa.date64()), [DAY]),
        (pa.array([DAY, DAY]).dictionary_encode(), [DAY, DAY]),
        (pa.array([utc], pa.timestamp("s", "UTC")), [utc]),
        (pa.array(passes, pa.timestamp("us", "America/New_York")), passes),
        (pa.array([time(1)], pa.time32("ms")), [time(1)]),
        (pa.array([Decimal("1.50"), None]), [Decimal("1.50"), None]),
        (pa.array([ID.bytes], pa.uuid()), [ID]),
        (np.array([DAY, None], "M8[D]"), [DAY, None]),
        (np.array([NOON, NOON, NOON + hour], "M8[ns]") + np.array([0, 1, 0], "m8[ns]"), exact),
        (np.array([3600], "m8[s]"), [hour]),
        (np.array([1], "m8[h]"), [hour]),
    ]
    for array, keys in cases:
        column = key_column(recognise_keys((array, 1)), len(keys))
        assert repr(values.decode(column)) == repr([(key, 1) for key in keys])
        assert normalize(column) == normalize(values.encode([(key, 1) for key in keys]))


def test_a_batch_mapper_may_refill_its_array_of_times():
    @mr.batch
    def mapper(_, batch):
        moments = np.array([NOON], "M8[us]")
        yield pa.array(moments), 1
        moments += np.timedelta64(1, "D")
        yield moments, 2

    found = pairs_of(mr.Step(mapper, reducer=mr.sum), write("in.txt", "x\n"))
    assert found == [(NOON, 1), (NOON + timedelta(1), 2)]


@pytest.mark.parametrize(
    "key, text",
    [
        (DAY, "2024-03-01"),
        (NOON.replace(tzinfo=EAST), "2024-03-01T12:00:00+02:00"),
        (time(1, 2), "01:02:00"),
        (timedelta(1, 30.5), "P1DT30.5S"),
        (timedelta(seconds=-90), "-PT90S"),
        (timedelta(), "PT0S"),
        (Decimal("1.50"), "1.50"),
        (ID, str(ID)),
    ],
)
def test_every_output_format_holds_the_key(key, text):
    step, path = mr.Step(lambda *_: [(key, 1)], reducer=mr.sum), write("in.txt", "x\nx\n")
    expected = {
        "txt": f"{text}\t2\n",
        "jsonl": f'{{"key":"{text}","value":2}}\n',
        "csv": f"key,value\n{text},2\n",
    }
    for ending, content in expected.items():
        run_inline(step, path, f"out.{ending}")
        assert Path(f"out.{ending}").read_text() == content
    run_inline(step, path, "out.parquet")
    assert pq.read_table("out.parquet").to_pylist() == [{"key": key, "value": 2}]


def test_a_shuffle_of_dates_and_datetimes_is_noted():
    step = mr.Step(lambda _, key: [(key, 1)], reducer=mr.sum)
    keys = [DAY, NOON.replace(fold=1), NOON.replace(tzinfo=EAST)]
    assert "mix aware datetime and date and naive datetime" in mr.test(step, keys).summary.notes[0]
    assert mr.test(step, [Decimal(1), 2]).summary.notes == []


def summed(items, reducer=mr.sum, **step):
    paths = [write(f"in/{at}.txt", f"{at}\n") for at in range(2)]
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    job = mr.Step(lambda _, at: [("k", item) for item in halves[int(at)]], reducer=reducer, **step)
    return [value for _, value in pairs_of(job, paths)]


@pytest.mark.parametrize(
    "item, total",
    [
        ((1, 0.5, True), (3000, 1500.0, 3000)),
        ((1, (2, 3)), (3000, (6000, 9000))),
        ((2**62, Decimal("0.10")), (3000 * 2**62, Decimal("300.00"))),
        ((1,) * 20, (3000,) * 20),
        ((), ()),
    ],
)
def test_sum_adds_tuples_item_by_item(item, total):
    assert repr(summed([item] * 3000)) == repr([total])
    assert repr(list(mr.sum("k", [item] * 3000))) == repr([("k", total)])


def test_tuples_of_numbers_are_summed_in_columns(monkeypatch):
    monkeypatch.setattr("mapmill.job.builtins._total", None)
    assert summed([(1, 0.5), (2, 0.25)] * 2) == [(6, 1.5)]


@pytest.mark.parametrize("items", [[(1, 2), (1, 2, 3)], [(1, 2), 3], [3, (1, 2)], [("a",), ("b",)]])
def test_sum_refuses_tuples_that_do_not_match(items):
    with pytest.raises(mr.JobFailed, match=r"(?s)(cannot add|unsupported operand).*key: +'k'"):
        summed(items)


def test_top_ranks_by_a_function_and_keeps_ties_in_input_order():
    rows = [{"n": n, "score": score} for n, score in enumerate([math.nan, 1, 5, 2, 5, 9, 5, 0])]
    best = summed(rows, mr.top(3, key=lambda row: row["score"]))
    assert [row["n"] for row in best] == [5, 2, 4]
    with pytest.raises(mr.UsageError, match="key must be a function"):
        mr.top(3, key="score")


def test_a_top_combiner_with_another_key_function_still_runs():
    least, greatest = mr.top(1, key=lambda n: -n), mr.top(1, key=lambda n: n)
    assert summed([1, 2, 3, 4], greatest, combiner=least) == [3]


def looked_up(side_keys, key, look_up):
    job = mr.Job(
        mr.Step(lambda *_: [(each, "found") for each in side_keys], name="codes"),
        mr.Step(lambda *_: [(None, look_up(mr.side("codes"), key))], input="input", side="codes"),
    )
    return mr.test(job, ["x"])


def by_index(table, key):
    try:
        return table[key]
    except KeyError as error:
        return error.args


@pytest.mark.parametrize("look_up", [lambda t, key: t.get(key), lambda t, key: key in t, by_index])
def test_a_side_lookup_of_another_kind_is_noted(look_up):
    result = looked_up(["200", None], 200, look_up)
    assert list(result.pairs()) == [(None, look_up({}, 200))]
    (note,) = result.summary.notes
    assert "the keys of codes are str, but mr.side looked up number" in note


@pytest.mark.parametrize(
    "side_keys, key",
    [(["200"], "404"), (["200"], None), (["200", 1], 2), ([1], Decimal(2)), ([], 1), ([1], 1j)],
)
def test_an_ordinary_miss_in_a_side_step_is_not_noted(side_keys, key):
    assert looked_up(side_keys, key, lambda table, key: table.get(key)).summary.notes == []


def test_later_side_lookups_are_the_dicts_own():
    def look_up(table, key):
        return {table.get(key) for _ in range(2000)}, type(table).get is dict.get

    assert list(looked_up([DAY], DAY, look_up).pairs()) == [(None, ({"found"}, True))]


@pytest.mark.slow
def test_a_server_gives_typed_keys_and_the_note_on_side_lookups(user):
    code = """
        from datetime import date
        import mapmill as mr

        def days(source, line):
            yield date.fromisoformat(line), (1, 2)

        def look_up(day, totals):
            yield day, (*totals, str(day) in mr.side("days"))

        job = mr.Job(mr.Step(days, reducer=mr.sum, name="days"), mr.Step(look_up, side="days"))
    """
    path = write("in.txt", "2024-03-01\n" * 2)
    said = user.cli("run", job_file(code), path, "--on", "server", "-o", "out").stderr
    assert Path("out/part-00000.txt").read_text() == "2024-03-01\t[2,4,false]\n"
    assert "the keys of days are date, but mr.side looked up str" in said


def moments(zone, start):
    """Every half hour of five days, by the wall clock and with each `fold`."""
    walls = [start + timedelta(minutes=30 * count, microseconds=count) for count in range(240)]
    return [at.replace(tzinfo=zone, fold=fold) for fold in (0, 1) for at in walls]


@pytest.mark.parametrize(
    "name, start",
    [
        ("America/New_York", datetime(2024, 11, 1)),
        ("America/New_York", datetime(2024, 3, 8)),
        ("America/New_York", datetime(1883, 11, 16)),  # The offset had seconds until then.
        ("Pacific/Apia", datetime(2011, 12, 28)),  # It skipped a whole day.
        ("Asia/Tokyo", datetime.min),
        ("America/New_York", datetime(9999, 12, 27)),
    ],
)
def test_datetimes_in_a_named_zone_are_a_column_that_gives_them_back(name, start):
    keys = moments(ZoneInfo(name), start)
    column = values.encode(keys)
    assert repr(values.decode(column)) == repr(keys)
    assert normalize(column) == normalize(values.from_pickles(list(map(values.dumps, keys))))
    if 1 < start.year < 9999:
        assert values.encode(keys[:24]).type == pa.timestamp("us", name)


def test_zones_that_a_name_would_not_give_back():
    for zone in (ZoneInfo("UTC"), ZoneInfo.no_cache("Asia/Tokyo")):
        keys = [NOON.replace(tzinfo=zone)]
        column = values.encode(keys)
        assert column.type == values.PICKLES and repr(values.decode(column)) == repr(keys)


def test_a_zoned_column_with_a_repeated_hour():
    hours = [datetime(2024, 10, 30, tzinfo=UTC) + timedelta(hours=n) for n in range(200)]
    table = pa.table({"at": pa.array(hours, pa.timestamp("us", "America/New_York"))})
    assert mr.test(mr.Step(lambda _, row: [(None, row)]), table).to_arrow().equals(table)

    def by_hour(_, rows):
        yield (rows["at"], "x"), 1

    by_instant = mr.test(mr.Step(mr.batch(lambda *both: by_hour(*both)), reducer=mr.sum), table)
    assert [at.astimezone(UTC) for (at, _), _ in by_instant.pairs()] == hours
    assert by_instant.summary.notes == []
    by_clock = mr.test(mr.Step(by_hour, reducer=mr.sum), table)
    assert [(at.hour, n) for (at, _), n in by_clock.pairs() if n > 1] == [(1, 2)]
    assert "a change of clocks repeats" in by_clock.summary.notes[0]
    assert by_clock.to_arrow().schema.types[0][0].type == pa.timestamp("us", "UTC")
    assert mr.test(mr.Step(by_hour, reducer=mr.sum), table[:90]).summary.notes == []


@pytest.mark.parametrize(
    "options, end", [({"output_format": "mr-out"}, " 2\n"), ({"output_format": "tsv"}, "\t2\n")]
)
def test_typed_keys_come_back_from_the_cache_and_on_resume(options, end):
    keys = [Decimal("1.50"), DAY, NOON.replace(tzinfo=YORK), ID]
    texts = ["1.50", "2024-03-01", "2024-03-01T12:00:00-05:00", str(ID)]
    mapped, broken = [], [True]

    def mapper(_, line):
        mapped.append(line)
        return [(key, 1) for key in keys]

    def reducer(key, counts):
        assert not broken
        yield key, sum(counts)

    path, step = write("in.txt", "x\ny\n"), mr.Step(mapper, reducer=reducer, reducers=1)
    failing = Run(JobCode(), [path], Options("a", max_attempts=1, **options), how_to_resume=str)
    with pytest.raises(mr.JobFailed):
        failing.on(InlineExecutor(mr.Job(step)))
    broken.clear()
    resumed = Run(JobCode(), [path], Options("a", resume=True, **options), how_to_resume=str)
    resumed.on(InlineExecutor(mr.Job(step)))
    assert len(mapped) == 2
    for output in "bc":
        run_inline(step, path, output, incremental=True, **options)
    assert len(mapped) == 4
    for output in "abc":
        (part,) = (each for each in Path(output).iterdir() if each.name[0] != "_")
        assert part.read_text().endswith("".join(text + end for text in texts))
