"""A container in a guest, as Docker and the guest's kernel see it."""

import json

# What `Container.confinement` gives for a process that can change nothing and gain nothing.
CONFINED = {"root": "ro", "capabilities": 0, "may gain privileges": False}


class Container:
    def __init__(self, guest, project, service):
        self.guest, self.name = guest, f"{project}-{service}-1"

    def inspect(self):
        return json.loads(self.guest.run(f"docker inspect {self.name}"))[0]

    @property
    def pid(self):
        """The guest's id for its first process."""
        pid = self.inspect()["State"]["Pid"]
        assert pid, f"{self.name} is not running"
        return pid

    def confinement(self):
        pid = self.pid
        lines = self.guest.run(f"cat /proc/{pid}/status").splitlines()
        status = dict(line.split(":", 1) for line in lines)
        mount = self.guest.run(f"findmnt --task {pid} --noheadings --output VFS-OPTIONS /")
        return {
            "root": mount.partition(",")[0],
            "capabilities": int(status["CapBnd"], 16),  # No other set can exceed this one.
            "may gain privileges": not int(status["NoNewPrivs"]),
        }

    def reaches(self, address, port):
        """Whether a connection from its network is accepted."""
        connect = f"socat -u /dev/null TCP:{address}:{port},connect-timeout=5"
        return self.guest.succeeds(f"nsenter --target {self.pid} --net {connect}")

    def crash(self):
        """Kills it behind Docker's back, and waits until Docker has started it again."""
        self.guest.run(f"kill -KILL {(pid := self.pid)}")

        def restarted():
            state = self.inspect()["State"]
            assert state["Status"] != "exited", f"Docker does not start {self.name} again"
            return state["Pid"] not in (0, pid)

        self.guest.wait(f"a new start of {self.name}", restarted)
