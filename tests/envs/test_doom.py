import gc
import os
import shutil
import signal
import struct
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
import vizdoom
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import sb3buf
from sb3buf.envs import CLASS_NAMES, SCENARIOS, DoomEnv, MaskCNN
from sb3buf.envs._classes import class_mask

MONSTER = CLASS_NAMES.index("Monster")
BASIC = "doom_scenario_path = my map.wad\nepisode_start_time = 14\navailable_buttons = { TURN_LEFT ATTACK }\n"


@pytest.fixture
def config(tmp_path):
    """Writes a user's .cfg beside a copy of basic's map, with spaces in every name."""
    folder = tmp_path / "my maps"
    folder.mkdir()
    wad = Path(shutil.copy(Path(vizdoom.scenarios_path, "basic.wad"), folder / "my map.wad"))
    (folder / "cut.wad").write_bytes(wad.read_bytes()[:-20])

    def write(text):
        (folder / "my scenario.cfg").write_text(text)
        return folder / "my scenario.cfg"

    return write


def play(env, seed, steps=25):
    frames = [env.reset(seed=seed)[0]]
    frames += [env.step(1 + step // 5 % 3)[0] for step in range(steps)]
    return np.array(frames)


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"observation": "rgb", "multi_discrete": True}, {"observation": "dict"}, {"observation": ("rgb", "mask")}],
    ids=str,
)
def test_check_env(kwargs):
    with gym.make("sb3buf/basic-v0", **kwargs) as env:
        check_env(env.unwrapped)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_stock_scenario_plays(scenario):
    with gym.make(f"sb3buf/{scenario}-v0") as env:
        env.reset(seed=0)
        obs = env.step(1)[0]
    assert env.observation_space == gym.spaces.Box(0, len(CLASS_NAMES) - 1, (1, 144, 256), np.uint8)
    assert obs in env.observation_space
    assert len(np.unique(obs)) > 1


def test_classes_cover_vizdooms_categories():
    assert set(vizdoom.get_default_categories()) <= set(CLASS_NAMES)


def test_a_seed_fixes_the_episode_whatever_was_played_before():
    with DoomEnv("defend_the_center") as used, DoomEnv("defend_the_center") as fresh:
        other = play(used, seed=2)
        frames = play(used, seed=1)
        assert np.array_equal(frames, play(fresh, seed=1))
    assert not np.array_equal(frames, other)


def test_a_time_limit_truncates_and_shows_the_real_last_frame(config):
    limited = DoomEnv(config(BASIC + "living_reward = -1\nepisode_timeout = 18"), "rgb", frame_skip=4)
    with limited, DoomEnv(config(BASIC), "rgb", frame_skip=2) as endless:
        limited.reset(seed=0)
        endless.reset(seed=0)
        frames, rewards, terminated, truncated, _ = zip(*(limited.step(1) for _ in range(5)), strict=True)
        at_tic_18 = [endless.step(1)[0] for _ in range(9)][-1]
        with pytest.raises(gym.error.ResetNeeded):
            limited.step(1)
    assert rewards == (-4, -4, -4, -4, -2)
    assert truncated == (False, False, False, False, True) and not any(terminated)
    assert np.array_equal(frames[-1], at_tic_18)
    assert not np.array_equal(frames[-1], frames[-2])


def test_a_monster_keeps_its_class_while_it_walks_and_death_terminates():
    raw_values, areas = set(), set()
    with DoomEnv("defend_the_center") as env:
        env.reset(seed=0)
        terminated = truncated = False
        while not (terminated or truncated):
            obs, _, terminated, truncated, _ = env.step(1)
            view = env.view()
            assert np.array_equal(obs[0], view.mask)
            for value, name in view.objects.items():
                if name == "Demon" and (pixels := view.labels == value).any():
                    assert (view.mask[pixels] == MONSTER).all()
                    raw_values.add(value)
                    areas.add(pixels.sum())
    assert len(raw_values) > 1 and len(areas) > 10
    assert terminated and not truncated and (obs == MONSTER).any()


@pytest.mark.parametrize(
    ("scenario", "ending", "rules"),
    [
        ("defend_the_center", "death", ""),
        ("basic", "success", "episode_start_time = 14"),
        ("defend_the_center", "time limit", "episode_timeout = 50"),
    ],
)
def test_the_last_step_has_the_final_variables(config, scenario, ending, rules):
    path = config(
        f"doom_scenario_path = {Path(vizdoom.scenarios_path, scenario)}.wad\n{rules}\n"
        "available_buttons = { MOVE_LEFT MOVE_RIGHT ATTACK }\n"
        "available_game_variables = { HEALTH DEAD KILLCOUNT POSITION_X POSITION_Y }"
    )
    with DoomEnv(path, "dict") as env:
        env.action_space.seed(0)
        env.reset(seed=0)
        infos = []
        terminated = truncated = False
        while not (terminated or truncated):
            obs, _, terminated, truncated, info = env.step(env.action_space.sample())
            assert obs["variables"].tolist() == np.float32(list(info.values())).tolist()
            infos.append(info)
        assert env.reset()[1]["KILLCOUNT"] == 0
    assert truncated == (ending == "time limit")
    assert info["DEAD"] == (info["HEALTH"] <= 0) == (ending == "death")
    assert info["KILLCOUNT"] == 1 or ending != "success"
    assert info != infos[-2]


def test_dict_observations_at_another_resolution():
    with DoomEnv("health_gathering", "dict", resolution=(160, 120), render_mode="rgb_array") as env:
        obs, info = env.reset(seed=0)
        assert np.array_equal(env.render(), obs["rgb"])
    assert obs["mask"].shape == (1, 120, 160) and obs["rgb"].shape == (120, 160, 3)
    assert obs["variables"].tolist() == [info["HEALTH"]] and 0 < info["HEALTH"] <= 100


def test_both_kinds_of_action_press_the_same_buttons():
    buttons = ["TURN_RIGHT", "ATTACK"]
    with DoomEnv(buttons=buttons) as single, DoomEnv(buttons=buttons, multi_discrete=True) as multi:
        single.reset(seed=0)
        multi.reset(seed=0)
        for action, pressed, ammo in [(0, [0, 0], 50), (1, [1, 0], 50), (2, [0, 1], None), (2, [0, 1], 49)]:
            obs, *_, info = single.step(action)
            assert np.array_equal(obs, multi.step(np.array(pressed))[0])
            assert ammo in (None, info["AMMO2"])
        with pytest.raises(ValueError, match=r"not in Discrete\(3\)"):
            single.step(3)
    with pytest.raises(RuntimeError, match="closed"):
        single.reset()


def test_a_users_config_by_relative_path(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with DoomEnv(config(BASIC).relative_to(tmp_path), "dict") as env:
        obs, _ = env.reset(seed=0)
    assert env.buttons == ("TURN_LEFT", "ATTACK")
    assert set(obs) == {"mask", "rgb", "depth"} and (obs["mask"] == MONSTER).any()
    assert Path.cwd() == tmp_path


def test_a_users_config_may_name_its_wad_by_an_absolute_path(config):
    path = config(BASIC.replace("my map.wad", str(Path(vizdoom.scenarios_path, "basic.wad"))))
    with DoomEnv(path.parent / ".." / path.parent.name / path.name) as env:
        assert (env.reset(seed=0)[0] == MONSTER).any()


def test_a_users_engine_settings_apply_and_are_not_rewritten(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with DoomEnv(config(BASIC), "rgb") as env:
        usual = env.reset(seed=0)[0]
    path = config(BASIC + "doom_config_path = mine.ini")
    settings = "[Doom.Player]\nstillbob=1"
    path.with_name("mine.ini").write_text(settings)
    with DoomEnv(path, "rgb") as env:
        assert not np.array_equal(env.reset(seed=0)[0], usual)
    assert path.with_name("mine.ini").read_text() == settings
    assert list(tmp_path.iterdir()) == [path.parent]


def test_files_in_the_working_folder_do_not_change_the_game(tmp_path, monkeypatch):
    with DoomEnv("deathmatch", "rgb") as env:
        usual = play(env, seed=0)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "_vizdoom").mkdir()
    for name in ("vizdoom", "vizdoom.pk3", "doom2.wad"):
        (tmp_path / name).write_text("something else")
    (tmp_path / "_vizdoom.ini").write_text("[Doom.Player]\nstillbob=1")
    (tmp_path / "_vizdoom" / "autoexec.cfg").write_text("stillbob 1")
    with DoomEnv("deathmatch", "rgb") as env:
        assert np.array_equal(play(env, seed=0), usual)
    (tmp_path / "_vizdoom.cfg").write_text("living_reward = 5")
    with pytest.raises(ValueError, match=r"_vizdoom\.cfg"):
        DoomEnv()


def test_a_config_as_windows_saves_it(config):
    path = config("")
    text = "# Größe\n" + BASIC.replace("my map", "..\\my maps\\my map")
    for encoding in ("utf-8-sig", "cp1252"):
        path.write_text(text, encoding, newline="\r\n")
        with DoomEnv(path) as env:
            assert env.buttons == ("TURN_LEFT", "ATTACK") and (env.reset(seed=0)[0] == MONSTER).any()


def room(config, things):
    """A .cfg whose map is a square room with these (type, x, y). The player faces east."""
    corners = [(-64, 900), (1500, 900), (1500, -900), (-64, -900)]
    text = 'namespace="zdoom"; sector{texturefloor="FLAT4"; textureceiling="FLAT4"; heightceiling=200;} // type=1;\n'
    for n, (x, y) in enumerate(corners):
        text += f'vertex{{x={x}.0; y={y}.0;}} sidedef{{sector=0; texturemiddle="BRICK9";}}'
        text += f"linedef{{v1={n}; v2={(n + 1) % 4}; sidefront={n}; blocking=true;}}"
    flags = "single=true; dm=true;" + "".join(f"skill{n}=true;" for n in range(1, 6))
    data = (text + "".join(f"thing{{type={kind}; x={x}.0; y={y}.0; {flags}}}" for kind, x, y in things)).encode()
    lumps = [(12, 0, b"MAP01"), (12, len(data), b"TEXTMAP"), (12, 0, b"ENDMAP")]
    path = config(BASIC.replace("my map", "room"))
    directory = b"".join(struct.pack("<II8s", *lump) for lump in lumps)
    path.with_name("room.wad").write_bytes(struct.pack("<4sII", b"PWAD", 3, 12 + len(data)) + data + directory)
    return path


def test_maps_without_a_single_player_start_run_or_are_refused(config):
    """In a process of its own, since the engine's failure is a segmentation fault."""
    script = """
import sys
from sb3buf.envs import DoomEnv
for path in sys.argv[1:]:
    with DoomEnv(path) as env:
        print(len({env.reset(seed=0)[0].tobytes(), env.step(2)[0].tobytes(), env.step(2)[0].tobytes()}) > 1)
"""
    paths = [Path(vizdoom.scenarios_path, name) for name in ("cig.cfg", "multi_duel.cfg")] + [room(config, [])]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "True"] and result.returncode == 1
    assert "room.wad has no place for the player to start" in result.stderr


def test_a_map_in_doom_s_binary_format_has_its_start_found(config):
    with DoomEnv(config("doom_map = map02\navailable_buttons = { ATTACK }")) as env:
        assert "-deathmatch" not in env._game.get_game_args()


def first_mask(config, things):
    with DoomEnv(room(config, [(1, 0, 0), *things])) as env:
        return env.reset(seed=0)[0][0]


def crowd(count):
    """A tree, and things in front of it, the furthest first."""
    tree, stimpack, clip, pillar = 54, 2011, 2007, 30
    kinds = np.random.default_rng(0).choice([stimpack, clip, pillar], count, p=[0.49, 0.49, 0.02])
    things = [(kind, 1000 - n * 800 // count, n * 97 % 400 - 200) for n, kind in enumerate(kinds)]
    return [(tree, 1400, 500), *things]


def test_no_pixel_of_a_crowd_has_a_wrong_class(config):
    """The oracle lays the masks of smaller crowds over each other."""
    things = crowd(260)
    empty = first_mask(config, [])
    expected = empty.copy()
    for start in range(0, len(things), 110):
        part = first_mask(config, things[start : start + 110])
        np.copyto(expected, part, where=part != empty)
    mask = first_mask(config, things)
    unknown = mask == CLASS_NAMES.index("Unknown")
    assert np.array_equal(mask[~unknown], expected[~unknown])
    assert 0 < unknown.sum() < (expected != empty).sum() / 20


def test_a_crowd_beyond_vizdooms_labels_has_a_screen_and_no_mask(config):
    with DoomEnv(room(config, [(1, 0, 0), *crowd(300)]), "rgb", render_mode="rgb_array") as env:
        assert np.array_equal(env.reset(seed=0)[0], env.render())
    with pytest.raises(RuntimeError, match="observation='rgb'"):
        first_mask(config, crowd(300))


def test_objects_that_share_a_label_are_told_apart_by_their_boxes():
    def label(value, category, x, width):
        return SimpleNamespace(value=value, object_category=category, x=x, width=width, y=0, height=1)

    labels = [label(1, "Key", 1, 2), label(1, "Key", 4, 3), label(9, "Ammo", 7, 2), label(9, "Health", 8, 2)]
    mask = class_mask(np.array([[1, 1, 1, 1, 1, 0, 1, 9, 9, 9]], np.uint8), labels)
    floor = "Floor/ceiling"
    expected = [floor, "Key", "Key", floor, "Unknown", "Wall", "Unknown", "Ammo", "Unknown", "Health"]
    assert [CLASS_NAMES[value] for value in mask[0]] == expected


@pytest.mark.parametrize(
    "text, error, message",
    [
        (BASIC + "no_such_key = 1", ValueError, "not a valid ViZDoom configuration"),
        (BASIC + "\n# hard\ndoom_skill = 5 # harder", ValueError, "Line 6 .*'doom_skill = 5 # harder'"),
        (BASIC + "available_buttons =\n  {\n  USE\n  }\nseed\xa0= 1", ValueError, r"Line 8 .*'seed\\xa0= 1'"),
        (BASIC.replace("my map.wad", '"my map.wad"'), FileNotFoundError, "takes no quotes"),
        (BASIC + "doom_map = map77", ValueError, "'map77' is not in"),
        (BASIC.replace("my map", "gone"), FileNotFoundError, "gone.wad"),
        (BASIC.replace("my map", "cut"), ValueError, "cut.wad is not a WAD file"),
        ("doom_scenario_path = my map.wad", ValueError, "on/off buttons"),
    ],
    ids=["key", "comment", "odd space", "quotes", "map", "missing wad", "damaged wad", "no buttons"],
)
def test_a_bad_config_is_refused(config, text, error, message):
    with pytest.raises(error, match=message):
        DoomEnv(config(text))


@pytest.mark.parametrize(
    "kwargs, error, message",
    [
        ({"scenario": "basik"}, ValueError, "unknown scenario 'basik'"),
        ({"scenario": "absent.cfg"}, FileNotFoundError, "absent.cfg"),
        ({"observation": "labels"}, ValueError, "'labels'"),
        ({"observation": ()}, ValueError, "tuple of distinct"),
        ({"observation": ("mask", "mask")}, ValueError, "tuple of distinct"),
        ({"observation": ("rgb", "dict")}, ValueError, "'dict'"),
        ({"observation": {"rgb", "mask"}}, ValueError, "tuple"),
        ({"resolution": (144, 256)}, ValueError, r"\(256, 144\)"),
        ({"frame_skip": 0}, ValueError, "frame_skip"),
        ({"buttons": ["FIRE"]}, ValueError, "'FIRE'"),
        ({"buttons": ["TURN_LEFT_RIGHT_DELTA"]}, ValueError, "on/off"),
        ({"buttons": ["ATTACK", "ATTACK"]}, ValueError, "distinct"),
        ({"render_mode": "human"}, ValueError, "render_mode"),
    ],
)
def test_bad_arguments_are_refused(kwargs, error, message):
    with pytest.raises(error, match=message):
        DoomEnv(**kwargs)


def test_a_dropped_env_stops_its_processes():
    before = set(psutil.Process().children())
    env = DoomEnv()
    started = set(psutil.Process().children()) - before
    del env
    gc.collect()
    assert started and not any(process.is_running() for process in started)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("killed", [False, True])
def test_an_unclosed_env_leaves_nothing_behind(tmp_path, killed):
    if killed and sys.platform != "linux":
        pytest.skip("only on Linux does the engine follow a killed owner")
    script = "from sb3buf.envs import DoomEnv; env = DoomEnv(); env.reset(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path), "HOME": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as python:
        python.stdout.readline()
        children = psutil.Process(python.pid).children()
        mapped = {Path(m.path) for child in children for m in child.memory_maps() if "/shm/" in m.path}
        assert children and list(tmp_path.iterdir())
        python.kill() if killed else python.communicate(b"\n")
    for _ in range(600):
        if not any(map(alive, children)):
            break
        time.sleep(0.05)
    assert not any(map(alive, children))
    assert not list(tmp_path.iterdir()) and not any(path.exists() for path in mapped)


def test_importing_the_envs_loads_no_game_or_learner():
    script = "import sys, sb3buf.envs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "stable_baselines3", "vizdoom", "ale_py"} & set(loaded)


def test_the_network_looks_each_class_up():
    network = MaskCNN(gym.spaces.Box(0, 9, (2, 48, 64), np.uint8), features_dim=16)
    masks = torch.randint(10, (3, 2, 48, 64))
    features = network(masks.float())
    with torch.no_grad():
        network.embedding.copy_(network.embedding.flip(0))
    assert features.shape == (3, 16)
    assert torch.equal(network((9 - masks).float()), features)
    assert not torch.equal(network(masks.float()), features)


@pytest.mark.parametrize("high, shape", [(np.inf, (3, 144, 256)), (31, (144, 256)), (31, (144, 256, 1))])
def test_the_network_refuses_what_is_no_bounded_picture_with_its_channels_first(high, shape):
    with pytest.raises(ValueError, match=r"bounded Box|stride"):
        MaskCNN(gym.spaces.Box(0, high, shape))


PLAYS_ON = """
from sb3buf.envs import DoomEnv
with DoomEnv("defend_the_center") as env:
    for _ in range(5):
        try:
            print(env.reset(seed=0)[0].sum(), env.step(1)[0].sum(), flush=True)
            while True:
                if env.step(0)[2]:
                    env.reset()
        except KeyboardInterrupt:
            pass
"""


@pytest.mark.skipif(sys.platform == "win32", reason="there are no process groups")
def test_an_env_plays_on_after_an_interrupt_to_the_whole_process_group():
    with subprocess.Popen([sys.executable, "-c", PLAYS_ON], stdout=subprocess.PIPE, start_new_session=True) as python:
        starts = []
        for line in python.stdout:
            starts.append(line)
            time.sleep(0.1)
            os.killpg(python.pid, signal.SIGINT)  # as Jupyter's stop button and a terminal's Ctrl-C do
    assert python.returncode == 0 and starts == starts[:1] * 5


@pytest.mark.parametrize("views", [("rgb", "mask", "depth"), ["depth", "rgb"], ("mask", "rgb"), ("rgb",), "depth"])
def test_views_are_channels_in_the_order_named(views):
    with DoomEnv("defend_the_center", views) as env, DoomEnv("defend_the_center", "dict") as keyed:
        together, apart = play(env, 3), play(keyed, 3)
        assert all(env.observation_space.contains(obs) for obs in together)
        assert env.reset()[0].flags.c_contiguous
    for obs, parts in zip(together, apart, strict=True):
        parts["rgb"] = parts["rgb"].transpose(2, 0, 1)
        parts["depth"] = parts["depth"].transpose(2, 0, 1)
        assert np.array_equal(obs, np.concatenate([parts[name] for name in np.atleast_1d(views)]))


def test_depth_grows_from_the_feet_to_the_horizon_and_changes_no_other_view():
    with DoomEnv("basic", ("rgb", "mask", "depth")) as env, DoomEnv("basic", ("rgb", "mask")) as without:
        frames = play(env, 0, 5)
        assert np.array_equal(frames[:, :4], play(without, 0, 5))
    floor = frames[0, 4, 85:, 30].astype(int)
    assert (np.diff(floor) <= 0).all() and floor[0] > 2 * floor[-1]


def test_doom_s_views_together_take_what_they_take_apart():
    with DoomEnv("my_way_home", ("rgb", "mask", "depth")) as env:
        frames = play(env, 0, 300)
    together, *apart = (
        sb3buf.CompressedArray.from_array(it, env_axis=False).nbytes for it in (frames, *np.split(frames, [3, 4], 1))
    )
    assert together < 1.03 * sum(apart)


def test_doom_s_screen_moves_to_planes_and_takes_little_more_than_under_zstd():
    frames = np.array([step.obs for step in sb3buf.envs.workload("rgb", 240, 0)])
    array = sb3buf.CompressedArray.from_array(frames)
    [pipeline] = array.store.pipelines.values()
    under_zstd = sum(len(sb3buf.codecs.get("zstd").encode(it)) for it in pipeline.transforms[0].apply(frames))
    assert str(pipeline) == "colour table + planes"
    assert array.store.payload_bytes < 1.25 * under_zstd
    assert np.array_equal(array[:], frames)


def what_the_convolutions_get(views, frames=1, **options):
    """An observation, and the planes that a policy makes of it."""
    env = DummyVecEnv([lambda: DoomEnv("defend_the_center", views, (160, 120))])
    with closing(VecFrameStack(env, frames, "first")) as env:
        network = {"features_extractor_class": MaskCNN, "features_extractor_kwargs": {"stride": 1, **options}}
        model = PPO("CnnPolicy", env, policy_kwargs=network, n_steps=64, device="cpu")
        env.reset()
        obs = [env.step([1])[0] for _ in range(frames)][-1]
    planes, extractor = [], model.policy.features_extractor
    extractor.convolutions.register_forward_pre_hook(lambda _, inputs: planes.append(inputs[0][0].numpy()))
    model.predict(obs)
    return obs[0], planes[0], extractor.embedding.detach().numpy()


@pytest.mark.parametrize(
    ("views", "n_stack", "masks"),
    [
        (("rgb", "mask", "depth"), 1, [3]),
        (("mask", "rgb"), 1, [0]),
        (("rgb", "depth"), 1, []),
        (("rgb", "mask"), 2, [3, 7]),
        (("depth", "mask"), 3, [1, 3, 5]),
    ],
)
def test_a_policy_looks_classes_up_and_divides_only_intensities_by_255_and_only_once(views, n_stack, masks):
    obs, planes, embedding = what_the_convolutions_get(views, n_stack, **({"n_stack": n_stack} if n_stack > 1 else {}))
    classes = embedding.T[:, obs[masks]].reshape(-1, 120, 160)
    assert np.allclose(planes, np.concatenate([classes, np.delete(obs, masks, axis=0) / 255]))


def test_the_network_asks_for_the_stack_where_sb3_has_reordered_the_bounds():
    with pytest.raises(ValueError, match="'n_stack': 4"):
        what_the_convolutions_get(("rgb", "mask"), 4)
    with pytest.raises(ValueError, match=r"not those of a VecFrameStack\(env, 3, 'first'\)"):
        MaskCNN(gym.spaces.Box(0, np.tile([[[255]], [[31]]], (1, 48, 48)), dtype=np.uint8), n_stack=3)


def test_the_network_takes_no_amounts_for_classes():
    signed = MaskCNN(gym.spaces.Box(-3, 3, (1, 48, 48)))
    assert signed(-torch.rand(2, 1, 48, 48)).shape == (2, 128)
    with pytest.raises(ValueError, match="must hold classes"):
        MaskCNN(gym.spaces.Box(0, 10, (1, 48, 48)))(torch.rand(2, 1, 48, 48))


def test_a_network_that_was_pickled_with_masks_alone_still_runs():
    network, masks = MaskCNN(gym.spaces.Box(0, 9, (2, 48, 64), np.uint8)), torch.randint(10, (3, 2, 48, 64)).float()
    expected = network(masks)
    del network._masks, network._intensities, network._divisors  # which release 0.3.0 did not have
    assert torch.equal(network(masks), expected)


@pytest.mark.parametrize("low", [0, -1])
def test_the_network_takes_a_channel_that_ends_at_zero(low):
    space = gym.spaces.Box(low, np.tile([[[0]], [[1]]], (1, 48, 48)), seed=0)
    assert MaskCNN(space)(torch.from_numpy(space.sample()[None])).isfinite().all()


def test_sb3_gives_the_screen_and_depth_of_a_dict_a_cnn_each():
    """SB3 refuses a Dict whose images have their channels on different axes."""
    with DoomEnv("basic", "dict", (160, 120)) as env:
        model = PPO("MultiInputPolicy", env, n_steps=64, device="cpu")
        assert env.action_space.contains(model.predict(env.reset()[0])[0])
    networks = {key: type(network).__name__ for key, network in model.policy.features_extractor.extractors.items()}
    assert networks == {"rgb": "NatureCNN", "depth": "NatureCNN", "mask": "Flatten", "variables": "Flatten"}
