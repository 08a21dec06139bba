"""PolicyServer with clients that leave, pause or freeze, on loopback."""

import gc
import inspect
import json
import socket
import threading
import time
import weakref
from contextlib import ExitStack, closing
from queue import SimpleQueue

import numpy as np
import pytest
from gymnasium import spaces
from test_remote import FRAME, PATIENCE, SPACE, message, raw
from websockets.client import ClientProtocol
from websockets.frames import Opcode
from websockets.sync.server import serve
from websockets.uri import parse_uri

from sb3buf.distributed import PolicyServer, _listener


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def start_server(stack, **options):
    server = PolicyServer(SPACE, spaces.Discrete(3), port=0, wait_timeout=PATIENCE, **options)
    return stack.enter_context(closing(server))


class Threadless:
    """A client that answers nothing by itself, as a game does while its whole process is paused."""

    def __init__(self, stack, server):
        uri = parse_uri(server.address + "/sb3buf/v1")
        self.socket = stack.enter_context(socket.create_connection((uri.host, uri.port), PATIENCE))
        self.protocol, self.frames = ClientProtocol(uri), []
        self.protocol.send_request(self.protocol.connect())
        self.socket.sendall(b"".join(self.protocol.data_to_send()))
        assert json.loads(self.receive(Opcode.TEXT))["type"] == "welcome"

    def send(self, data):
        self.protocol.send_binary(data)
        self.socket.sendall(b"".join(self.protocol.data_to_send()))

    def receive(self, opcode):
        while True:
            while self.frames:
                if getattr(frame := self.frames.pop(0), "opcode", None) is opcode:
                    return bytes(frame.data)
            data = self.socket.recv(4096)
            assert data, "the server has hung up"
            self.protocol.receive_data(data)
            self.frames += self.protocol.events_received()


def test_the_frames_of_clients_that_left_are_freed_while_the_learner_is_busy(stack, monkeypatch):
    def watched(*arguments):
        unpacked = unpack(*arguments)
        frames.put(weakref.ref(unpacked.observation[None]))
        return unpacked

    frames, unpack = SimpleQueue(), _listener.unpack
    monkeypatch.setattr(_listener, "unpack", watched)
    monkeypatch.setattr(_listener, "_POLL_SECONDS", 0.01)
    server, held = start_server(stack), []
    gc.disable()  # a learner that makes few objects runs the collector rarely
    stack.callback(gc.enable)
    for _ in range(10):
        with raw(server) as connection:
            connection.recv(), connection.send(message("start"))
            held.append(frames.get(timeout=PATIENCE))
    deadline = time.monotonic() + PATIENCE
    while any(frame() is not None for frame in held):
        assert time.monotonic() < deadline, "a frame is still held"
        time.sleep(0.01)
    with raw(server) as connection:
        connection.recv(), connection.send(message("start", 2 * FRAME))
        assert np.array_equal(server.reset()[0], 2 * FRAME)


@pytest.mark.parametrize("step_timeout", [300_000, None])
def test_a_game_may_pause_for_longer_than_the_keep_alive_waits(step_timeout, stack, monkeypatch):
    def hurried(*arguments, **options):
        """The keep-alive's clock runs a thousand times as fast, so that it usually gives up after 40 ms."""
        for name in ("ping_interval", "ping_timeout"):
            seconds = options.get(name, inspect.signature(serve).parameters[name].default)
            options[name] = seconds and seconds / 1000
        return serve(*arguments, **options)

    monkeypatch.setattr(_listener, "serve", hurried)
    server = start_server(stack, step_timeout=step_timeout)
    game = Threadless(stack, server)
    game.send(message("start"))
    server.reset()
    server.step_async(np.array([1]))
    assert json.loads(game.receive(Opcode.TEXT))["action"] == 1
    time.sleep(0.3)
    game.send(message("step", 2 * FRAME))
    server._wait_timeout = 0.01  # no other client will come
    obs, _, dones, _ = server.step_wait()
    assert np.array_equal(obs[0], 2 * FRAME) and not dones[0]


def test_closing_waits_for_all_frozen_clients_together(stack, monkeypatch):
    monkeypatch.setattr(_listener, "_CLOSE_SECONDS", 2 * PATIENCE)
    server = start_server(stack)
    games = [Threadless(stack, server) for _ in range(8)]
    (closer := threading.Thread(target=server.close)).start()
    for game in games:  # each is told while none has answered
        assert game.receive(Opcode.CLOSE).endswith(b"the server has closed")
    for game in games:
        game.socket.close()
    closer.join(PATIENCE)
    assert not closer.is_alive()


def test_closing_ends_without_the_help_of_any_client(stack, monkeypatch):
    monkeypatch.setattr(_listener, "_CLOSE_SECONDS", 0.05)
    monkeypatch.setattr(_listener, "serve", lambda *given, **named: serve(*given, **named, open_timeout=2 * PATIENCE))
    server = start_server(stack)
    uri = parse_uri(server.address)
    silent = stack.enter_context(socket.create_connection((uri.host, uri.port), PATIENCE))  # it never shakes hands
    frozen = Threadless(stack, server)
    (closer := threading.Thread(target=server.close)).start()
    for sock in (silent, frozen.socket):
        while sock.recv(4096):
            pass
    closer.join(PATIENCE)
    assert not closer.is_alive()
