"""PolicyClient: the game's side. It imports neither torch, SB3 nor Ray."""

import json
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
from websockets.frames import CloseCode
from websockets.protocol import State
from websockets.sync.client import ClientConnection, connect
from websockets.uri import parse_uri

from sb3buf.distributed._observations import Parts
from sb3buf.distributed._protocol import PATH, Message, authorization, check_returns, pack
from sb3buf.io.states import stored_dtype
from sb3buf.storage.inputs import as_numbers, fit_dtype

_RETRY_SECONDS = 0.1
_LONGEST_REASON = 123  # bytes in a WebSocket close frame


class PolicyClient:
    """Asks a :class:`PolicyServer` for actions, one episode at a time. Use one client for each thread.

    ``ValueError`` from ``get_action`` or ``end_episode`` means that the observation was refused, and
    ``ConnectionError`` that the server is gone. Either ends the episode; ``start_episode`` reconnects.

    :param address: the server's ``address``, such as ``"ws://127.0.0.1:9900"``.
    :param token: the server's token, if it has one.
    :param connect_timeout: seconds for which ``start_episode`` keeps trying to reach the server.
    """

    def __init__(self, address: str, token: str | None = None, *, connect_timeout: float = 60.0) -> None:
        try:
            parse_uri(address)
        except (InvalidURI, ValueError):
            raise ValueError(f"address must look like 'ws://127.0.0.1:9900', not {address!r}") from None
        self.address, self._connect_timeout = address, connect_timeout
        self.bytes_sent = 0
        """The size of the messages sent so far, without WebSocket's and TCP's framing."""
        self._headers = {} if token is None else {"Authorization": authorization(token)}
        self._connection: ClientConnection | None = None
        self._stack = ExitStack()
        self._spaces: dict[str, Any] = {}
        self._episode: str | None = None
        self._acted, self._reward = False, 0.0
        self._info: dict[str, Any] = {}

    def start_episode(self, episode_id: str | None = None) -> str:
        """Begin an episode, connecting if need be. Returns the id that the other methods take."""
        if self._episode is not None:
            raise RuntimeError(f"episode {self._episode!r} is still running; call end_episode() first")
        if self._connection is None or self._connection.state is not State.OPEN:
            self._connect()
        self._episode = uuid.uuid4().hex if episode_id is None else episode_id
        self._acted, self._reward, self._info = False, 0.0, {}
        return self._episode

    def get_action(self, episode_id: str, observation: Any) -> Any:
        """Send one frame, unstacked, and wait for its action. That lasts through the learner's updates."""
        self._check(episode_id)
        reply = self._exchange("step" if self._acted else "start", observation)
        self._acted = True
        action = np.array(reply["action"], stored_dtype(self._spaces["action"]["dtype"]))
        return action if action.ndim else action.item()

    def log_returns(self, episode_id: str, reward: float, info: Mapping[str, Any] | None = None) -> None:
        """Add to the last action's reward, and to its ``info``. Both go with the next observation."""
        self._check(episode_id)
        total = self._reward + float(reward)
        values = {key: value.item() if isinstance(value, np.generic) else value for key, value in (info or {}).items()}
        check_returns(total, values)
        self._reward = total
        self._info.update(values)

    def end_episode(self, episode_id: str, observation: Any, truncated: bool = False) -> None:
        """Send the episode's last frame. ``truncated`` says that a time limit ended it, not the game."""
        self._check(episode_id)
        if self._acted:  # otherwise the server never heard of it
            self._exchange("end", observation, bool(truncated))
        self._episode = None

    def close(self) -> None:
        """Disconnect. A running episode ends on the server as truncated."""
        self._episode = self._connection = None
        self._stack.close()

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, episode_id: str) -> None:
        if self._episode is None or episode_id != self._episode:
            raise RuntimeError(f"episode {episode_id!r} is not running; start_episode() begins a new one")

    def _connect(self) -> None:
        self.close()
        deadline = time.monotonic() + self._connect_timeout
        while True:
            try:
                # Frames are encoded already, and a proxy from the environment should not see the token.
                opened = connect(
                    self.address.rstrip("/") + PATH, additional_headers=self._headers, compression=None, proxy=None
                )
                self._connection = self._stack.enter_context(opened)
                break
            except InvalidStatus as error:
                kind = PermissionError if error.response.status_code == 401 else ConnectionError
                reason = bytes(error.response.body or b"").decode(errors="replace").strip()
                raise kind(f"{self.address} refused this client: {reason:.300}") from None
            except (OSError, WebSocketException) as error:
                if time.monotonic() >= deadline:
                    raise ConnectionError(f"no PolicyServer answered at {self.address}: {error}") from error
                time.sleep(_RETRY_SECONDS)
        self._spaces = self._receive("welcome")

    def _exchange(self, kind: str, observation: Any, truncated: bool = False) -> dict[str, Any]:
        assert self._connection
        reward, info = (0.0, {}) if kind == "start" else (self._reward, self._info)
        try:
            data = pack(Message(kind, self._parts(observation), reward, truncated, info))
        except ValueError as error:
            reason = str(error).encode()[:_LONGEST_REASON].decode(errors="ignore")
            self._connection.close(CloseCode.INVALID_DATA, reason)
            self._fail(ValueError(f"{error}. The episode is over"))
        if kind != "start":  # what was logged before the first action goes with that action
            self._reward, self._info = 0.0, {}
        with suppress(ConnectionClosed):  # the server's last message says why
            self._connection.send(data)
            self.bytes_sent += len(data)
        return self._receive("ended" if kind == "end" else "action")

    def _parts(self, observation: Any) -> Parts:
        keys = [frame["key"] for frame in self._spaces["observation"]]
        if keys != [None] and (not isinstance(observation, Mapping) or set(observation) != set(keys)):
            found = list(observation) if isinstance(observation, Mapping) else type(observation).__name__
            raise ValueError(f"the observation must be a dict with the keys {keys}, not {found}")
        parts = {}
        for key, frame in zip(keys, self._spaces["observation"], strict=True):
            name = "the observation" if key is None else f"observation {key!r}"
            array = as_numbers(observation if key is None else observation[key], name)
            if array.shape != (shape := tuple(frame["shape"])):
                raise ValueError(f"{name} has shape {array.shape}, but the server's space has {shape}")
            parts[key] = fit_dtype(array, stored_dtype(frame["dtype"]), name)
        return parts

    def _receive(self, kind: str) -> dict[str, Any]:
        assert self._connection
        try:
            reply = json.loads(self._connection.recv())
        except ConnectionClosed as error:
            self._fail(ConnectionError(f"the connection to {self.address} ended: {error}"))
        except ValueError:
            reply = None
        except BaseException:  # interrupted: the late reply would be taken for the next one's
            self.close()
            raise
        found = reply.get("type") if isinstance(reply, dict) else None
        if found == "error":
            self._fail(ValueError(f"the server ended the episode: {reply.get('error')}"))
        if found != kind:
            self._fail(ConnectionError(f"{self.address} is not a PolicyServer: it did not answer with {kind!r}"))
        return reply

    def _fail(self, error: Exception) -> NoReturn:
        self.close()
        raise error from None
