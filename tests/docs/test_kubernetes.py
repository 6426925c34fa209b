"""The manifests under examples/kubernetes, against Kubernetes' and KEDA's schemas and against the fleet's own names."""

import re

import pytest
import typer
import yaml

from rig import ROOT
from speechfleet.cli.main import app
from speechfleet.host.settings_loader import load_settings

FILES = sorted((ROOT / "examples/kubernetes").glob("*.yaml"))
OBJECTS = [each for path in FILES for each in yaml.safe_load_all(path.read_text())]


def of_kind(kind):
    return [each for each in OBJECTS if each["kind"] == kind]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("manifest", OBJECTS, ids=lambda each: f"{each['kind']}-{each['metadata']['name']}")
def test_manifest_fits_its_schema_and_a_misspelt_one_would_not(manifest):
    from cloudcoil.models.keda.v1alpha1 import ScaledObject
    from kubernetes_validate import utils

    def validate(manifest):
        if manifest["kind"] == "ScaledObject":
            ScaledObject.model_validate(manifest, extra="forbid")
        else:
            utils.validate(manifest, utils.latest_version(), strict=True)

    validate(manifest)
    with pytest.raises(Exception, match="replicsa"):
        validate(
            manifest | {"spec": manifest.get("spec", {}) | {"replicsa": 1}}
            if "spec" in manifest
            else manifest | {"replicsa": 1}
        )


def test_commands_settings_and_metrics_are_the_fleets_own(monkeypatch):
    for name, value in (
        of_kind("ConfigMap")[0]["data"] | {"SPEECHFLEET_GATEWAY__KEYS__PROMETHEUS__KEY": "k"}
    ).items():
        monkeypatch.setenv(name, value)
    settings = load_settings()
    assert (settings.log_format, settings.gateway.keys["prometheus"].admin) == ("json", True)
    options = {}
    for each in of_kind("Deployment"):
        pod = each["spec"]["template"]["spec"]
        _, name, *args = pod["containers"][0]["command"]
        options[name] = typer.main.get_command(app).commands[name].make_context(name, args).params
        assert pod["enableServiceLinks"] is False
    units = set(options["worker"]["units"].split(","))
    assert (options.keys(), units <= settings.units.keys()) == ({"worker", "beat", "gateway"}, True)
    for trigger in of_kind("ScaledObject")[0]["spec"]["triggers"]:
        ((metric, named),) = re.findall(r'speechfleet_(\w+)\{unit=~"(.*?)"', trigger["metadata"]["query"])
        assert f'"{metric}"' in (ROOT / "gateway/native/metrics.py").read_text()
        assert set(named.split("|")) == units
