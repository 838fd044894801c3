"""The channels to a pool's coordinators. Calls go to one of them until it fails, and then to the next."""

from collections.abc import Sequence

from ._channel import Channel
from ._target import Target


class Coordinators:
    def __init__(self, kind: type[Channel], targets: Sequence[Target]) -> None:
        self.addresses = [target.address for target in targets]
        self.channels = [kind(target) for target in targets]
        self.current = 0

    def __len__(self) -> int:
        return len(self.channels)

    def leave(self, failed: int) -> None:
        """Of many calls that fail together, only the first moves on."""
        if self.current == failed:
            self.current = (failed + 1) % len(self)

    async def close(self) -> None:
        for channel in self.channels:
            await channel.close()
