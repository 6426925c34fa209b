"""Building and running an image with Docker, Podman or Buildah."""

import json
import shutil
import subprocess
import tarfile


def find_builder(wanted=""):
    """The first builder that works. A Docker client with no engine doesn't."""
    names = [wanted] if wanted else ["docker", "podman", "buildah"]
    for name in filter(shutil.which, names):
        if not subprocess.run([name, "info"], capture_output=True).returncode:
            return Buildah(name) if name.endswith("buildah") else Engine(name)
    return None


class Engine:
    """Docker or Podman, which take the same commands. Containers are on this machine's network."""

    def __init__(self, program):
        self.program = program

    def build(self, tag, context, flags):
        subprocess.run([self.program, "build", "--tag", tag, *flags, context], check=True)

    def run_command(self, container, image, flags, command):
        """The command line that runs `command` in a new container, as the image's user."""
        names = ["--name", container, "--hostname", container]
        return [self.program, "run", "--init", "--network", "host", *names, *flags, image, *command]

    def exec_command(self, container, flags, command):
        """The command line that runs `command` in a container that was started with `flags`."""
        return [self.program, "exec", container, *command]

    def remove_container(self, container):
        self._call("rm", "--force", container)

    def remove_image(self, image):
        self._call("rmi", image)

    def layers(self, image):
        """The digests of the image's layers, from the base up."""
        return json.loads(self._call("image", "inspect", image))[0]["RootFS"]["Layers"]

    def save(self, image, archive):
        self._call("save", "--output", archive, image)

    def files(self, image, archive):
        """Yield the path of every file in every layer, including those that a later layer deletes."""
        self.save(image, archive)
        with tarfile.open(archive) as saved:
            for name in json.load(saved.extractfile("manifest.json"))[0]["Layers"]:
                with tarfile.open(fileobj=saved.extractfile(name)) as layer:
                    yield from layer.getnames()
        archive.unlink()

    def _call(self, *args):
        return subprocess.check_output([self.program, *args], text=True)


class Buildah(Engine):
    """Buildah has no engine: a container is a file system, and each `run` in it needs all the flags."""

    def build(self, tag, context, flags):
        super().build(tag, context, ["--layers", *flags])

    def run_command(self, container, image, flags, command):
        self._call("from", "--name", container, image)
        return self.exec_command(container, flags, command)

    def exec_command(self, container, flags, command):
        return [
            self.program,
            "run",
            "--network",
            "host",
            "--hostname",
            container,
            *flags,
            container,
            *command,
        ]

    def remove_container(self, container):
        self._call("rm", container)

    def layers(self, image):
        return json.loads(self._call("inspect", "--type", "image", image))["OCIv1"]["rootfs"]["diff_ids"]

    def save(self, image, archive):
        self._call("push", "--quiet", image, f"docker-archive:{archive}")
