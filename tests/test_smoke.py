import mapmill as mr


def test_words_are_counted():
    job = mr.Step(lambda _, line: [(word, 1) for word in line.split()], reducer=mr.sum)
    assert dict(mr.test(job, ["a b", "a"]).pairs()) == {"a": 2, "b": 1}
