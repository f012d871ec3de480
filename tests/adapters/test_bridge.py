"""Tests the bridge. Tests that take `interpreter` also run in each Python of NAVSTRESS_OLD_PYTHONS."""

import contextlib
import inspect
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from navstress.adapters.bridge.agent import build_bridged_agent
from navstress.adapters.bridge.errors import RemoteDisconnectedError, RemoteError
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.bridge.server_remote import MESSAGE_MARKER
from navstress.adapters.bridge.world import BridgedWorld
from navstress.components.component_spec import RemoteInterpreterPool
from navstress.components.worker_spec import AgentSpec, WorkerSpec
from navstress.components.world_spec import WorldSpec
from navstress.core.agent_forking import fork_agent
from navstress.core.agent_runner import AgentRunner
from navstress.core.errors import InputError, SetupError
from navstress.core.records import CLEAN, Conditions, RolloutSpec, Switching
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.core.rollout import BatchedRolloutRunner
from navstress.runner.episode_source import request_world_episodes
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import generate_split_episodes
from tests.support import remote_fakes
from tests.support.bridge_helpers import PYTHONS
from tests.support.fake_world import FakeWorld, make_episode, run_rollouts
from tests.support.rollouts import run_trials

REMOTE_FAKES = remote_fakes.__file__
DILA = Conditions(0.8, switching=Switching("heading"))


@pytest.fixture(scope="module", params=PYTHONS)
def interpreter(request):
    with contextlib.closing(RemoteInterpreter(request.param, timeout=120)) as interpreter:
        yield interpreter


@pytest.fixture(scope="module")
def small_world():
    return SimWorld(resolution=Resolution(32, 24))


def run_locally(world, name, **arguments):
    """Returns four trials and their rollouts, with the agent built in this process as a run builds it."""
    (first,) = generate_split_episodes("test", [0], None)
    trials = [RolloutSpec(first), RolloutSpec(first, CLEAN, 1), RolloutSpec(first, DILA), RolloutSpec(first, DILA, 2)]
    with RemoteInterpreterPool() as interpreters:
        agent_runner = WorkerSpec(AgentSpec(f"{REMOTE_FAKES}:{name}", arguments), seed=5).build(interpreters)[1]
    return trials, run_trials(BatchedRolloutRunner(world, agent_runner, 5), trials)


def make_trials(*instructions):
    return [RolloutSpec(replace(make_episode(index), instruction=text)) for index, text in enumerate(instructions)]


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return shlex.quote(str(path))


def wait_for_exit(processes):
    """Returns the processes that are still running after 20 s. A zombie counts as exited."""
    for _ in range(200):
        processes = psutil.wait_procs(processes, timeout=0.1)[1]
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
            if not processes:
                break
    return processes


def is_identical(first, second):
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray | np.generic):
        return (first.dtype, first.shape, first.tobytes()) == (second.dtype, second.shape, second.tobytes())
    if isinstance(first, dict):
        return is_identical(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(is_identical, first, second, strict=True))
    return repr(first) == repr(second)


_DTYPES = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes() | arrays.unicode_string_dtypes()
_ARRAYS = arrays.arrays(_DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
_KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.sampled_from(["object", "array"])
_PLAIN = st.recursive(
    _KEYS | st.floats() | _ARRAYS | _ARRAYS.map(np.transpose) | st.floats(width=32).map(np.float32),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner),
    max_leaves=8,
)


@given(value=_PLAIN)
def test_plain_data_survives_round_trip(interpreter, value):
    assert is_identical(interpreter.load("builtins:list")([value])[0], value)


def test_large_array_arrives_writable(interpreter):
    frame = np.random.default_rng(0).random((700, 700))
    assert np.array_equal(interpreter.load("numpy:negative")(frame, out=frame), -frame)


def test_other_objects_are_proxied(interpreter):
    queue, namespace = interpreter.load("collections:deque")([1, 2]), interpreter.load("types:SimpleNamespace")(size=3)
    namespace.queue = queue
    namespace.queue.append("three")
    assert (list(queue), len(queue), queue[0], 2 in queue, namespace.size) == ([1, 2, "three"], 3, 1, True, 3)
    assert not hasattr(namespace, "color")
    assert interpreter.load("operator:attrgetter")("start.heading", "details")(make_episode()) == (0, {})
    assert str(inspect.signature(interpreter.load(f"{REMOTE_FAKES}:PlainDataWorld"))) == "(robot, side=None)"
    with pytest.raises(TypeError, match="cannot cross the bridge"):
        queue.append(object())
    assert len(queue) == 3


def test_remote_exception_keeps_type_and_traceback(interpreter):
    with pytest.raises(ValueError, match="JSONDecodeError: Expecting") as raised:
        interpreter.load("json:loads")("{")
    assert isinstance(raised.value, RemoteError) and "in raw_decode" in raised.value.__notes__[0]


@pytest.mark.parametrize("name", ["StochasticAgent", "BatchedStochasticAgent"])
def test_bridged_agent_matches_local_agent(interpreter, small_world, name):
    interpreter.close()  # so that its file is imported again
    trials, local_rollouts = run_locally(small_world, name, steps=20)
    agent = build_bridged_agent(interpreter, f"{REMOTE_FAKES}:{name}", {"steps": 20}, seed=5)
    agent_runner = AgentRunner(agent, small_world)
    assert run_trials(BatchedRolloutRunner(small_world, agent_runner, 5), trials) == local_rollouts
    assert (
        all(rollout.steps == 21 for rollout in local_rollouts)
        and local_rollouts[2].switch_count
        and local_rollouts[0].actions != local_rollouts[1].actions
    )
    assert len(interpreter.load(f"{REMOTE_FAKES}:ALIVE")) == 1  # every fork has been freed


def test_bridged_torch_agent_matches_local_agent(small_world):
    trials, local_rollouts = run_locally(small_world, "TorchAgent")
    with contextlib.closing(RemoteInterpreter(sys.executable)) as interpreter:
        agent_runner = AgentRunner(
            build_bridged_agent(interpreter, f"{REMOTE_FAKES}:TorchAgent", {}, seed=5), small_world
        )
        assert run_trials(BatchedRolloutRunner(small_world, agent_runner, 5), trials) == local_rollouts
    assert len(set(local_rollouts[0].actions)) == 4


@pytest.mark.parametrize("name", ["CrashingAgent", "BatchedCrashingAgent"])
def test_agent_crash_fails_only_its_rollout(interpreter, name, capsys):
    agent = build_bridged_agent(interpreter, f"{REMOTE_FAKES}:{name}", {}, 0)
    rollouts = run_rollouts(agent, make_trials("fine", "raise", "segfault", "exit", "fine"))
    assert [rollout.success for rollout in rollouts] == [True, False, False, False, True]
    assert 'raise RuntimeError("planted")' in capsys.readouterr().err
    assert "ended by signal 11" in rollouts[2].error
    assert [rollouts[1].error, rollouts[3].error] == [
        rollout.error for rollout in run_rollouts(getattr(remote_fakes, name)(), make_trials("raise", "exit"))
    ]


def test_restart_error_omits_the_command(tmp_path, capsys):
    start_once = write_script(tmp_path / "python", f'mkdir {tmp_path}/started || exit 1; exec {PYTHONS[-1]} "$@"')
    with contextlib.closing(RemoteInterpreter(f"env API_KEY=sesame {start_once}")) as interpreter:
        _, after = run_rollouts(
            build_bridged_agent(interpreter, f"{REMOTE_FAKES}:CrashingAgent", {}, 0), make_trials("segfault", "fine")
        )
    assert "could not be started again" in after.error and "sesame" not in after.error
    assert "before the bridge was up" in capsys.readouterr().err


def test_adapter_exception_fails_only_its_rollout(interpreter):
    class Adapter(FakeWorld):
        def spawn(self, episode, nudge_seed):
            interpreter.load("json:loads")(episode.instruction)
            return super().spawn(episode, nudge_seed)

    failed, fine = run_trials(
        BatchedRolloutRunner(Adapter(), AgentRunner(remote_fakes.LightDependentAgent(), Adapter()), 0),
        make_trials("{", "{}"),
    )
    assert "JSONDecodeError" in failed.error and fine.success


def test_remote_output_goes_to_stderr(tmp_path, capfd):
    command = write_script(tmp_path / "python", f'echo a banner; printf "half a line"; exec {PYTHONS[-1]} "$@"')
    with contextlib.closing(RemoteInterpreter(command)) as interpreter:
        assert run_rollouts(
            build_bridged_agent(interpreter, f"{REMOTE_FAKES}:CrashingAgent", {}, 0), make_trials("print")
        )[0].success
    out, err = capfd.readouterr()
    assert not out
    for expected in ("a banner", "half a line", "from Python", "from the first stdout", "from C", "from a child"):
        assert expected in err


def test_timeout_kills_process_tree_and_restarts():
    with contextlib.closing(RemoteInterpreter(PYTHONS[-1])) as interpreter:
        processes = list(map(psutil.Process, interpreter.load(f"{REMOTE_FAKES}:start_helper")()))
        hang = interpreter.load(f"{REMOTE_FAKES}:block_interpreter")
        interpreter.timeout = 0.2
        with pytest.raises(RemoteDisconnectedError, match=r"gave no answer for 0\.2 s"):
            hang()
        assert not wait_for_exit(processes)
        with pytest.raises(RemoteDisconnectedError):
            hang()
        interpreter.timeout = 60
        assert interpreter.load("math:sqrt")(4) == 2


def test_killed_client_leaves_no_orphans():
    program = f"""
from navstress.adapters.bridge.interpreter import RemoteInterpreter
interpreter = RemoteInterpreter({PYTHONS[-1]!r})
remote = interpreter.load({REMOTE_FAKES!r} + ":")
remote.start_helper()
interpreter.load("builtins:exec")("print('hanging'); remote.block_interpreter()", {{"remote": remote}})
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, start_new_session=True) as client:
        assert client.stderr.readline().strip() == b"hanging"
        descendants = psutil.Process(client.pid).children(recursive=True)
        os.killpg(client.pid, signal.SIGKILL)  # as a worker is terminated
        assert len(descendants) == 3 and not wait_for_exit(descendants)


@pytest.mark.parametrize("python", PYTHONS)
def test_file_loads_while_inputs_are_recorded(python):
    with contextlib.closing(RemoteInterpreter(python)) as interpreter:
        interpreter.record_inputs([])
        assert interpreter.load(f"{REMOTE_FAKES}:PlainDataWorld").max_lanes == 4
        assert any(name.endswith("remote_fakes.py") for _, name, _ in interpreter.take_inputs())


def test_close_runs_remote_exit_handlers(interpreter, tmp_path):
    interpreter.load("atexit:register")(interpreter.load("os:mkdir"), str(tmp_path / "cleaned_up"))
    interpreter.close()
    assert (tmp_path / "cleaned_up").is_dir()


@pytest.mark.parametrize(
    "reply",
    [
        b"not JSON",
        b'[true,{"array":["|O",[1]]}]',
        b'[true,{"array":["<f8",[100000,100000]]}]',
        b'[true,{"record":["Name",{"dict":[]}]}]',
        b"[" * 100000,
    ],
    ids=["text", "objects", "huge", "record", "deep"],
)
def test_malformed_reply_is_rejected(reply, tmp_path):
    (tmp_path / "replies").write_bytes(MESSAGE_MARKER + b'[true,"hello"]\n' + MESSAGE_MARKER + reply + b"\n")
    with pytest.raises(RemoteDisconnectedError, match="not a reply"):
        RemoteInterpreter(write_script(tmp_path / "python", f"cat {tmp_path}/replies; cat >/dev/null")).load("math:pi")


def test_proxy_hides_array_interface(interpreter):
    namespace = interpreter.load("types:SimpleNamespace")(
        __array_interface__={"data": (8, True), "shape": (1,), "typestr": "|u1"}
    )
    assert not hasattr(namespace, "__array_interface__")


def test_missing_remote_file_is_sent(tmp_path):
    """As in a container: the command moves the file away before Python starts."""
    (tmp_path / "agent.py").write_bytes(b"\xef\xbb\xbfdef answer():\r\n    return 'caf\xc3\xa9'\r\n")
    command = write_script(tmp_path / "python", f'rm {tmp_path}/agent.py; cd /; exec env -i {PYTHONS[-1]} "$@"')
    with contextlib.closing(RemoteInterpreter(command)) as interpreter:
        assert interpreter.load(f"{tmp_path}/agent.py:answer")() == "café"


def test_only_user_files_extend_sys_path(interpreter, tmp_path):
    (tmp_path / "sibling.py").write_text("SIZE = 7")
    (tmp_path / "agent.py").write_text("from sibling import SIZE")
    assert interpreter.load(f"{tmp_path}/agent.py:SIZE") == 7
    before = interpreter.load("sys:path")
    interpreter.load(f"{inspect.getfile(RemoteInterpreter).replace('interpreter.py', 'server_remote.py')}:")
    assert interpreter.load("sys:path") == before


def test_conda_run_forwards_the_pipes(tmp_path):
    conda = write_script(
        tmp_path / "conda", f'[ "$2" = --no-capture-output ] || exec </dev/null; shift 5; {PYTHONS[-1]} "$@"'
    )
    with contextlib.closing(RemoteInterpreter(f"{conda} run -n old python")) as interpreter:
        assert interpreter.versions.startswith("Python 3.")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("/no/such/python", "Cannot run `/no/such/python`.*No such file"),
        (f"{sys.executable} -I -S", "exited with status 1 before the bridge was up.*NumPy"),
        (f"""sh -c '{sys.executable} "$@" </dev/null' sh""", "`docker run` does so with -i"),
        ("python 'x", "No closing quotation"),
        (" ", "is empty"),
    ],
)
def test_invalid_command_is_explained(command, expected):
    with pytest.raises((InputError, SetupError), match=expected):
        RemoteInterpreter(command).load("math:pi")


@pytest.mark.parametrize(
    ("spec", "arguments", "expected"),
    [
        (f"{REMOTE_FAKES}:StochasticAgnet", {}, "Did you mean 'StochasticAgent'"),
        (f"{REMOTE_FAKES}:StochasticAgent", {"stepz": 1}, "Cannot build .*stepz"),
        (
            f"{REMOTE_FAKES}:WrongSignatureAgent",
            {},
            r"WrongSignatureAgent is not an agent: it has no method reset\(instruction, seed\)",
        ),
        ("no_such.module:Agent", {}, "No module named 'no_such'"),
        ("no_such_file.py:Agent", {}, "No such file"),
        ("builtins:dict", {}, "must make an agent"),
    ],
)
def test_invalid_agent_is_explained(spec, arguments, expected):
    with contextlib.closing(RemoteInterpreter(PYTHONS[-1])) as interpreter, pytest.raises(InputError, match=expected):
        build_bridged_agent(interpreter, spec, arguments, 0)


def test_unforkable_agent_is_reported(interpreter):
    assert (
        "fork"
        not in AgentRunner(
            build_bridged_agent(interpreter, f"{REMOTE_FAKES}:UnforkableAgent", {}, 0), FakeWorld()
        ).capabilities
    )
    with pytest.raises(InputError, match=r"UncopyableAgent cannot be copied.*generator"):
        fork_agent(build_bridged_agent(interpreter, f"{REMOTE_FAKES}:UncopyableAgent", {}, 0))


def test_shared_interpreter_recovers_after_world_crash(interpreter):
    world = BridgedWorld(
        interpreter, f"{REMOTE_FAKES}:PlainDataWorld", {"robot": HABITAT_2022, "resolution": (8, 8), "side": 2}
    )
    runner = BatchedRolloutRunner(
        world, AgentRunner(build_bridged_agent(interpreter, f"{REMOTE_FAKES}:LightDependentAgent", {}, 0), world), 0
    )
    (episode,) = request_world_episodes(WorldSpec("PlainDataWorld"), world, [3])
    assert (episode, world.robot, world.notes) == (
        replace(make_episode(3), scene="hall"),
        HABITAT_2022,
        ("The hall is bare.",),
    )
    trials = [RolloutSpec(episode), RolloutSpec(episode, Conditions(0.2)), RolloutSpec(episode, DILA)]
    expected = run_rollouts(remote_fakes.LightDependentAgent(), trials)
    assert run_trials(runner, trials) == expected and [rollout.success for rollout in expected] == [True, False, False]

    raised, disconnected, restarted = run_trials(
        runner, [RolloutSpec(replace(episode, scene=name)) for name in ("raise", "exit", "hall")]
    )
    assert raised.error.startswith("RuntimeError: planted (remote_fakes.py")
    assert (disconnected.error, restarted) == ("The bridged Python exited with status 1.", expected[0])
