"""For mrjob: the most frequent word of each length."""

from mrjob.job import MRJob
from mrjob.step import MRStep


class MostFrequent(MRJob):
    def words(self, _, line):
        for word in line.split():
            yield word, 1

    def add(self, word, counts):
        yield word, sum(counts)

    def by_length(self, word, counts):
        yield len(word), (sum(counts), word)

    def best(self, length, words):
        yield length, max(words)

    def steps(self):
        return [
            MRStep(mapper=self.words, combiner=self.add, reducer=self.by_length),
            MRStep(reducer=self.best),
        ]


if __name__ == "__main__":
    MostFrequent.run()
