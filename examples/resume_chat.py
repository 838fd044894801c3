"""A chat that resumes next week without being read again. All that it keeps is the id of a state.

python resume_chat.py chat.id "My name is Marika."
python resume_chat.py chat.id "What is my name?"
"""

import sys
from datetime import timedelta
from pathlib import Path

import skein

bookmark, message = Path(sys.argv[1]), sys.argv[2]
before = bookmark.read_text() if bookmark.exists() else None

with skein.Client() as client:
    stream = client.chat_stream(message, state=before, save=True, ttl=timedelta(days=30))
    for piece in stream:
        print(piece.text, end="", flush=True)
    reply = stream.reply()
    print(f"\n({reply.usage.cached_tokens} of {reply.usage.prompt_tokens} prompt tokens came from the state)")

    assert reply.state
    bookmark.write_text(reply.state.id)
    if before:
        client.delete_state(before)
