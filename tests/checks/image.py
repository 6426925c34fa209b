"""`make image-check`: build the CPU image, and run Compose's services in it. `make test` doesn't collect this file.

The Makefile passes BASE, BUILDER, BUILD_FLAGS and RUN_FLAGS in the environment.
"""

import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import PurePosixPath

import httpx2
import pytest

from rig import ROOT, compose, until, words
from rig.containers import find_builder
from rig.site import Site

pytestmark = pytest.mark.timeout(3600)

IMAGE = "localhost/speechfleet:check"
SENTENCE = "The weather is lovely this morning, so we are walking to the market."
#: Files that a user might keep among the source. The check puts them there.
PRIVATE_FILES = (".env", ".env.production", "speechfleet.toml", "production-settings.toml", "gateway-tls.key")


@pytest.fixture(scope="module")
def builder():
    return find_builder(os.environ.get("BUILDER")) or pytest.exit(
        "No builder works here. Install Docker, Podman or Buildah, and see that its `info` command succeeds.",
        1,
    )


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """A copy of the working tree, with private files at its top and inside the package."""
    folder = tmp_path_factory.mktemp("context")
    left_out = shutil.ignore_patterns(".git", ".venv", "build", ".*_cache", "__pycache__")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out, dirs_exist_ok=True)
    for name in PRIVATE_FILES:
        for place in ("", "worker", "gateway/page/static"):
            (folder / place / name).write_text("REDIS_PASSWORD=private\n")
    return folder


def build(builder, context, tag):
    base = ["--build-arg", f"BASE={os.environ['BASE']}"] if os.environ.get("BASE") else []
    builder.build(tag, context, ["--target", "cpu", *base, *shlex.split(os.environ.get("BUILD_FLAGS", ""))])


@pytest.fixture(scope="module")
def image(builder, context):
    """The image stays afterwards, so that the next check reuses its layers."""
    build(builder, context, IMAGE)
    return IMAGE


class Containers:
    """Compose's services, each in a container of the image. Redis has another image, so this machine's runs instead."""

    def __init__(self, builder, site):
        self.services = compose.services()
        self._builder, self._site = builder, site
        self._processes = {}
        self._volume = site.folder / "volume"
        self._volume.mkdir()
        self._volume.chmod(0o777)

    def start(self, name, image, stack):
        service = self.services[name]
        command = self._builder.run_command(self._container(name), image, self._flags(name), service.command)
        stack.callback(self._builder.remove_container, self._container(name))
        self._processes[name] = self._site.spawn(*command, log=name)
        stack.callback(self._site.kill, self._processes[name])

    def run(self, name, *command):
        command = self._builder.exec_command(self._container(name), self._flags(name), command)
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def is_healthy(self, name):
        assert self._processes[name].poll() is None, self._site.log(name)
        return not self.run(name, *self.services[name].health_check).returncode

    def _container(self, name):
        return f"speechfleet-check-{os.getpid()}-{name}"

    def _flags(self, name):
        service = self.services[name]
        flags = [f"--env={variable}={value}" for variable, value in service.environment.items()]
        if service.has_data:
            flags.append(f"--volume={self._volume}:/data:z")
        return flags + shlex.split(os.environ.get("RUN_FLAGS", ""))


@pytest.fixture(scope="module")
def containers(builder, image, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("compose"), embedded=True) as site, ExitStack() as stack:
        containers = Containers(builder, site)
        site.spawn(*containers.services["redis"].command, log="redis")
        names = [name for name in containers.services if name != "redis"]
        for name in names:
            containers.start(name, image, stack)
        for name in names:
            until(lambda name=name: containers.is_healthy(name), 180)
        yield containers
        # The volume's files belong to the image's user, so this machine's user may be unable to delete them.
        containers.run("worker", "find", "/data", "-mindepth", "1", "-delete")
        for name in names:
            print(f"--- {name}\n{site.log(name)}")


def test_services_run_as_the_images_user_who_owns_the_data_folder(containers):
    assert containers.run("worker", "id", "--user").stdout.strip() == "1000"
    # Beat has no volume, so it shows the image's own folder, from which a new volume takes its owner.
    assert containers.run("beat", "stat", "--format=%u", "/data").stdout.strip() == "1000"


def test_gateway_speaks_and_transcribes(containers):
    url = f"http://127.0.0.1:{containers.services['gateway'].port}/v1/audio"
    with httpx2.Client(
        base_url=url, headers={"Authorization": f"Bearer {compose.API_KEY}"}, timeout=900
    ) as http:
        spoken = http.post("speech", json={"model": "tts", "voice": "alloy", "input": SENTENCE})
        assert spoken.status_code == 200, spoken.text
        heard = http.post("transcriptions", data={"model": "asr-fast"}, files={"file": spoken.content})
        assert heard.status_code == 200, heard.text
    # The voice adds noise of its own, so a word may be misheard.
    assert len(set(words(SENTENCE)) - set(words(heard.json()["text"]))) <= 2, heard.text


def test_dependencies_agree_with_each_other(containers):
    checked = containers.run("worker", "pip", "check")
    assert checked.returncode == 0, checked.stdout


def test_no_layer_has_a_settings_file(builder, image, tmp_path):
    paths = [PurePosixPath(path) for path in builder.files(image, tmp_path / "image.tar")]
    assert any(path.match("speechfleet/cli/main.py") for path in paths)
    assert [path for path in paths if path.name in PRIVATE_FILES] == []


def test_change_of_source_rebuilds_only_the_packages_own_layers(builder, context, image):
    changed = f"{image}-changed"
    (context / "worker/added.py").touch()
    build(builder, context, changed)
    before, after = builder.layers(image), builder.layers(changed)
    builder.remove_image(changed)
    # The last two layers are the wheel and its installation.
    assert before[:-2] == after[:-2]
    assert before[-1] != after[-1]
