"""Where the server is, and how to get in. The names and rules are those of the command line."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

Pem = str | os.PathLike[str] | bytes

DEFAULT_ADDRESS = "127.0.0.1:7450"
USUAL_PORTS = {"http://": 80, "https://": 443}
CHANNEL_OPTIONS = (
    # The longest prompt, with every token's top logprobs, fits in this.
    ("grpc.max_receive_message_length", 256 << 20),
    ("grpc.http2.max_pings_without_data", 0),
    # Calls fail at once between attempts to connect, so those must be as frequent as the retries.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # Like the command line, it calls the coordinator directly, whatever `http_proxy` and the like say.
    ("grpc.enable_http_proxy", 0),
    # Despite its name, this is how long connecting may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
)
# How long a connection may be silent before a ping, and how long that may go unanswered. With another coordinator to
# turn to, a silent one is given up sooner.
PATIENT_MS, BRISK_MS = (30_000, 30_000), (1000, 5000)


def addresses(given: str | Sequence[str] | None) -> list[str]:
    given = given or variable("server") or DEFAULT_ADDRESS
    return [address.strip() for address in (given.split(",") if isinstance(given, str) else given)]


class Target:
    def __init__(
        self,
        address: str,
        api_key: str | None,
        tls_ca: Pem | None,
        tls_cert: Pem | None,
        tls_key: Pem | None,
        tls_name: str | None,
        has_others: bool,
    ) -> None:
        parts = re.fullmatch(r"(https?://)?([\w.-]+|\[[\w:.%]+\])(?::(\d{1,5}))?/?", address)
        if not parts or not (parts[1] or parts[3]):
            raise ValueError(f"the address {address!r} is not HOST:PORT or https://HOST")
        scheme, host, port = parts.groups()
        self.address = f"{host}:{port or USUAL_PORTS[scheme]}"
        interval, timeout = BRISK_MS if has_others else PATIENT_MS
        self._options = (
            *CHANNEL_OPTIONS,
            ("grpc.keepalive_time_ms", interval),
            # Which of these two counts depends on gRPC's version.
            ("grpc.keepalive_timeout_ms", timeout),
            ("grpc.http2.ping_timeout_ms", timeout),
        )

        api_key = variable("api_key") if api_key is None else api_key
        self.metadata = (("authorization", f"Bearer {key(api_key)}"),) if api_key else ()

        authority, chain, secret = pem(tls_ca, "tls_ca"), pem(tls_cert, "tls_cert"), pem(tls_key, "tls_key")
        if secret and b"ENCRYPTED" in secret:
            raise ValueError("the TLS key of tls_key is encrypted; `openssl pkey` writes it without its passphrase")
        if (chain is None) != (secret is None):
            raise ValueError("tls_cert and tls_key go together")
        self._name = tls_name or variable("tls_name")
        is_secure = scheme == "https://" or authority or chain or self._name
        if is_secure and scheme == "http://":
            raise ValueError(f"the address {address!r} has no TLS, but a TLS setting is given")
        self._credentials = grpc.ssl_channel_credentials(authority, secret, chain) if is_secure else None

    def dial(self, library: ModuleType) -> Any:
        """A channel of `grpc` or of `grpc.aio`."""
        # Without the scheme, a host called `unix` or `dns` would be taken for one.
        target = f"dns:///{self.address}"
        if self._credentials is None:
            return library.insecure_channel(target, self._options)
        name = (("grpc.ssl_target_name_override", self._name),) if self._name else ()
        return library.secure_channel(target, self._credentials, self._options + name)


def variable(setting: str) -> str | None:
    return os.environ.get(f"SKEIN_{setting.upper()}") or None


def key(given: str) -> str:
    if given.startswith("@"):
        given = next(iter(read_text(Path(given[1:])).split()), "")
    if not re.fullmatch(r"[!-~]{1,1024}", given):
        raise ValueError("a key has 1 to 1,024 printable ASCII characters, and no space")
    return given


def pem(given: Pem | None, setting: str) -> bytes | None:
    given = variable(setting) if given is None else given
    if given is None:
        return None
    text = given if isinstance(given, bytes) else read_text(Path(given)).encode()
    if b"-----BEGIN" not in text:
        raise ValueError(f"{setting} is not PEM")
    return text


def read_text(path: Path) -> str:
    data = path.read_bytes()
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
