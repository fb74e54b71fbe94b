"""`--help` and the REPL's `help`, which are the command reference, and errors in a command line."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import BIN, run, run_json
from models import llama_tensors, save_model

pytestmark = pytest.mark.usefixtures("own_meshes")


def help_of(*command):
    result = run(*command, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def section(text, heading):
    """The indented lines under a heading, which is a pattern."""
    found = re.search(rf"^{heading}:\n((?:(?:  .*)?\n)*)", text, re.MULTILINE)
    return found[1] if found else ""


def all_commands(*command):
    yield command
    for name in re.findall(r"^  (\S+)", section(help_of(*command), "Commands"), re.MULTILINE):
        yield from all_commands(*command, name)


def examples_in(text):
    lines = [line.strip() for line in section(text, "Examples?").splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def shell(script):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    options = {"env": environment, "stdin": subprocess.DEVNULL, "timeout": 300}
    return subprocess.check_output(["sh", "-ec", script], text=True, **options)


@pytest.fixture
def model(tmp_path):
    """Has the name that the examples use."""
    tensors = llama_tensors(hidden=128, intermediate=256, key_value=64)
    config = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return save_model(tmp_path / "Qwen3-8B", tensors, config)


@pytest.fixture
def job():
    assert run("launch", "--mesh", "gpus=8", "--name", "job", "--detach").returncode == 0


def test_every_command_has_a_whole_help():
    commands = list(all_commands())
    assert {("reshard",), ("completion",), ("bench", "tables")} <= set(commands)
    for command in commands:
        text = help_of(*command)
        assert max(map(len, text.splitlines())) <= 80 and " \n" not in text, command
        assert f"\nUsage: {' '.join(['shardwire', *command])} " in text
        assert examples_in(text) and section(text, "Exit status"), command
        assert ("\n  --json " in text) == bool(section(text, "JSON keys")), command
        assert not re.search(r"\b(TEXT|U?INT|FLOAT|REQUIRED|OPTIONS)\b|:{", text), command


def test_examples_use_only_flags_that_exist():
    helps = {command: help_of(*command) for command in all_commands()}
    for example in (line for text in helps.values() for line in examples_in(text)):
        words = re.search(r"shardwire ([^|)>]*)", example)[1].split(" -- ")[0].split()
        text = helps.get(tuple(words[:2])) or helps[words[0],]
        for flag in (word for word in words if word.startswith("--")):
            assert re.search(rf"^  (-\w, )?{flag}\s", text, re.MULTILINE), example


def test_flags_show_their_choices_and_defaults():
    text = " ".join(help_of("reshard").split())
    assert re.search(r"--device DEVICE [^-]* Choices: cpu or cuda\. Default: cpu\.", text)
    assert "--heads QUERY,KV The" in text and "mxfp4 or nvfp4." in text
    assert re.search(r"--backoff SECONDS [^-]* Default:\s+0\.25\.", help_of("launch"))


@pytest.mark.parametrize("command", ["reshard", "plan"])
def test_the_examples_on_a_model_run(model, command):
    shell("\n".join(examples_in(help_of(command))))


def test_the_examples_on_a_mesh_run(job):
    Path("trainer").symlink_to("/bin/true")
    commands = ["ps", "top", "logs", "repl", "stop", "launch"]
    examples = [line for command in commands for line in examples_in(help_of(command))]
    # These never end, need a second mesh, or need other hosts.
    shell("\n".join(line for line in examples if not re.search("--follow|--grace|--on", line)))


def test_every_json_key_is_in_the_help(model, job):
    for command, *arguments in [
        ["reshard", model, "--to", "tp=2"],
        ["reshard", model, "--format", "hf", "--out", "out"],
        ["plan", model, "--to", "tp=2", "--changed", 0.1],
        ["doctor"],
        ["launch", "--mesh", "n=1", "--name", "other", "--detach"],
        ["ps"],
        ["ps", "job"],
        ["top", "job"],
        ["logs", "job"],
        ["stop", "job"],
    ]:
        text = help_of(command)
        named = re.findall(r"\w+", section(text, "JSON keys") + section(text, "Warnings"))
        assert set(run_json(command, *arguments)) <= set(named), command


def test_every_command_of_the_repl_has_examples_that_run(model, job):
    Path("trainer").symlink_to(BIN / "meshes")
    prepare = """
        spawn dp=2,tp=2 -- ./trainer
        new learner trainer
        tensor w f32 3x4
        tables t {"tables": {"a": {"rows": 4, "columns": 2}}, "plan": {"a": {"table_wise": 0}}}
        store s 1MiB
        put rollout/1 $w[0]
    """
    listing = run("repl", input="help").stdout
    names = re.findall(r"^  (\w+)", listing, re.MULTILINE)
    assert {"spawn", "call_one", "quit"} <= set(names)
    for name in names:
        text = run("repl", input=f"help {name}").stdout
        assert max(map(len, (listing + text).splitlines())) <= 80, name
        assert f"\nUsage: {name}" in text and examples_in(text), name
        result = run("repl", input=prepare + "\n".join(examples_in(text)))
        assert result.returncode == 0, (name, result.stderr)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("", "name a command, such as reshard; see `shardwire --help`"),
        ("resahrd model", "there is no command 'resahrd'; did you mean reshard?"),
        ("convert", "there is no command 'convert'; see `shardwire --help`"),
        ("bench table", "there is no command 'table'; did you mean tables?"),
        ("--json ps", "`shardwire` has no flag --json; see `shardwire --help`"),
        (
            "reshard m --quantise=x",
            "`shardwire reshard` has no flag --quantise; did you mean --quantize?",
        ),
        ("ps a b", "the argument 'b' was not expected; see `shardwire ps --help`"),
        ("plan m --to", "--to has too few or too many values; write it once, as --to LAYOUT"),
        ("plan m --to a --to b", "--to has too few or too many values; write it once"),
        ("plan m --to a --heads 8", "write it once, as --heads QUERY,KV"),
        ("reshard m --device tpu", "--device: 'tpu' is not cpu or cuda; see"),
        ("reshard m --repeat 1.5", "--repeat: '1.5' is not a whole number from 1 to 1000000; see"),
        ("plan m --to a --changed 2", "--changed: '2' is not a number from 0 to 1; see"),
        ("bench reshard --layers 0", "; see `shardwire bench reshard --help`"),
    ],
)
def test_a_wrong_command_line_is_explained(arguments, message):
    result = run(*arguments.split())
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and message in line
