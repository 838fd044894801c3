"""Serves a tuned state (`time_state` tensors in a `.pth` or `.st` file) under a name.

python persona.py marika.st "What is my name?"

OpenAI's clients then reach it as `model="marika"`. Importing the same file again changes nothing.
"""

import sys
from pathlib import Path

import skein

file, question = Path(sys.argv[1]), sys.argv[2]

with skein.Client() as client:
    persona = client.import_state(file.read_bytes(), name=file.stem)
    print(f"Without it: {client.chat(question).text}")
    print(f"As {persona.id}: {client.chat(question, state=persona).text}")
