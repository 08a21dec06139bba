"""PolicyServer and PolicyClient, on loopback."""

import errno
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from distributed_games import Blocks, assert_same
from gymnasium import spaces
from oracle import run_python
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import sb3buf
from sb3buf.distributed import PolicyClient, PolicyServer

PATIENCE = 120
SPACE = spaces.Box(0, 1, (6, 8, 1), np.float32)
FRAME = np.full(SPACE.shape, 0.25, np.float32)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture
def serve(pool):
    """Servers close before the pool waits for its clients."""
    with ExitStack() as stack:

        def serve(observation_space=SPACE, action_space=None, n_envs=1, **options):
            options = {"port": 0, "wait_timeout": PATIENCE, **options}
            server = PolicyServer(observation_space, action_space or spaces.Discrete(3), n_envs, **options)
            return stack.enter_context(closing(server))

        yield serve


def play(address, env, seed, token=None):
    """A user's game loop, until the server closes."""
    with PolicyClient(address, token, connect_timeout=0) as client, suppress(ConnectionError):
        while True:
            episode, (obs, _), done = client.start_episode(), env.reset(seed=seed), False
            while not done:
                obs, reward, terminated, truncated, info = env.step(client.get_action(episode, obs))
                client.log_returns(episode, reward, info)
                done, seed = terminated or truncated, None
            client.end_episode(episode, obs, truncated and not terminated)


def ask(address, *frames, token=None):
    with PolicyClient(address, token, connect_timeout=0) as client:
        episode = client.start_episode()
        return [client.get_action(episode, frame) for frame in frames]


def message(kind="step", frame=FRAME, described=None, **fields):
    """Written from the docs' description of the protocol, with the frame raw."""
    record = b"\0" + frame.tobytes()
    frames = [{"key": None, "shape": frame.shape, "dtype": frame.dtype.name, "size": len(record), **(described or {})}]
    header = json.dumps({"type": kind, "frames": frames, **fields}).encode()
    return len(header).to_bytes(4, "little") + header + record


def raw(server, path="/sb3buf/v1", **options):
    return connect(server.address + path, proxy=None, **options)


def test_a_remote_game_trains_to_the_weights_of_a_local_one(serve, pool):
    def train(env, **options):
        model = PPO("MlpPolicy", VecFrameStack(env, 4), n_steps=32, batch_size=16, n_epochs=1, seed=2, **options)
        return list(model.learn(64).policy.parameters())

    game = Blocks("float", 16)
    server = serve(game.observation_space, game.action_space)
    pool.submit(play, server.address, game, 2)
    ours = train(server, rollout_buffer_class=sb3buf.CompressedRolloutBuffer)
    assert all(map(torch.equal, ours, train(DummyVecEnv([partial(Blocks, "float", 16)]))))


@pytest.mark.parametrize("kind", ["image", "dict"])
def test_two_clients_give_what_dummy_vec_env_gives(kind, serve, pool):
    class Rounded(Blocks):  # a terminal observation arrives in the space's dtypes, too
        def observe(self):
            obs = super().observe()
            return {**obs, "place": obs["place"].astype(np.float32)} if kind == "dict" else obs

    stock = DummyVecEnv([partial(Rounded, kind)] * 2)
    server = serve(stock.observation_space, stock.action_space, 2, token="open-sesame")
    for _ in range(2):  # the same seed, so that it does not matter which env plays which client
        pool.submit(play, server.address, Rounded(kind), 7, "open-sesame")
    stock._seeds, endings = [7, 7], set()
    assert_same(server.reset(), stock.reset())
    for step in range(60):
        result = stock.step(np.full(2, step % 3))
        assert_same(server.step(np.full(2, step % 3)), result)
        endings |= {info["TimeLimit.truncated"] for info in result[3] if "terminal_observation" in info}
    assert endings == {True, False}


@pytest.mark.parametrize(
    "space", [spaces.Discrete(5), spaces.MultiDiscrete([2] * 9), spaces.MultiBinary(3), spaces.Box(-1, 1, (2, 2))]
)
def test_actions_arrive_exactly(space, serve, pool):
    server, action = serve(action_space=space), space.sample()
    asked = pool.submit(ask, server.address, FRAME)
    server.reset()
    server.step_async(np.array([action]))
    assert_same(asked.result(PATIENCE), [action])


def test_returns_add_up_and_misuse_leaves_the_episode_running(serve, pool):
    def game():
        with PolicyClient(server.address) as client:
            client.end_episode(client.start_episode(), FRAME)  # no action was asked for
            episode = client.start_episode("mine")
            client.log_returns(episode, 1)
            client.get_action("mine", FRAME.astype(np.float64))
            client.log_returns(episode, np.float32(2), {"a": np.int64(1)})
            for reward, info in [(np.nan, {}), (1, {"a": [1]}), (1, {"episode": 1})]:
                with pytest.raises(ValueError, match=r"reward|info"):
                    client.log_returns(episode, reward, info)
            with pytest.raises(RuntimeError, match="still running"):
                client.start_episode()
            with pytest.raises(RuntimeError, match="'other' is not running"):
                client.get_action("other", FRAME)
            client.log_returns(episode, 4, {"b": "x"})
            client.end_episode(episode, 2 * FRAME)

    server = serve()
    played = pool.submit(game)
    assert_same(server.reset(), FRAME[None])
    pool.submit(ask, server.address, 3 * FRAME)
    obs, rewards, dones, infos = server.step(np.array([0]))
    played.result(PATIENCE)
    assert (obs[0, 0, 0, 0], rewards[0], dones[0]) == (0.75, 7, True)
    assert_same(infos[0], {"a": 1, "b": "x", "TimeLimit.truncated": False, "terminal_observation": 2 * FRAME})


def assert_truncates(server, pool, cause):
    """The next step ends the running episode, and goes on with a new client."""
    pool.submit(ask, server.address, 2 * FRAME)
    with pytest.warns(RuntimeWarning, match=f"ends as truncated.*{cause}"):
        obs, rewards, dones, (info,) = server.step(np.array([1]))
    assert_same([obs[0], info["terminal_observation"]], [2 * FRAME, FRAME])
    assert dones[0] and not rewards[0] and info["TimeLimit.truncated"] and info["interrupted"]


BAD_MESSAGES = {
    "text, not binary": "hello",
    "claims a header": b"\xff\xff",
    "not JSON": b"\3\0\0\0\x80\4N",
    "not JSON: (maximum recursion|Stack overflow)": (60_000).to_bytes(4, "little") + b"[" * 60_000,
    "must be step or end": message("start"),
    "frames must describe": message(frames=[]),
    r"shape \[8, 6, 1\].*\[6, 8, 1\]": message(frame=FRAME.reshape(8, 6, 1)),
    r"shape \[1000000, 1000000\]": message(described={"shape": [10**6, 10**6]}),
    "dtype 'object'": message(described={"dtype": "object"}),
    "claims -1 bytes": message(described={"size": -1}),
    "damaged": message(described={"size": 9}),
    "bytes follow": message() + b"x",
    "NaN": message(frame=FRAME * np.nan),
    "finite number": message(reward=10**400),
    "true or false": message(truncated="no"),
    "other than terminal_observation": message(info={"terminal_observation": 1}),
    "is_success": message(info={"is_success": "yes"}),
}


@pytest.mark.parametrize("cause", BAD_MESSAGES)
def test_a_malformed_message_ends_its_episode(cause, serve, pool):
    def game():
        with raw(server) as connection:
            assert json.loads(connection.recv())["observation"][0]["shape"] == [6, 8, 1]
            connection.send(message("start"))
            assert json.loads(connection.recv()) == {"type": "action", "action": 1}
            connection.send(BAD_MESSAGES[cause])
            raise ValueError(json.loads(connection.recv())["error"])

    server = serve()
    played = pool.submit(game)
    server.reset()
    assert_truncates(server, pool, cause)
    with pytest.raises(ValueError, match=cause):
        played.result(PATIENCE)


@pytest.mark.parametrize("cause", ["message too big", "no close frame", "step_timeout"])
def test_a_flooding_vanishing_or_silent_client_is_dropped(cause, serve, pool):
    def game():
        with raw(server) as connection, suppress(ConnectionClosed):
            connection.recv(), connection.send(message("start")), connection.recv()
            if cause == "message too big":
                connection.send(bytes(80_000))
            elif cause == "no close frame":
                connection.socket.shutdown(socket.SHUT_RDWR)
            connection.recv()

    server = serve(step_timeout=0.2 if cause == "step_timeout" else PATIENCE)
    pool.submit(game)
    server.reset()
    assert_truncates(server, pool, cause)


@pytest.mark.parametrize(
    ("frame", "cause"), [(FRAME[0], r"shape \(8, 1\).*\(6, 8, 1\)"), (FRAME * np.inf, "infinity"), ("x", "numbers")]
)
def test_a_refused_frame_ends_the_episode_and_the_same_client_comes_back(frame, cause, serve, pool):
    def game():
        with PolicyClient(server.address) as client:
            episode = client.start_episode()
            client.get_action(episode, FRAME)
            with pytest.raises(ValueError, match=cause):
                client.get_action(episode, frame)
            return client.get_action(client.start_episode(), 2 * FRAME)

    server = serve()
    played = pool.submit(game)
    server.reset()
    with pytest.warns(RuntimeWarning, match=cause):
        assert server.step(np.array([0]))[2][0]
    server.step_async(np.array([2]))
    assert played.result(PATIENCE) == 2


def test_a_discrete_observation_out_of_range_is_refused(serve):
    server = serve(spaces.Discrete(4))
    with pytest.warns(RuntimeWarning, match="between episodes"):
        with pytest.raises(ValueError, match=r"4, which is not in Discrete\(4\)"):
            ask(server.address, 4)
        server.close()


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "192.0.2.1", "example.invalid"])
def test_any_other_address_needs_a_token(host, monkeypatch):
    def refuse(address, **_):
        raise InterruptedError(address)

    monkeypatch.setattr(socket, "create_server", refuse)  # nothing is bound or looked up
    with pytest.raises(ValueError, match="needs a token"):
        PolicyServer(SPACE, spaces.Discrete(2), host=host)
    with pytest.raises(ValueError, match="printable"):
        PolicyServer(SPACE, spaces.Discrete(2), host=host, token="")
    with pytest.raises(InterruptedError) as reached:
        PolicyServer(SPACE, spaces.Discrete(2), host=host, token="secret")
    assert reached.value.args == ((host, 9900),)


def test_the_handshake_checks_token_version_and_origin(serve):
    server = serve(token="right")
    assert server.address.startswith("ws://127.0.0.1:")
    for token in (None, "wrong"):
        with pytest.raises(PermissionError, match="token"):
            ask(server.address, token=token)
    headers = {"Authorization": "Bearer right"}
    with pytest.raises(InvalidStatus) as refused:
        raw(server, "/sb3buf/v2", additional_headers=headers).__enter__()
    assert b"/sb3buf/v1" in refused.value.response.body
    with pytest.raises(InvalidStatus, match="403"):
        raw(server, additional_headers=headers, origin="http://localhost").__enter__()
    assert ask(server.address, token="right") == []


def test_clients_beyond_the_cap_are_turned_away(serve, monkeypatch):
    monkeypatch.setattr("sb3buf.distributed._listener._SPARE_CLIENTS", 0)
    server = serve()
    with PolicyClient(server.address) as first:
        first.start_episode()
        with pytest.raises(ConnectionError, match="no more clients"):
            ask(server.address)


def test_waiting_times_out_and_closing_releases_everyone(serve, pool):
    with pytest.raises(TimeoutError, match="no client began"):
        serve(wait_timeout=0.01).reset()
    before = set(threading.enumerate())
    server = serve()
    with pytest.raises(RuntimeError, match="reset"):
        server.step(np.array([0]))
    asked = pool.submit(ask, server.address, FRAME)
    server.reset()
    server.close()
    with pytest.raises(ConnectionError, match="server has closed"):
        asked.result(PATIENCE)
    with pytest.raises(RuntimeError, match="closed"):
        server.reset()
    assert "PolicyServer" not in [thread.name for thread in set(threading.enumerate()) - before]


def test_a_client_says_when_nothing_answers():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # not listening
        with pytest.raises(ConnectionError, match="no PolicyServer answered"):
            ask(f"ws://127.0.0.1:{ours.getsockname()[1]}")
    with pytest.raises(ValueError, match="must look like"):
        PolicyClient("localhost:9900")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"observation_space": spaces.Tuple([SPACE])}, "string keys"),
        ({"observation_space": spaces.Text(3)}, "arrays"),
        ({"action_space": spaces.Dict(a=SPACE)}, "actions are"),
        ({"n_envs": 0}, "n_envs"),
        ({"step_timeout": 0}, "step_timeout"),
        ({"reset_timeout": -1}, "reset_timeout"),
    ],
)
def test_bad_arguments(arguments, cause, serve):
    with pytest.raises(ValueError, match=cause):
        serve(**arguments)


def test_a_missing_extra_is_named():
    code = """
        import sys
        sys.modules.update(websockets=None, ray=None)
        from sb3buf import distributed
        for name in ("PolicyClient", "local_ray", "DQNWithReplay"):
            try:
                getattr(distributed, name)
            except ModuleNotFoundError as error:
                print(error)
    """
    assert [line.split("'")[2] for line in run_python(code).splitlines()] == ["remote", "ray", "ray"]


@pytest.mark.slow
def test_doom_in_another_process_trains_ppo():
    """The benchmark's acceptance run, with a short rollout."""
    program = "import json, benchmarks.distributed as runs; print(json.dumps(runs.remote_figures(128)))"
    command = [sys.executable, "-c", program]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    figures = json.loads(run.stdout)
    assert figures["stock buffer, bytes"] == 128 * 240 * 320 * 4 * 4
    assert figures["our buffer, bytes"] < figures["stock buffer, bytes"] / 16
    assert 0 < figures["sent a frame, bytes"] < 240 * 320
    assert figures["client loaded"] == "neither torch, SB3 nor Ray"
    assert figures["frames exact"] == 128 and figures["weights changed"]


def test_a_dropped_server_lets_its_client_go(pool):
    server = PolicyServer(SPACE, spaces.Discrete(3), port=0, wait_timeout=PATIENCE)
    asked = pool.submit(ask, server.address, FRAME)
    server.reset()
    with closing(server._listener):
        del server
        assert isinstance(asked.exception(PATIENCE), ConnectionError)


def test_a_port_in_use_says_what_to_do(serve):
    with pytest.raises(OSError, match=r"in use; close\(\) the earlier PolicyServer"):
        serve(port=int(serve().address.rpartition(":")[2]))


def test_endless_games_go_on_after_an_interrupted_step(serve, pool):
    server = serve(endless=True)
    asked = pool.submit(ask, server.address, FRAME, 2 * FRAME, 3 * FRAME)
    server.reset()
    server.step_async(np.array([1]))  # and step_wait never returned
    assert np.array_equal(server.reset()[0], 2 * FRAME)
    assert np.array_equal(server.step(np.array([2]))[0][0], 3 * FRAME)
    server.step_async(np.array([0]))
    assert asked.result(PATIENCE) == [1, 2, 0]


CLOCK = spaces.Box(0, np.inf, (2,), np.float32)


def count_to(address, length, actions, connect_timeout=0):
    """A game that shows its length and its time, and pays 1 a step."""
    with PolicyClient(address, connect_timeout=connect_timeout) as client, suppress(ConnectionError):
        while True:
            episode = client.start_episode()
            for time in range(length):
                assert actions.contains(client.get_action(episode, [length, time]))
                client.log_returns(episode, 1)
            client.end_episode(episode, [length, length])


@pytest.mark.parametrize(
    ("n_envs", "actions"), [(1, spaces.Discrete(3)), (2, spaces.Box(-1, 1, (2, 2))), (3, spaces.MultiBinary(2))]
)
def test_only_whole_episodes_are_seen_wherever_a_reset_falls(n_envs, actions, serve, pool):
    server = serve(CLOCK, actions, n_envs)
    games = [pool.submit(count_to, server.address, length, actions) for length in (7, 4, 1)]
    env = VecMonitor(server)
    random = np.random.default_rng(0)
    action = np.array([actions.sample()] * n_envs)
    episodes = 0
    for _ in range(25):
        assert not env.reset()[:, 1].any()
        for _ in range(random.integers(10)):
            _, _, dones, infos = env.step(action)
            for info in np.array(infos)[dones]:
                assert info["episode"]["r"] == info["episode"]["l"] == info["terminal_observation"][0]
                episodes += 1
        if random.random() < 0.3:
            env.step_async(action)  # and Ctrl-C
    assert episodes > 5 and not any(game.done() for game in games)


def test_a_reset_gives_up_on_a_game_without_end(serve, pool):
    server = serve(CLOCK, reset_timeout=0.05)
    pool.submit(count_to, server.address, 2**24, server.action_space)
    server.reset()
    server.step(np.array([0]))
    with pytest.raises(TimeoutError, match="endless=True"):
        server.reset()
    with pytest.raises(RuntimeError, match="reset"):
        server.step(np.array([0]))


def test_a_reset_passes_over_a_client_that_left_before_its_first_action(serve, pool):
    server = serve()
    with raw(server) as connection:
        connection.recv()
        connection.send(message("start"))
        assert_same(server.reset()[0], FRAME)
    pool.submit(ask, server.address, 2 * FRAME)
    assert_same(server.reset()[0], 2 * FRAME)


def test_options_for_a_reset_are_refused(serve):
    server = serve()
    for nothing in (None, {}, [{}]):
        server.set_options(nothing)
    for options in ({"level": 2}, [{"level": 2}]):
        with pytest.raises(ValueError, match="level"):
            server.set_options(options)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (socket.socket, "accept", OSError(errno.EMFILE, "Too many open files")),
        (socket.socket, "accept", ConnectionAbortedError()),
        (socket.socket, "accept", MemoryError()),
        (threading.Thread, "start", RuntimeError("can't start new thread")),
    ],
)
def test_a_server_accepts_clients_again_after_a_shortage(owner, name, error, serve, pool, monkeypatch):
    def short(*arguments):
        if errors and threading.current_thread().name == "PolicyServer":
            raise errors.pop()
        return original(*arguments)

    original = getattr(owner, name)
    errors = [error, error]
    monkeypatch.setattr(owner, name, short)
    server = serve(CLOCK)
    pool.submit(count_to, server.address, 5, server.action_space, connect_timeout=PATIENCE)
    assert server.reset().tolist() == [[5, 0]] and not errors


def test_no_thread_outlives_its_server(serve):
    earlier = set(threading.enumerate())
    server = serve()
    with raw(server) as connection:
        connection.recv()
        connection.send(message("start"))
        server.reset()  # the client's thread on the server waits for an action
        server.close()
        threads = set(threading.enumerate()) - earlier
    assert not [thread for thread in threads if thread.name.startswith("PolicyServer")]


def test_a_closed_server_frees_its_port_although_a_forked_child_holds_the_socket(serve):
    server = serve()
    with server._listener._server.socket.dup():
        server.close()
        assert serve(port=int(server.address.rpartition(":")[2])).address == server.address
