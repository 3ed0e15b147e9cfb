"""Running a command as a user would, and watching the processes that it starts."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

FEDSIGHT = Path(sys.executable).with_name("fedsight")
PATIENCE = 1200  # Seconds. It only catches a hang: a busy machine needs a minute for each exchange.
# A time limit needs Ray, without which nothing could end a site that hangs.
ON_RAY = ("--round-timeout", PATIENCE)


class Watched:
    """A command in a terminal session of its own. Use it in a `with` block."""

    def __init__(self, *command, **options):
        self._output = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            [str(part) for part in command],
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )
        self.descendants = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (self.process, *self.descendants):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._output.close()

    @property
    def output(self):
        return Path(self._output.name).read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.output
            with suppress(psutil.NoSuchProcess):
                self.descendants.update(self.process.children(recursive=True))
            time.sleep(0.2)

    def wait_for_text(self, text):
        self.wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output

    def finish(self):
        self.wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def survivors(self):
        alive = []
        for process in self.descendants:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def find(self, text):
        """Return the one running descendant that has this in the start of its command line."""
        self.descendants.update(self.process.children(recursive=True))
        (found,) = (p for p in self.survivors() if text in " ".join(p.cmdline()[:3]))
        return found


def as_flags(settings):
    return [
        f"--{'' if value else 'no-'}{key}" if isinstance(value, bool) else f"--{key}={value}"
        for key, value in settings.items()
    ]


def fedsight_run(*arguments, **options):
    return Watched(FEDSIGHT, "run", *arguments, **options)


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def lose_power(watched):
    """End a command and all that it started at one stroke, so that none can clean up."""
    family = [watched.process, *watched.process.children(recursive=True)]
    for signal in (psutil.Process.suspend, psutil.Process.kill):
        for process in family:
            with suppress(psutil.NoSuchProcess):
                signal(process)
    watched.finish()
