"""The Python client of Skein, a distributed inference server for RWKV language models.

>>> with skein.Client("127.0.0.1:7450") as client:
...     first = client.chat("My name is Marika.", save=True)
...     client.chat("What is my name?", state=first.state).text
'Your name is Marika.'
"""

from ._blocking import Client, Stream
from ._client import AsyncClient
from ._errors import Error, SaveError
from ._requests import ChatOptions, ModelOptions, Options, SaveOptions
from ._stream import AsyncStream
from ._types import (
    Message,
    Model,
    ModelStatus,
    Owner,
    Piece,
    Ranking,
    Reply,
    Sample,
    Score,
    State,
    Status,
    Token,
    Tool,
    ToolCall,
    Usage,
)

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "ChatOptions",
    "Client",
    "Error",
    "Message",
    "Model",
    "ModelOptions",
    "ModelStatus",
    "Options",
    "Owner",
    "Piece",
    "Ranking",
    "Reply",
    "Sample",
    "SaveError",
    "SaveOptions",
    "Score",
    "State",
    "Status",
    "Stream",
    "Token",
    "Tool",
    "ToolCall",
    "Usage",
]
