"""Gives each line of a file the most likely of some answers. Memory does not grow with the file.

python classify.py sums.txt 7 12 42
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import skein

path, labels = sys.argv[1], sys.argv[2:]

with skein.Client() as client, ThreadPoolExecutor(32) as pool, open(path, encoding="utf-8-sig") as file:

    def classify(line: str) -> str:
        ranking = client.rank([{"role": "user", "content": line}], labels)
        return f"{ranking.best}\t{ranking.logprobs[ranking.best]:.3f}\t{line}"

    lines = filter(None, map(str.strip, file))
    while batch := list(islice(lines, 1024)):
        print(*pool.map(classify, batch), sep="\n")
