"""Many questions on one long document. It is read once, and the questions are answered at the same time.

python ask_document.py transcript.txt "What is my name?" "Where do I live?"
"""

import asyncio
import sys
from pathlib import Path

import skein


async def main(text: str, questions: list[str]) -> None:
    async with skein.AsyncClient() as client:
        document = await client.create_state([{"role": "user", "content": text}], ttl=3600)
        replies = await asyncio.gather(*(client.chat(question, state=document) for question in questions))

    print(f"The document has {document.tokens} tokens.")
    for question, reply in zip(questions, replies, strict=True):
        print(f"{question} {reply.text} ({reply.usage.prompt_tokens - reply.usage.cached_tokens} tokens read)")


asyncio.run(main(Path(sys.argv[1]).read_text(encoding="utf-8-sig"), sys.argv[2:]))
