"""The network side of PolicyServer: a thread for each client turns its messages into episodes."""

import errno
import hmac
import ipaddress
import json
import logging
import socket
import threading
import time
import warnings
import weakref
from contextlib import suppress
from http import HTTPStatus
from queue import Empty, SimpleQueue
from typing import Any

from gymnasium import spaces
from websockets.exceptions import ConnectionClosed, ConnectionClosedOK
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.protocol import State
from websockets.sync.server import ServerConnection, serve

from sb3buf.distributed._observations import subspaces
from sb3buf.distributed._protocol import PATH, Message, authorization, describe, largest_message, unpack
from sb3buf.storage import FormatError

_SPARE_CLIENTS = 64
_CLOSE_SECONDS = 2.0
_POLL_SECONDS = 0.5
_PONG_SECONDS = 20.0
_RETRY_SECONDS = 0.1
_LOGGER = logging.getLogger("sb3buf.distributed")
_LOGGER.addHandler(logging.NullHandler())  # websockets logs a traceback for each failed handshake


class Episode:
    """Where the learner's thread and a client's thread take turns."""

    def __init__(self, connection: ServerConnection, first: Message) -> None:
        self.connection, self.observation, self.info = connection, first.observation, first.info
        self.client = _name(connection)
        self.has_acted = False
        self.actions: SimpleQueue[Any] = SimpleQueue()
        self.replies: SimpleQueue[Message | str] = SimpleQueue()  # a string says why there is no message

    @property
    def is_connected(self) -> bool:
        return self.connection.state is State.OPEN

    def act(self, action: object) -> None:
        self.has_acted = True
        self.actions.put(action)

    def reply(self, timeout: float | None) -> Message | str:
        try:
            return self.replies.get(timeout=None if timeout is None else timeout + _CLOSE_SECONDS)
        except Empty:  # its thread is stuck in sending
            _cut(self.connection)
            return f"it did not take its action within step_timeout={timeout} s"


class Listener:
    """Accepts clients, and queues each episode whose first frame has arrived."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        n_envs: int,
        host: str,
        port: int,
        token: str | None,
        step_timeout: float | None,
    ) -> None:
        if token is None and not _is_loopback(host):
            raise ValueError(
                f"host {host!r} is not a loopback address, so it needs a token: give the server and its clients "
                "the same one, such as secrets.token_urlsafe()"
            )
        self._authorization = None if token is None else authorization(token).encode()
        self._space, self._step_timeout, self._most_clients = observation_space, step_timeout, n_envs + _SPARE_CLIENTS
        frames = [describe(key, part) for key, part in subspaces(observation_space).items()]
        self._welcome = json.dumps({"type": "welcome", "observation": frames, "action": describe(None, action_space)})
        self._waiting: list[Episode] = []
        self._accepted: weakref.WeakSet[ServerConnection] = weakref.WeakSet()  # also those still in the handshake
        self._connections: set[ServerConnection] = set()
        self._handlers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._lock = threading.Condition()
        self.closed = False

        sock = _listen(host, port)
        sock.settimeout(_POLL_SECONDS)  # not every system wakes accept() when the socket is shut down
        self.address = f"ws://{f'[{host}]' if ':' in host else host}:{sock.getsockname()[1]}"
        self._server = serve(
            self._serve,
            sock=sock,
            process_request=self._admit,
            origins=[None],  # a web page could otherwise reach a loopback server
            compression=None,
            max_size=largest_message(observation_space),
            max_queue=2,
            # A game that is paused answers no ping, and step_timeout says how long it may be.
            ping_timeout=None if step_timeout is None else step_timeout + _PONG_SECONDS,
            close_timeout=_CLOSE_SECONDS,
            create_connection=self._track,  # type: ignore[arg-type]
            logger=_LOGGER,
        )
        # Client threads inherit being daemons, so a server that is never closed does not hold up exit.
        self._thread = threading.Thread(target=self._accept_clients, name="PolicyServer", daemon=True)
        self._thread.start()

    def next_episode(self, timeout: float | None) -> Episode:
        with self._lock:
            while self._lock.wait_for(lambda: self.closed or self._waiting, timeout):
                if self.closed:
                    raise RuntimeError("this PolicyServer is closed")
                episode = self._waiting.pop(0)
                if episode.is_connected:
                    return episode
        raise TimeoutError(f"no client began an episode at {self.address} in {timeout} s")

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed, connections, accepted = True, list(self._connections), list(self._accepted)
            self._lock.notify_all()
        # Closing waits for the client's answer, so all wait together.
        farewell, deadline = (CloseCode.GOING_AWAY, "the server has closed"), time.monotonic() + _CLOSE_SECONDS
        closers = [threading.Thread(target=it.close, args=farewell, daemon=True) for it in connections]
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join(max(deadline - time.monotonic(), 0))
        for connection in accepted:
            _cut(connection)
        with suppress(OSError):  # this also frees the port where a forked child holds the socket
            self._server.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for handler in list(self._handlers):
            handler.join()
        self._server.socket.close()
        self._server.serve_forever()  # it returns at once on a closed socket, and shutdown() waits for that
        self._server.shutdown()

    def _accept_clients(self) -> None:
        """websockets' own loop ends for good when the process once lacks a descriptor, a thread or memory."""
        while not self.closed:
            try:
                self._accept_client()
            except TimeoutError:
                continue
            except (OSError, RuntimeError, MemoryError) as error:
                if not self.closed:
                    _LOGGER.warning("cannot accept a client for now: %r", error)
                    time.sleep(_RETRY_SECONDS)

    def _accept_client(self) -> None:
        client, address = self._server.socket.accept()
        try:
            handler = threading.Thread(target=self._server.handler, args=(client, address), name="PolicyServer client")
            handler.start()
        except BaseException:
            client.close()  # so that it tries again
            raise
        self._handlers.add(handler)

    def _track(self, *arguments: Any, **options: Any) -> ServerConnection:
        connection = ServerConnection(*arguments, **options)
        with self._lock:
            self._accepted.add(connection)
            if self.closed:
                _cut(connection)
        return connection

    def _admit(self, connection: ServerConnection, request: Request) -> Response | None:
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._authorization and not hmac.compare_digest(given, self._authorization):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "the token is missing or wrong\n")
        if request.path != PATH:
            return connection.respond(HTTPStatus.NOT_FOUND, f"this server speaks only the protocol version at {PATH}\n")
        return None

    def _serve(self, connection: ServerConnection) -> None:
        client = _name(connection)
        with self._lock:
            admitted = not self.closed and len(self._connections) < self._most_clients
            if admitted:
                self._connections.add(connection)
        if not admitted:
            connection.close(CloseCode.TRY_AGAIN_LATER, "the server takes no more clients")
            return
        episode, reason = None, "its thread on the server failed"
        try:
            connection.send(self._welcome)
            while True:
                episode = Episode(connection, unpack(connection.recv(), self._space, ("start",)))
                with self._lock:
                    self._waiting.append(episode)
                    self._lock.notify()
                self._play(episode)
                episode = None
                connection.send('{"type":"ended"}')
        except ConnectionClosed as error:
            reason = f"its connection ended ({error})"
            is_expected = self.closed or isinstance(error, ConnectionClosedOK)
            if episode is None and is_expected:
                return
        except FormatError as error:
            reason = str(error)
            with suppress(ConnectionClosed):
                connection.send(json.dumps({"type": "error", "error": reason}))
        except TimeoutError:
            reason = f"it sent no frame within step_timeout={self._step_timeout} s"
            connection.close(CloseCode.POLICY_VIOLATION, reason)
        finally:
            with self._lock:
                self._connections.discard(connection)
                if episode in self._waiting:  # its frame would stay until the learner next asks for an episode
                    self._waiting.remove(episode)
            if episode:
                episode.replies.put(reason)
        if episode is None:
            warnings.warn(f"client {client} was dropped between episodes: {reason}", RuntimeWarning, stacklevel=1)

    def _play(self, episode: Episode) -> None:
        connection = episode.connection
        while True:
            try:
                action = episode.actions.get(timeout=_POLL_SECONDS)
            except Empty:
                with suppress(TimeoutError):  # only to notice a client that has left meanwhile
                    connection.recv(timeout=0)
                    raise FormatError("malformed message: it came before the action for the last one") from None
                continue
            connection.send(json.dumps({"type": "action", "action": action}))
            message = unpack(connection.recv(self._step_timeout), self._space, ("step", "end"))
            episode.replies.put(message)
            if message.type == "end":
                return


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        advice = "close() the earlier PolicyServer, if there is one, or give port=0 to take a free port"
        raise OSError(error.errno, f"port {port} of {host} is in use; {advice}") from None


def _cut(connection: ServerConnection) -> None:
    """End a connection without the peer's help, which also wakes a thread that is stuck in sending to it."""
    with suppress(OSError):
        connection.socket.shutdown(socket.SHUT_RDWR)


def _name(connection: ServerConnection) -> str:
    with suppress(OSError):
        return "{}:{}".format(*connection.remote_address)
    return "unknown"


def _is_loopback(host: str) -> bool:
    """Other names are not looked up: what they resolve to can change."""
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False
