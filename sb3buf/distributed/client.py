"""PolicyClient: the game's side. This module imports neither torch, SB3 nor Ray."""

import json
import time
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import numpy as np

from sb3buf.buffers.nests import Nest, check_names
from sb3buf.distributed._observations import to_parts
from sb3buf.distributed._protocol import PATH, Json, authorization, check_returns, pack
from sb3buf.extras import needs_extra
from sb3buf.io.states import stored_dtype

with needs_extra("remote"):
    from websockets.exceptions import ConnectionClosed, InvalidStatus, InvalidURI, WebSocketException
    from websockets.frames import CloseCode
    from websockets.protocol import State
    from websockets.sync.client import ClientConnection, connect
    from websockets.uri import parse_uri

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
        self.address = address
        self.bytes_sent = 0
        """The size of the messages sent so far, without WebSocket's and TCP's framing."""
        self._connect_timeout = connect_timeout
        self._headers = {} if token is None else {"Authorization": authorization(token)}
        self._connection: ClientConnection | None = None
        self._closer = ExitStack()  # holds the connection open
        self._episode_id: str | None = None

    def start_episode(self, episode_id: str | None = None) -> str:
        """Begin an episode, connecting if need be. Returns the id that the other methods take."""
        if self._episode_id is not None:
            raise RuntimeError(f"episode {self._episode_id!r} is still running; call end_episode() first")
        if self._connection is None or self._connection.state is not State.OPEN:
            self.close()
            self._connection = self._connect()
            welcome = self._receive("welcome")
            self._wanted = {entry["key"]: _template(entry) for entry in welcome["observation"]}
            self._action_dtype = stored_dtype(welcome["action"]["dtype"])
        self._has_acted = False
        self._reward = 0.0
        self._info: Json = {}
        self._episode_id = uuid.uuid4().hex if episode_id is None else episode_id
        return self._episode_id

    def get_action(self, episode_id: str, observation: Nest) -> Any:
        """Send one frame, unstacked, and wait for its action. That lasts through the learner's updates."""
        self._check_running(episode_id)
        kind = "step" if self._has_acted else "start"
        self._send(kind, observation)
        reply = self._receive("action")
        self._has_acted = True
        action = np.array(reply["action"], self._action_dtype)
        return action if action.ndim else action.item()

    def log_returns(self, episode_id: str, reward: float, info: Mapping[str, object] | None = None) -> None:
        """Add to the last action's reward, and to its ``info``. Both go with the next observation."""
        self._check_running(episode_id)
        total = self._reward + float(reward)
        values = dict(info or {})
        for key, value in values.items():
            if isinstance(value, np.generic):
                values[key] = value.item()
        check_returns(total, values)
        self._reward = total
        self._info.update(values)

    def end_episode(self, episode_id: str, observation: Nest, truncated: bool = False) -> None:
        """Send the episode's last frame. ``truncated`` says that a time limit ended it, not the game."""
        self._check_running(episode_id)
        if self._has_acted:  # otherwise the server never heard of the episode
            self._send("end", observation, bool(truncated))
            self._receive("ended")
        self._episode_id = None

    def close(self) -> None:
        """Disconnect. A running episode ends on the server as truncated."""
        self._episode_id = None
        self._connection = None
        self._closer.close()

    def __enter__(self) -> "PolicyClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_running(self, episode_id: str) -> None:
        if self._episode_id is None or episode_id != self._episode_id:
            raise RuntimeError(f"episode {episode_id!r} is not running; start_episode() begins a new one")

    def _connect(self) -> ClientConnection:
        """Try to reach the server until it answers, or until ``connect_timeout`` has passed."""
        uri = self.address.rstrip("/") + PATH
        deadline = time.monotonic() + self._connect_timeout
        while True:
            try:
                # Frames are encoded already, and a proxy from the environment should not see the token.
                opening = connect(uri, additional_headers=self._headers, compression=None, proxy=None)
                return self._closer.enter_context(opening)
            except InvalidStatus as error:
                reason = bytes(error.response.body or b"").decode(errors="replace").strip()
                message = f"{self.address} refused this client: {reason:.300}"
                if error.response.status_code == HTTPStatus.UNAUTHORIZED:
                    raise PermissionError(message) from None
                raise ConnectionError(message) from None
            except (OSError, WebSocketException) as error:
                if time.monotonic() >= deadline:
                    raise ConnectionError(f"no PolicyServer answered at {self.address}: {error}") from error
                time.sleep(_RETRY_SECONDS)

    def _send(self, kind: str, observation: Nest, truncated: bool = False) -> None:
        """Send a message. If it cannot be made, tell the server why, and end the episode."""
        assert self._connection
        try:
            if None not in self._wanted:
                check_names(observation, self._wanted, "the observation")
            parts = to_parts(observation, self._wanted)
            if kind == "start":  # what was logged before the first action goes with that action
                data = pack(kind, parts)
            else:
                data = pack(kind, parts, reward=self._reward, truncated=truncated, info=self._info)
                self._reward = 0.0
                self._info = {}
        except ValueError as error:
            reason = str(error).encode()[:_LONGEST_REASON].decode(errors="ignore")
            self._connection.close(CloseCode.INVALID_DATA, reason)
            self.close()
            raise ValueError(f"{error}. The episode is over") from None
        with suppress(ConnectionClosed):  # the server's last message says why
            self._connection.send(data)
            self.bytes_sent += len(data)

    def _receive(self, kind: str) -> Json:
        """Wait for a message of this kind. Anything else closes the connection."""
        assert self._connection
        try:
            reply = _parse_reply(self._connection.recv())
            if reply.get("type") == "error":
                raise ValueError(f"the server ended the episode: {reply.get('error')}")
            if reply.get("type") != kind:
                raise ConnectionError(f"{self.address} is not a PolicyServer: it did not answer with {kind!r}")
        except BaseException as error:  # after an interrupt too, or the late reply would be taken for the next one
            self.close()
            if isinstance(error, ConnectionClosed):
                raise ConnectionError(f"the connection to {self.address} ended: {error}") from None
            raise
        return reply


def _template(entry: Json) -> SimpleNamespace:
    """The shape and dtype that an entry of the server's ``welcome`` asks for."""
    return SimpleNamespace(shape=tuple(entry["shape"]), dtype=stored_dtype(entry["dtype"]))


def _parse_reply(text: str | bytes) -> Json:
    """A server's message, which is empty if that is no JSON object."""
    with suppress(ValueError):
        reply = json.loads(text)
        if isinstance(reply, dict):
            return reply
    return {}
