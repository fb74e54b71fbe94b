"""Progress bars. No test waits for luck: the work is held up, endless, or a gigabyte."""

import contextlib
import json
import math
import os
import re
import shutil
import signal
import struct
import time
from pathlib import Path

import pytest
from harness import PROGRAM
from processes import Terminal, with_text_in

pytestmark = pytest.mark.usefixtures("own_meshes")

ERASE = "\r\x1b[K"
DRAWING = r"\r([^\r\n\x1b]+)\x1b\[K"
FIGURES = r" +\[#* *\] +\d+%  [\d.]+ \w?B of [\d.]+ \w?B"


class Screen(Terminal):
    """Runs shardwire on a terminal, and keeps all that it shows."""

    def __init__(self, *arguments, columns=80, term="xterm", redirect=""):
        self.started = time.monotonic()
        script = f'stty cols {columns}; TERM={term} exec "$@" {redirect}'
        super().__init__("sh", "-c", script, "sh", PROGRAM, *arguments)
        self.shown = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.end)

    def expect(self, pattern):
        match = super().expect(pattern)
        self.shown += match.string[: match.end()]
        return match

    def finish(self, status=0):
        self.shown += self.unread
        with contextlib.suppress(OSError):  # That is how a terminal ends.
            while more := os.read(self.end, 65536):
                self.shown += more.decode()
        assert self.process.wait(60) == status, self.shown
        return self.shown

    def after_the_bar(self, status=0):
        before, erased, after = self.finish(status).rpartition(ERASE)
        assert erased and "\n" not in before and "\x1b" not in after, self.shown
        return after


@pytest.fixture
def layout():
    """A layout file that holds up its reader until `release` writes it."""
    os.mkfifo("held.json")
    return "held.json"


def release(layout):
    rules = [{"match": "*", "placements": ["replicate"]}]
    text = json.dumps({"mesh": "dp=1", "tensors": rules})
    with open(layout, "w") as pipe:
        Path("plain.json").write_text(text)
        os.rename("plain.json", layout)  # For a command that reads it again.
        pipe.write(text)


@pytest.fixture
def gigabyte(tmp_path):
    """A model of zeros in a sparse file. Each phase of work on it lasts for several drawings."""
    shapes = {f"self_attn.{name}_proj": [4096, 4096] for name in "qkvo"}
    shapes |= {"mlp.gate_proj": [36864, 4096], "mlp.up_proj": [36864, 4096]}
    shapes |= {"mlp.down_proj": [4096, 36864]}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        entry = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        header[f"model.layers.0.{name}.weight"] = entry
    text = json.dumps(header).encode()
    Path("model").mkdir()
    Path("model/config.json").write_text('{"num_attention_heads": 32}')
    with open("model/model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)
    yield "model"
    shutil.rmtree(tmp_path / "out", ignore_errors=True)


@pytest.mark.parametrize(
    "flags, phases, result",
    [
        ([], ["loading", "moving", "writing", "verifying"], "7 tensors, from"),
        (["--format", "hf"], ["writing", "verifying"], "7 tensors, 1.04 GB"),
        (["--format", "hf", "--quantize", "fp8_block"], ["quantising", "verifying"], "14 tensors"),
    ],
)
def test_each_phase_shows_and_the_result_has_a_clean_line(gigabyte, layout, flags, phases, result):
    with Screen("reshard", gigabyte, "--to", layout, "--out", "out", *flags) as screen:
        screen.expect("preparing")
        release(layout)
        assert screen.after_the_bar().startswith(result)
    for phase in phases:
        assert re.search(phase + FIGURES, screen.shown), phase
    assert re.search("verifying" + FIGURES + r"  [\d.]+ \w?B/s\x1b", screen.shown)


@pytest.mark.parametrize("columns", [200, 80, 40, 8])
def test_it_waits_fits_keeps_its_pace_and_goes_at_ctrl_c(llama, columns):
    with Screen("reshard", llama, "--to", "fsdp=2", "--repeat", 10**6, columns=columns) as screen:
        screen.expect(DRAWING)
        assert time.monotonic() - screen.started >= 0.5
        for _ in range(8):
            screen.expect(r"\rmovin")
        screen.type("\x03")
        assert screen.after_the_bar(-signal.SIGINT).startswith("shardwire: interrupted")
    drawings = re.findall(DRAWING, screen.shown)
    assert len(drawings) <= 1 + 10 * (time.monotonic() - screen.started - 0.5)
    assert max(len(line.removesuffix("^C") + "^C") for line in drawings) < columns


def test_it_goes_before_an_error(llama, tmp_path):
    with Screen("reshard", llama, "--to", "dp=1", "--repeat", 10**6) as screen:
        screen.expect("moving")
        own = set(with_text_in("environ", str(tmp_path)))
        os.kill(min(own & set(with_text_in("cmdline", "shardwire\0rank\0"))), signal.SIGKILL)
        assert re.match(r"shardwire: \w+ rank 0 .* SIGKILL", screen.after_the_bar(1))


def test_a_large_plan_counts_its_ranks(llama):
    with Screen("plan", llama, "--from", "fsdp=2048", "--to", "fsdp=2048") as screen:
        screen.expect(r"planning +\[#* *\] +\d+%  \d+ of 2048 ranks")
        screen.type("\x03")
        assert screen.after_the_bar(-signal.SIGINT).startswith("shardwire: interrupted")


@pytest.mark.parametrize("command", ["reshard", "plan"])
def test_json_gets_no_extra_byte(llama, layout, command):
    with Screen(command, llama, "--to", layout, "--json", redirect=">report") as screen:
        screen.expect("preparing")
        release(layout)
        assert screen.after_the_bar() == ""
    assert re.fullmatch(rb"{[ -~]*}\n", Path("report").read_bytes())


@pytest.mark.parametrize("options", [{"term": "dumb"}, {"redirect": "2>errors"}])
def test_a_dumb_terminal_and_a_file_get_no_bar(llama, layout, options):
    Path("errors").touch()
    with Screen("reshard", llama, "--to", layout, **options) as screen:
        with open(layout, "w"):  # Returns once the command waits for the layout.
            time.sleep(1)
            release(layout)
        assert re.match(r"\d+ tensors", screen.finish()) and "\x1b" not in screen.shown
    assert Path("errors").read_text() == ""


def test_a_background_job_leaves_the_prompt_alone(llama, layout):
    script = f'set -m; "$0" plan "$1" --to {layout} >/dev/null & wait $!; echo status $?'
    terminal = Terminal("bash", "-c", script, PROGRAM, llama)
    with open(layout, "w"):
        time.sleep(1)
        release(layout)
    assert "\x1b" not in terminal.expect("status 0").string
    terminal.process.wait(20)
