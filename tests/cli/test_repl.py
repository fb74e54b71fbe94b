"""The REPL, from a script and in a terminal."""

import re
import shlex
import subprocess

import pytest
from harness import PROGRAM, RANK, run, wait_until
from processes import Terminal, holders_of

pytestmark = pytest.mark.usefixtures("own_meshes")

SPAWN = f"spawn dp=2,tp=2 -- {shlex.quote(str(RANK))}\nnew probe probe\n"


def output_of(script):
    result = run("repl", input=script)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_messages_reach_a_mesh_or_a_slice(own_meshes):
    lines = output_of(
        SPAWN
        + """
        # A comment.
        call probe[dp=0].scale {"lr": 0.25, "steps": 2}
        call probe[tp = 1].rank
        last = call_one probe[dp=-1,tp=-1].rank
        broadcast probe.note ["me", $last]
        choose probe.notes
        stream probe[dp=1,tp=1].echo "$last"
        """
    ).splitlines()
    assert lines[2:] == ["0-1: 0.5", "1: 1", "3: 3", "3", '{"me": [3]}', '3: "$last"']
    assert not holders_of(own_meshes)


def test_listings():
    text = output_of(SPAWN + "ps [dp=1]\nactors\ntypes\nlocate [tp=0]\nhelp\n")
    assert re.search(r"3 +dp=1,tp=1 +\S+ +\d+ +0 +running", text) and "dp=0,tp=0" not in text
    for words in ["probe: probe on rank 0-3", "scale(lr, steps)", "generator", "call_one ACTOR"]:
        assert words in text
    assert "\nwholly within direct access\n0 reaches 2 by shm" in text


def test_tables():
    text = output_of("""
        spawn gpus=2
        tables t {"tables": {"a": {"rows": 4, "columns": 2}}, "plan": {"a": {"table_wise": 0}}}
        replan t {"a": {"column_wise": [0, 1]}}
        shards t
        print 1:a@0,1
        respawn [gpus=0]
        shards t""")
    assert re.search(r"\n *1 +16 B +0 B", text) and re.search(r"a +\[0:4, 1:2\] +1", text)
    assert re.search(r"1\D+3\D+5\D+7\]", text) and re.search(r"\[0:4, 0:1\] +0 +lost", text)


def test_the_store():
    text = output_of("""
        spawn gpus=2
        store s 1MiB
        tensor w f32 3x4
        put rollout/1 $w[0]
        put rollout/2 1:w[0]
        get rollout/1[1, ::2]
        delete rollout/1 absent
        keys roll""")
    assert text.endswith("[4, 6]\ndeleted 1 of 2\nrollout/2\n")


def test_tensors():
    text = output_of("""
        spawn gpus=2
        tensor w f32 3x4
        row = call_one tensors[gpus=1].copy {"name": "row", "from": $w[0][1, ::2]}
        print $row
        print 0:w[1:, -1]
        call_one tensors[gpus=1].sum $w[0]
        buffers
        segments [gpus=1]""")
    assert "\n[4, 6]\n[ 7, 11]\n66.0\n" in text
    assert re.search(r"1:row +#\d+ +F32 +\[2\] +8 B", text)
    assert re.search(r"\n +1 +0x[0-9a-f]+ +[\d.]+ \w+ +shareable +\d+ +local, shm 0x", text)


def test_a_tensor_lands_on_the_ranks_named_when_some_have_stopped():
    text = output_of("spawn n=4\nstop [n=0]\ntensor w[n=2:] f32 2\ntensor v[n=1:3] f32 2\nbuffers")
    assert sorted(re.findall(r"\n(\d:\w) ", text)) == ["1:v", "2:v", "2:w", "3:w"]


def test_a_reshard(llama, tmp_path):
    output_of(f"reshard {shlex.quote(str(llama))} --from fsdp=2 --to tp=3 --out out")
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_a_script_as_windows_saves_it():
    assert output_of("\ufeffx = [1, 2]\r\n$x[1]\r\nquit\r\nnonsense").endswith("\n2\n")


def test_a_long_line_stays_one_line():
    assert output_of(f'x = "{"a" * 200_000}"\n# {"b" * 200_000} nonsense\n$x').count("a") == 400_000


def test_values_stay_text():
    assert not re.search("[\x7f-\x9f]", output_of(r'{"\u009b2J": ["\u009b31m\u007f"]}'))


def test_a_closed_input_is_an_empty_script():
    subprocess.run(["sh", "-c", 'exec "$0" repl <&-', PROGRAM], check=True, timeout=20)


def test_help_does_not_offer_the_json_that_it_refuses():
    assert "leave out --json" in run("repl", "--json", input="").stderr
    offered = run("repl", "--help").stdout
    assert "--transport" in offered and "--json" not in offered


def test_an_index_must_be_closed():
    result = run("repl", input=f"x = {list(range(20))}\n$x[12")
    assert result.returncode == 2 and "line 2" in result.stderr


@pytest.mark.parametrize(
    "line, words",
    [
        ("cal probe.rank", "did you mean call?"),
        ("call prob.rank", "did you mean probe?"),
        ("call probe.rnak", "did you mean rank?"),
        ("call probe[pd=0].rank", "did you mean"),
        ("call probe[dp=0.rank", "not closed"),
        ("call probe.scale {lr: 1}", "not valid JSON"),
        ('call probe.scale {"lr": $nothing}', "no $nothing"),
        ('call probe.raise "bad batch"', "bad batch"),
        ("print 0:w", "no buffer 'w'"),
        ("store s", "capacity"),
        ("tensor w f33 2x2", "f33"),
        ("call probe[dp=1,tp=1].exit 3", "status 3"),
    ],
)
def test_a_script_stops_at_its_first_error(own_meshes, line, words):
    result = run("repl", input=f'{SPAWN}{line}\n"not reached"\n')
    assert result.returncode != 0 and "not reached" not in result.stdout
    (error,) = [line for line in result.stderr.splitlines() if "line 3: " in line]
    assert words in error
    assert not holders_of(own_meshes)


def test_the_prompt(own_meshes):
    terminal = Terminal(PROGRAM, "repl")

    def enter(keys, answer):
        terminal.expect(r"\n\S+> ")
        wait_until(lambda: not terminal.echoes())  # The prompt shows before the editor takes keys.
        terminal.type(keys + "\r")
        terminal.expect(answer)

    enter("spwan", r"did you mean spawn\?")
    enter(SPAWN.splitlines()[0], "4 ranks")
    enter("new probe probe", "on rank 0-3")
    enter("cho\tpr\tsca\t0.75", r"\n0.75")
    enter("\x1b[A\x7f\x7f25", r"\n0.25")
    enter('call probe.wait_for "never"', "never")
    wait_until(terminal.echoes)
    terminal.type("\x03")
    terminal.expect("interrupted")
    enter("respawn []", r"3 +dp=1,tp=1 +\S+ +\d+ +1 +running")
    enter('call probe[dp=0,tp=1].say ["hello", 1]', r"\[1\] hello")
    terminal.expect("> ")
    wait_until(lambda: not terminal.echoes())
    for answer in ["\r", "\x04"]:
        terminal.type("\x04")
        terminal.expect(r"(?s)Leaving ends 4 ranks.*?> ")
        wait_until(lambda: not terminal.echoes())
        assert len(holders_of(own_meshes)) >= 5, "a keeper and four ranks"
        terminal.type(answer)
        if answer == "\r":
            terminal.expect(r"\n\S+> ")
            wait_until(lambda: not terminal.echoes())
    assert terminal.process.wait(20) == 0 and not holders_of(own_meshes)

    terminal = Terminal(PROGRAM, "repl")
    enter("\x1b[A", "there is no mesh yet")
