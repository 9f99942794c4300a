"""Two hosts, as network namespaces that reach each other and nothing else."""

import os
import subprocess

from tests.support.jobs import write_script

ADDRESSES = "10.0.0.1", "10.0.0.2"


class Hosts:
    def __init__(self, launch, folder):
        self._launch, self._folder = launch, folder
        self.names = [f"meshwright-{os.getpid()}-{number}" for number in range(2)]

    def ip(self, host, words):
        command = ["ip", "-n", self.names[host], *words.split()]
        subprocess.run(command, check=True, capture_output=True, text=True)

    def make(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "add", name], check=True, capture_output=True, text=True)
        self.ip(0, f"link add wire type veth peer name wire netns {self.names[1]}")
        for host, address in enumerate(ADDRESSES):
            for words in f"address add {address}/24 dev wire", "link set lo up", "link set wire up":
                self.ip(host, words)

    def remove(self):
        for name in self.names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)

    def launch(self, host, command, **variables):
        return self._launch(["ip", "netns", "exec", self.names[host], *command], **variables)

    def run(self, source, command_of, **variables):
        """Start a script on two ranks of each host."""
        rest = "--nproc-per-node=2", write_script(self._folder, source)
        variables["OMP_NUM_THREADS"] = "1"
        return [self.launch(host, [*command_of(host), *rest], **variables) for host in range(2)]
