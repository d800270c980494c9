"""Drives Firefox by Marionette, its own protocol. Playwright needs a patched build of it."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

START_SECONDS = 120
# With port 0 Firefox takes a free one, and writes its number into the profile.
PREFERENCES = """
user_pref("marionette.port", 0);
user_pref("network.dns.disabled", true);
user_pref("ui.prefersReducedMotion", 1);
"""


class Firefox:
    """Each message is its length, a colon, and JSON."""

    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._receive()  # The greeting.
        self.send("NewSession", timeouts={"implicit": 30_000})

    def send(self, command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result.get("value") if isinstance(result, dict) else result

    def _receive(self):
        length = b""
        while (character := self._stream.read(1)) != b":":
            assert character, "Firefox has closed the connection"
            length += character
        return json.loads(self._stream.read(int(length)))

    def find(self, selector):
        """It waits until there is such an element."""
        (element,) = self.send("FindElement", using="css selector", value=selector).values()
        return element

    def click(self, selector):
        self.send("ElementClick", id=self.find(selector))

    def type(self, selector, text):
        self.send("ElementSendKeys", id=self.find(selector), text=text)

    def text(self, selector):
        return self.send("GetElementText", id=self.find(selector))


@contextmanager
def running_firefox(executable, profile):
    profile.mkdir()
    (profile / "user.js").write_text(PREFERENCES)
    command = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        port_file, deadline = profile / "MarionetteActivePort", time.monotonic() + START_SECONDS
        while not (port_file.exists() and (port := port_file.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
            time.sleep(0.1)
        with socket.create_connection(("127.0.0.1", int(port)), START_SECONDS) as connection:
            yield Firefox(connection)
    finally:
        process.terminate()
        process.wait()
