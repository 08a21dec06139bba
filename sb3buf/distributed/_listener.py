"""The network side of PolicyServer.

One thread accepts clients, and each client gets a thread that turns its messages into episodes. The learner's thread
never waits on a socket, so a client that freezes can hold it up only until a timeout.
"""

import errno
import hmac
import ipaddress
import json
import logging
import socket
import time
import warnings
from contextlib import suppress
from http import HTTPStatus
from queue import Empty, SimpleQueue
from threading import Condition, Thread
from weakref import WeakKeyDictionary

from gymnasium import spaces

from sb3buf.distributed._observations import subspaces
from sb3buf.distributed._protocol import PATH, Message, authorization, describe, largest_message, unpack
from sb3buf.extras import needs_extra
from sb3buf.storage import FormatError

with needs_extra("remote"):
    from websockets.exceptions import ConnectionClosed, ConnectionClosedOK
    from websockets.frames import CloseCode
    from websockets.http11 import Request, Response
    from websockets.protocol import State
    from websockets.sync.server import ServerConnection, serve

_SPARE_CLIENTS = 64  # beyond one for each env
_CLOSE_SECONDS = 2.0
_POLL_SECONDS = 0.5
_PONG_SECONDS = 20.0
_RETRY_SECONDS = 0.1
_LOGGER = logging.getLogger("sb3buf.distributed")
_LOGGER.addHandler(logging.NullHandler())  # websockets logs a traceback for each failed handshake


class Episode:
    """A client's episode, in which the learner's thread and the client's thread take turns."""

    def __init__(self, connection: ServerConnection, start: Message) -> None:
        self.connection = connection
        self.latest = start  # of the messages that the learner has read
        self.has_acted = False
        self.actions: SimpleQueue = SimpleQueue()
        self.replies: SimpleQueue[Message | str] = SimpleQueue()  # a string says why the client was dropped

    @property
    def is_connected(self) -> bool:
        return self.connection.state is State.OPEN


class Listener:
    """Accepts clients, and queues each episode whose first frame has arrived. It takes PolicyServer's arguments."""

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
        self._space = observation_space
        self._step_timeout = step_timeout
        self._most_clients = n_envs + _SPARE_CLIENTS
        frames = [describe(key, part) for key, part in subspaces(observation_space).items()]
        self._welcome = json.dumps({"type": "welcome", "observation": frames, "action": describe(None, action_space)})

        self._lock = Condition()  # guards the next three
        self.closed = False
        self._waiting: list[Episode] = []
        self._clients: set[ServerConnection] = set()
        # Each client's thread and socket, also where the handshake is not over.
        self._sockets: WeakKeyDictionary[Thread, socket.socket] = WeakKeyDictionary()

        sock, self.address = _listen(host, port)
        self._server = serve(
            self._serve,
            sock=sock,
            process_request=self._check_request,
            origins=[None],  # a web page could otherwise reach a loopback server
            compression=None,
            max_size=largest_message(observation_space),
            max_queue=2,
            # A game that is paused answers no ping, and step_timeout says how long it may be.
            ping_timeout=self._patience(_PONG_SECONDS),
            close_timeout=_CLOSE_SECONDS,
            logger=_LOGGER,
        )
        # The clients' threads inherit being daemons, so a server that is never closed does not hold up exit.
        self._thread = Thread(target=self._accept_clients, name="PolicyServer", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("this PolicyServer is closed")

    def next_episode(self, timeout: float | None) -> Episode:
        """The episode that has waited longest, or else the next that begins."""
        with self._lock:
            while self._lock.wait_for(lambda: self.closed or self._waiting, timeout):
                self.check_open()
                episode = self._waiting.pop(0)
                if episode.is_connected:
                    return episode
        raise TimeoutError(f"no client began an episode at {self.address} in {timeout} s")

    def await_reply(self, episode: Episode) -> Message | str:
        """Wait for the message that answers an action, or for the reason why none will come."""
        try:
            return episode.replies.get(timeout=self._patience(_CLOSE_SECONDS))
        except Empty:  # the client's thread is stuck in sending
            _cut(episode.connection.socket)
            return f"its client did not take the action within step_timeout={self._step_timeout} s"

    def close(self) -> None:
        """Say goodbye to the clients, end every thread, and free the port."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._lock.notify_all()
            # Closing a connection waits for the client's answer, so all wait together.
            for client in self._clients:
                Thread(target=client.close, args=(CloseCode.GOING_AWAY, "the server has closed"), daemon=True).start()
            self._lock.wait_for(lambda: not self._clients, _CLOSE_SECONDS)

        # Cutting the listening socket also frees the port where a forked child holds it.
        _cut(self._server.socket)
        self._thread.join()
        for thread, sock in list(self._sockets.items()):
            _cut(sock)
            thread.join()
        self._server.socket.close()
        self._server.serve_forever()  # it returns at once on a closed socket, and shutdown() waits for that
        self._server.shutdown()

    def _patience(self, seconds: float) -> float | None:
        """A timeout that is longer than a step's by some seconds, or None if a step has none."""
        return None if self._step_timeout is None else self._step_timeout + seconds

    def _accept_clients(self) -> None:
        """Stand in for websockets' own loop, which ends for good when once a descriptor, a thread or memory lacks."""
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
        sock, address = self._server.socket.accept()
        # websockets' handler shakes hands, and then calls `_serve`.
        thread = Thread(target=self._server.handler, args=(sock, address), name="PolicyServer client")
        try:
            thread.start()
        except BaseException:
            sock.close()  # so that the client tries again
            raise
        self._sockets[thread] = sock

    def _check_request(self, connection: ServerConnection, request: Request) -> Response | None:
        """Refuse a handshake with the wrong token or the wrong version."""
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._authorization and not hmac.compare_digest(given, self._authorization):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "the token is missing or wrong\n")
        if request.path != PATH:
            return connection.respond(HTTPStatus.NOT_FOUND, f"this server speaks only the protocol version at {PATH}\n")
        return None

    def _serve(self, connection: ServerConnection) -> None:
        """Serve a client, if there is room for it."""
        with self._lock:
            has_room = not self.closed and len(self._clients) < self._most_clients
            if has_room:
                self._clients.add(connection)
        if has_room:
            self._serve_episodes(connection)
        else:
            connection.close(CloseCode.TRY_AGAIN_LATER, "the server takes no more clients")

    def _serve_episodes(self, connection: ServerConnection) -> None:
        """Queue and relay a client's episodes, until it leaves or is dropped. The learner is then told why."""
        client = "a client"
        episode = None
        reason = "its thread on the server failed"
        with suppress(OSError):
            client = "client {}:{}".format(*connection.remote_address)
        try:
            connection.send(self._welcome)
            while True:
                episode = Episode(connection, unpack(connection.recv(), self._space, ("start",)))
                with self._lock:
                    self._waiting.append(episode)
                    self._lock.notify_all()
                self._relay(episode)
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
                self._clients.discard(connection)
                if episode in self._waiting:  # its frame would stay until the learner next asks for an episode
                    self._waiting.remove(episode)
                self._lock.notify_all()
            if episode:
                episode.replies.put(f"{client} was dropped: {reason}")
        if episode is None:
            warnings.warn(f"{client} was dropped between episodes: {reason}", RuntimeWarning, stacklevel=1)

    def _relay(self, episode: Episode) -> None:
        """Pass the learner's actions and the client's replies on, until the episode ends."""
        connection = episode.connection
        while True:
            try:
                action = episode.actions.get(timeout=_POLL_SECONDS)
            except Empty:
                with suppress(TimeoutError):  # this only notices a client that has left meanwhile
                    connection.recv(timeout=0)
                    raise FormatError("malformed message: it came before the action for the last one") from None
                continue
            connection.send(json.dumps({"type": "action", "action": action}))
            message = unpack(connection.recv(self._step_timeout), self._space, ("step", "end"))
            episode.replies.put(message)
            if message.type == "end":
                return


def _listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket, and the address at which clients find it."""
    family = socket.AF_INET
    uri_host = host
    if ":" in host:
        family = socket.AF_INET6
        uri_host = f"[{host}]"
    try:
        sock = socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        advice = "close() the earlier PolicyServer, if there is one, or give port=0 to take a free port"
        raise OSError(error.errno, f"port {port} of {host} is in use; {advice}") from None
    sock.settimeout(_POLL_SECONDS)  # not every system wakes accept() when the socket is shut down
    return sock, f"ws://{uri_host}:{sock.getsockname()[1]}"


def _cut(sock: socket.socket) -> None:
    """End a connection without the peer's help, which also wakes a thread that is stuck in sending to it."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _is_loopback(host: str) -> bool:
    """Whether only this machine can reach a host. Other names are not looked up, since their addresses can change."""
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    return False
