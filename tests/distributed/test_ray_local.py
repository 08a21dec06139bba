"""The Ray that RayVecEnv starts by itself."""

import os
import signal
from unittest import mock

import numpy as np
import pytest
import ray
from distributed_games import Blocks
from ray._private import services
from ray.experimental import internal_kv
from ray_support import assert_ended, assert_on_loopback, ray_folder, started_by

from sb3buf.distributed import RayVecEnv, local_ray

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]


@pytest.fixture
def own_sigterm_handler():
    def save_a_checkpoint(*_):
        pass

    before = signal.signal(signal.SIGTERM, save_a_checkpoint)
    yield save_a_checkpoint
    signal.signal(signal.SIGTERM, before)


def test_default_ray_stays_on_loopback_and_ends_with_its_last_env(monkeypatch, own_sigterm_handler):
    def meanwhile(*args, start=services.start_raylet, **kwargs):
        os.environ["SET_BY_ANOTHER_THREAD"] = "1"
        return start(*args, **kwargs)

    monkeypatch.setattr(services, "start_raylet", meanwhile)
    with ray_folder() as folder:
        environment = {**os.environ, "SET_BY_ANOTHER_THREAD": "1"}
        first = RayVecEnv([Blocks])
        try:
            second = RayVecEnv([Blocks])
        finally:
            first.close()
        try:
            second.reset()
            assert second.step(np.array([0]))[3][0]["time"] == 1
            processes = started_by(folder)
            assert second.env_method("pid")[0] in [process.pid for process in processes]
            assert_on_loopback(processes)
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
            assert dict(os.environ) == environment
            assert signal.getsignal(signal.SIGTERM) is own_sigterm_handler
        finally:
            second.close()
        assert not ray.is_initialized()
        assert_ended(processes)


def test_no_call_starts_a_new_ray_once_ours_has_ended():
    """Most of Ray's functions would run a plain ray.init, which does not keep to this machine."""
    with ray_folder():
        closed, stepping, idle, outlasting = envs = [RayVecEnv([Blocks]) for _ in range(4)]
        for env in envs:
            env.reset()
        for env in (closed, stepping):
            env.step_async(np.array([0]))
        closed.close()
        ray.shutdown()
        calls = [closed.step_wait, stepping.step_wait, lambda: idle.step(np.array([0]))]
        calls += [closed.reset, idle.reset, idle.get_images, lambda: idle.set_attr("bonus", 1)]
        with mock.patch("ray.init", side_effect=AssertionError("Ray was started")):
            for call in calls:
                with pytest.raises(RuntimeError, match=r"closed|shut down"):
                    call()
            stepping.close()
            idle.close()
        with local_ray():
            with pytest.raises(RuntimeError, match="shut down"):
                outlasting.reset()
            outlasting.close()
            assert ray.is_initialized()


@pytest.mark.parametrize("interrupts", [1, 2], ids=["waits", "does not wait"])
def test_an_interrupt_while_ray_starts_leaves_nothing_running(monkeypatch, interrupts):
    def interrupted(*args, start=services.start_raylet, **kwargs):
        for _ in range(interrupts):
            signal.raise_signal(signal.SIGINT)  # Ray's first processes are up by now
        went_on.append(True)
        return start(*args, **kwargs)

    went_on = []
    monkeypatch.setattr(services, "start_raylet", interrupted)
    with ray_folder() as folder:
        with pytest.raises(KeyboardInterrupt):
            RayVecEnv([Blocks])
        assert not ray.is_initialized() and bool(went_on) == (interrupts == 1)
        # Tune would wait a minute for the store of that Ray, and then end the process.
        assert not internal_kv._internal_kv_initialized()
        assert_ended(started_by(folder))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_start_that_times_out_says_what_to_do_and_leaves_nothing_running(monkeypatch):
    def starved(command, *args, start=services.start_ray_process, **kwargs):
        """The process stops itself at once, as on a machine that gives it no time."""
        return start(["sh", "-c", "kill -STOP $$", *command], *args, **kwargs)

    monkeypatch.setattr(services, "start_ray_process", starved)
    monkeypatch.setenv("RAY_gcs_server_port_wait_time_s", "1")
    with ray_folder() as folder:
        with pytest.raises(RuntimeError, match=r"did not start in time.*Close other busy programs"):
            RayVecEnv([Blocks])
        assert not ray.is_initialized()
        assert_ended(started_by(folder))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"env_fns": []}, "env_fns"),
        ({"env_fns": [Blocks()]}, "env_fns"),
        ({"env_fns": [Blocks], "envs_per_actor": 0}, "envs_per_actor"),
        ({"env_fns": [Blocks], "max_restarts": -1}, "max_restarts"),
        ({"env_fns": [Blocks], "actor_options": {"max_restarts": 2}}, "not in actor_options"),
        ({"env_fns": [Blocks], "setters": "level_up"}, "lists"),
        ({"env_fns": [Blocks], "setters": ["a"], "getters": ["a"]}, "different names"),
    ],
)
def test_bad_arguments_start_no_ray(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        RayVecEnv(**arguments)
    assert not ray.is_initialized()
